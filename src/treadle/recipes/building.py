"""From settings to a job: the recipe's own `build`, and then the steps that all recipes share."""

from dataclasses import replace
from datetime import date

from treadle.data.chat.templates import writes_date
from treadle.job import Job
from treadle.recipes.branching import with_own_tokenizer, with_parent_settings
from treadle.recipes.custom.job import build_own
from treadle.recipes.registry import preset, recipe_of
from treadle.recipes.shared.cpu_precision import with_cpu_precision
from treadle.recipes.shared.input_fingerprints import with_input_fingerprints
from treadle.recipes.shared.mixing import with_sources_as_data
from treadle.recipes.shared.tasks import with_tasks
from treadle.recipes.shared.unused_settings import refuse_unused
from treadle.run.forking import with_fork
from treadle.settings.recipe_file import recipe_file_of
from treadle.settings.run import Settings


def build(settings: Settings) -> Job:
    settings = with_parent(settings)
    if recipe_file_of(settings) is None:
        return with_fork(_build_stock(settings))
    return with_fork(build_own(settings, _build_stock))


def with_parent(settings: Settings) -> Settings:
    """With --from, the settings of the branch. Any others stay as they are."""
    if settings.from_ is None:
        return settings
    return with_own_tokenizer(with_parent_settings(settings, preset, build))


def _build_stock(settings: Settings) -> Job:
    settings = with_sources_as_data(settings)
    settings = replace(settings, template_date=settings.template_date or date.today().isoformat())
    job = recipe_of(settings).build(settings)
    if job.tokenizer is None or not writes_date(job.tokenizer):  # the run then has no date to keep
        job = replace(job, settings=replace(job.settings, template_date=None))
    job = with_tasks(job)
    refuse_unused(job, preset(settings.recipe))
    return with_input_fingerprints(with_cpu_precision(job))
