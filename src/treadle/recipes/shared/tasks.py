"""--task for every recipe: multiple choice and problems, scored at each evaluation."""

from dataclasses import replace

from treadle.data.read.datasets import evaluation_parts, find_datasets
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import fingerprint
from treadle.errors import SettingsError
from treadle.inference.prompts import Prompter
from treadle.inference.tasks import Problems, open_task
from treadle.job import Job
from treadle.recipes.shared.reward_files import check_trusted
from treadle.settings.tasks import ProblemSettings
from treadle.storage.fingerprints import digest


def with_tasks(job: Job) -> Job:
    settings = job.settings
    if not settings.task:
        return job
    model = job.model
    if model.task != "decoder":
        raise SettingsError(f"--task is for decoders, and this run trains a {model.task}. Use --eval-data.")
    check_trusted(settings)
    prompter = Prompter(job.tokenizer, job.inference_defaults, model.vocab_size, model.context_length)
    problems = ProblemSettings(
        reward=settings.reward,
        reward_weights=settings.reward_weights,
        max_tokens=settings.max_tokens,
        samples=settings.samples,
    )
    # --columns and --data-split describe the training data, so a task's file must have the usual field names.
    options = ReadOptions(encoding=settings.encoding, skip_bad_records=settings.skip_bad_records)

    tasks = []
    fingerprints = {}
    for source in evaluation_parts(find_datasets(settings.task, options, None), wanted=None):
        task = open_task(source, options, prompter, problems)
        scoring = None
        if isinstance(task, Problems):
            rewards = task.rewards
            patterns = [name for name in settings.reward if name.startswith("regex:")]
            drawing = [settings.max_tokens, settings.samples]
            scoring = [list(rewards.rewards), patterns, rewards.fingerprints(), rewards.weights, drawing]
        tasks.append(task)
        fingerprints[f"task/{task.name}"] = digest(fingerprint(source.files), scoring)
    return replace(job, tasks=tasks, fingerprints={**job.fingerprints, **fingerprints})
