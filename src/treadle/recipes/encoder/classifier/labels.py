"""A classifier's labels. Those that are probably no classes, such as scores or lists of tags, are refused."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from treadle.data.read.values import listed
from treadle.errors import InputError
from treadle.recipes.encoder.classifier.settings import ClassifierSettings
from treadle.recipes.encoder.labelled import LabelledExamples, in_order, numbered

MOST_CLASSES_UNQUESTIONED = 100
_NUMBER = re.compile(r"[-+]?(\d+|\d*[.,](?P<fraction>\d+))([eE][-+]?\d+)?")
_TAG_SEPARATOR = re.compile(r"\s*[,;|]\s*")
_WAY_OUT = "If they are classes after all, give --labels-are-classes."


def choose_labels(
    parts: Sequence[LabelledExamples], inherited: Sequence[str], settings: ClassifierSettings
) -> list[str]:
    """Those of the training data. Numbers may leave gaps, and a classifier of --init keeps the order of its own."""
    names = in_order(name for part in parts for name in part.names)
    counts_from_zero = not names or ("0" in names and all(map(str.isdecimal, names)))
    if settings.num_labels is not None and counts_from_zero:
        names = [str(number) for number in range(settings.num_labels)]
    if not parts:
        return names or list(inherited) or ["0", "1"]
    file = parts[0].place(0).rpartition(", ")[0]
    _check_labels(file, parts, names, settings)
    if "num_labels" not in settings.given:
        _check_spellings(file, names, settings.reader_version)
    return list(inherited) if set(inherited) == set(names) else names


def _check_labels(
    file: str, parts: Sequence[LabelledExamples], names: Sequence[str], settings: ClassifierSettings
) -> None:
    num_labels = settings.num_labels
    if num_labels is not None and len(names) != num_labels:
        shown = ", ".join(names[:10])
        if len(names) > 10:
            shown += ", ..."
        raise InputError(
            f"{file}: --num-labels is {num_labels}, but the data has the {len(names)} "
            f"labels {shown}. Correct them, or give --num-labels None."
        )
    numbers = numbered(parts, names).label_numbers()
    used = np.unique(numbers)
    if not settings.labels_are_classes:
        check_are_classes(file, [names[number] for number in used], len(numbers))
    if len(used) < 2:
        raise InputError(
            f"{file}: every example has the label {names[used[0]]!r}, and a classifier "
            "needs at least two classes. Add examples of another, or name the right column with --columns label=NAME."
        )


def _check_spellings(file: str, names: Sequence[str], reader_version: int) -> None:
    """Two labels such as "spam" and "Spam." are more often a slip than two classes."""
    first_spellings: dict[str, str] = {}
    for name in names:
        plain = name.casefold()
        if reader_version != 1:  # a stopped run of 0.1 goes on with its classes
            plain = unicodedata.normalize("NFKC", plain).rstrip(".") or plain
        other = first_spellings.setdefault(plain, name)
        if other != name:
            difference = "case" if other.casefold() == name.casefold() else "a full stop or the form of their letters"
            raise InputError(
                f"{file}: the labels {other!r} and {name!r} differ only in {difference}. Spell them alike, or if "
                f"they are two classes, confirm it with --num-labels {len(names)}."
            )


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
