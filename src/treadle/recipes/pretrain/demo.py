"""`demo`: `quick`, by default on the reference manual behind Python's help()."""

from dataclasses import replace
from pathlib import Path

from treadle.job import Job
from treadle.recipes.pretrain import quick
from treadle.recipes.pretrain.settings import QuickSettings
from treadle.storage.cache import cached, digest


def build(settings: QuickSettings) -> Job:
    return quick.build(settings if settings.data else replace(settings, data=(str(python_manual()),)))


def python_manual() -> Path:
    from pydoc_data.topics import topics

    # Long topics quote short ones whole, and a repeat would leak into the held-out part.
    paragraphs = dict.fromkeys(paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
    text, name = "\n\n".join(paragraphs), "python-manual.txt"
    return cached("demo", digest(text), lambda folder: (folder / name).write_text(text, encoding="utf-8")) / name
