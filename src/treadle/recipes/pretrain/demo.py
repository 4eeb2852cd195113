"""`demo`: `quick`, by default on the reference manual behind Python's help()."""

from dataclasses import replace
from pathlib import Path

from treadle.job import Job
from treadle.recipes.pretrain import quick
from treadle.recipes.pretrain.settings import QuickSettings
from treadle.storage.cache import cached
from treadle.storage.fingerprints import digest


def build(settings: QuickSettings) -> Job:
    if not settings.data:
        settings = replace(settings, data=(str(python_manual()),))
    return quick.build(settings)


def python_manual() -> Path:
    from pydoc_data.topics import topics  # large, and only this recipe needs it

    # Long topics quote short ones whole, and a repeat would leak into the held-out part.
    paragraphs = []
    for topic in topics.values():
        paragraphs += topic.split("\n\n")
    text = "\n\n".join(dict.fromkeys(paragraphs))
    name = "python-manual.txt"
    folder = cached("demo", digest(text), lambda into: (into / name).write_text(text, encoding="utf-8"))
    return folder / name
