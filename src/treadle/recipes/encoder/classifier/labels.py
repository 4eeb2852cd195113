"""Labels that are probably no classes: scores, several tags in one cell, or a different one for each text."""

import re
from collections import defaultdict
from collections.abc import Sequence

from treadle.data.read.values import listed
from treadle.errors import InputError

MOST_CLASSES_UNQUESTIONED = 100
_NUMBER = re.compile(r"[-+]?(\d+|\d*[.,](?P<fraction>\d+))([eE][-+]?\d+)?")
_TAG_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_WAY_OUT = "If they are classes after all, give --labels-are-classes."


def check_are_classes(file: str, names: Sequence[str], example_count: int) -> None:
    """`names` are the labels that occur."""
    if _are_scores(names):
        raise InputError(
            f"{file}: the {len(names):,} labels are scores, such as {listed(names[:4])}, and a classifier learns "
            f"classes that have no order. Group them into a few, such as low and high. {_WAY_OUT}"
        )
    if tags := _several_tags(names):
        raise InputError(
            f"{file}: the label {tags!r} is several tags, and a record has one label. Keep one tag for each text, "
            f"or train a classifier for each tag. {_WAY_OUT}"
        )
    if len(names) > max(MOST_CLASSES_UNQUESTIONED, example_count / 2):
        raise InputError(
            f"{file}: {example_count:,} examples have {len(names):,} different labels, so these are hardly classes. "
            f"Name the right column with --columns label=NAME. {_WAY_OUT}"
        )


def _are_scores(names: Sequence[str]) -> bool:
    """Numbers, of which some are not whole."""
    has_fraction = False
    for name in names:
        number = _NUMBER.fullmatch(name)
        if number is None:
            return False
        if number["fraction"] and number["fraction"].strip("0"):
            has_fraction = True
    return has_fraction and len(names) > 2


def _several_tags(names: Sequence[str]) -> str | None:
    """A label that lists tags. A comma alone does not tell, as in "Lyon, France": its parts must recur apart."""
    labels = set(names)
    places = defaultdict(set)
    for name in names:
        tags = _TAG_SEPARATOR.split(name)
        if len(tags) < 2:
            continue
        if name.startswith("[") or labels.issuperset(tags):
            return name
        for place, tag in enumerate(tags):
            places[tag].add(place == 0)
            if len(places[tag]) > 1:  # it comes first in one label, and later in another
                return name
    return None
