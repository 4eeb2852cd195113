"""The usual names of a dataset's splits."""

import functools
import re

TRAIN = "train"
VALIDATION = "validation"
TEST = "test"
ALL = "all"
"""As a choice of split: every record, whatever it is marked."""

ROLE_OF_WORD = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), TEST),
}


@functools.lru_cache(1024)
def role_of(split: str) -> str | None:
    """What a split such as "Dev" or "train_sft" is for. None if its name does not say."""
    roles = {ROLE_OF_WORD.get(word) for word in re.findall("[a-z]+", split.casefold())} - {None}
    return roles.pop() if len(roles) == 1 else None


def is_split(split: str, wanted: str) -> bool:
    """`wanted` is a split's own name, or a role by any of its usual names."""
    if split.casefold() == wanted.casefold():
        return True
    role = ROLE_OF_WORD.get(wanted.casefold())
    return role is not None and role == role_of(split)


def splits_overlap(first: str | None, second: str | None) -> bool:
    """Whether two choices among the records of one file share any. None chooses all."""
    if first is None or second is None:
        return True
    return is_split(first, second) or is_split(second, first)
