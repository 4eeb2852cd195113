"""Fingerprints of what settings name by a path. `building` adds them to every job, so no recipe can forget one."""

from dataclasses import replace
from pathlib import Path

from treadle.data.read.decoding import NotText
from treadle.data.read.formats import format_of
from treadle.data.tokens.store import record_files
from treadle.job import Job
from treadle.recipes.shared.splitting import find_data_again
from treadle.run.finding import stored_digest
from treadle.settings.run import Settings
from treadle.storage.files import read_text
from treadle.storage.fingerprints import digest

MODEL_SETTINGS = ("init", "base", "reference", "teacher")
FILE_SETTINGS = ("template",)
"""A fingerprint has its setting's name, and a resume then compares it in place of the path."""


def with_input_fingerprints(job: Job) -> Job:
    settings = job.settings
    if not settings.has_data:  # a plan or a benchmark
        return job
    fingerprints = {"format": _formats(settings)} | dict(job.fingerprints)
    for key in MODEL_SETTINGS:
        name = getattr(settings, key, None)
        if name is not None and key not in fingerprints:
            fingerprints[key] = stored_digest(name)
    for key in FILE_SETTINGS:
        name = getattr(settings, key, None)
        if name is not None and Path(name).is_file():
            fingerprints[key] = digest(read_text(Path(name)))
    return replace(job, fingerprints=fingerprints)


def _formats(settings: Settings) -> str:
    """A file's name may decide how it is parsed, so the same bytes can be other data."""
    formats = []
    for source in find_data_again(settings).parts():
        formats.append([_format(file, settings.encoding) for file in record_files(source)])
    return digest(formats)


def _format(file: str, encoding: str | None) -> str | None:
    try:
        return format_of(file, encoding)
    except NotText:  # the reader has passed it over
        return None
