"""What reading a source kept, skipped and left unused, and the notices that say so."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from treadle.data.read.values import listed
from treadle.errors import notice

MOST_NAMES = 1000
"""Of unused fields, and of splits. A file may make up new ones in every record, and memory must stay flat."""
SHOWN_NAMES = 100
_COUNTERS = ("skipped", "remarks", "splits_taken", "splits_left")

# Remarks on how records were read. Each follows "3 records with".
EMPTY_PROMPT = "an empty prompt"
SECOND_TEXT = "a question or a context, which is read as a second text"
CLASS_NAMES = "a class number, which is read as its name in the file"
MASKS = "labels or masks, which decide the tokens that are trained"
LITERAL_QUOTES = "a quote that is read as an ordinary character, because the file does not quote its cells"
SPACED_CELLS = "spaces after a separator, which are not read as part of the cell"
UNLABELLED = "the class -1, which means no label"
FASTA_BY_NAME = "a sequence, which is read as FASTA"
NEW_SINCE_VERSION_1 = (FASTA_BY_NAME, UNLABELLED, SECOND_TEXT, CLASS_NAMES, MASKS, LITERAL_QUOTES, SPACED_CELLS)
"""The first version of the reader gave other records in these cases."""


@dataclass
class Tally:
    """Places are kept by the number of their file, so that a tally in the cache still holds after a rename."""

    files: Sequence[str] = ()
    read: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    """How many records were left out for each reason."""
    remarks: Counter[str] = field(default_factory=Counter)
    """How many of the records that were kept each remark is about."""
    first: dict[str, tuple[int, int, str]] = field(default_factory=dict)
    """Where each reason or remark first arose: the file's number, the line (0 for a whole file) and any detail."""
    unused: dict[str, None] = field(default_factory=dict)
    """The fields that held something and were not used, in the order in which they were met."""
    passed_over: list[tuple[int, str]] = field(default_factory=list)
    """Files, or sheets of them, that hold no records: the file's number, and what it is."""
    splits_taken: Counter[str] = field(default_factory=Counter)
    splits_left: Counter[str] = field(default_factory=Counter)
    """How many records name each split in a field of their own."""
    stopped_at: int | None = None
    """The limit, if there were more records."""
    specials: int = 0
    """How often the text spells a special token of the tokenizer."""
    first_special: str = ""
    specials_are_ids: bool = False

    def skip(self, reason: str, file: int, line: int = 0, detail: str = "") -> None:
        self.skipped[reason] += 1
        self.first.setdefault(reason, (file, line, detail))

    def remark(self, remark: str, file: int, line: int) -> None:
        self.remarks[remark] += 1
        self.first.setdefault(remark, (file, line, ""))

    def leave_unused(self, names: Iterable[str]) -> None:
        for name in names:
            if len(self.unused) < MOST_NAMES:
                self.unused[name] = None

    def count_split(self, split: str, taken: bool) -> None:
        counts = self.splits_taken if taken else self.splits_left
        if len(counts) >= MOST_NAMES and split not in counts:
            split = "others"
        counts[split] += 1

    def count_specials(self, count: int, example: str) -> None:
        self.specials += count
        self.first_special = self.first_special or example

    def add(self, later: "Tally") -> None:
        """Count in what was read from later files of the same source."""
        self.read += later.read
        for name in _COUNTERS:
            getattr(self, name).update(getattr(later, name))
        for reason, place in later.first.items():
            self.first.setdefault(reason, place)
        self.leave_unused(later.unused)
        self.passed_over += later.passed_over
        self.count_specials(later.specials, later.first_special)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "files"}

    @staticmethod
    def from_json(stored: dict[str, Any], files: Sequence[str]) -> "Tally":
        tally = Tally(files, **stored)
        for name in _COUNTERS:
            setattr(tally, name, Counter(stored[name]))
        return tally

    @property
    def source(self) -> str:
        if len(self.files) == 1:
            return self.files[0]
        return f"{self.files[0]} and {len(self.files) - 1:,} more"

    def described(self, counts: Counter[str]) -> str:
        """`skipped` or `remarks` in words."""
        parts = []
        for reason, count in counts.items():
            file, line, detail = self.first[reason]
            place = self.files[file]
            if line:
                place += f", line {line}"
            if detail:
                place += f": {detail}"
            parts.append(f"{_records(count)} with {reason} (the first: {place})")
        return "; ".join(parts)

    def notices(self) -> list[str]:
        notices = []
        if self.splits_taken or self.splits_left:
            notices.append(f"{self.source}: {self.described_splits()}.")
        if self.stopped_at is not None:
            notices.append(f"{self.source}: --limit stopped the reading after {_records(self.stopped_at)}.")
        if self.passed_over:
            notices.append(f"Passed over {self.described_passed_over()}.")
        if self.skipped:
            notices.append(f"Skipped {self.described(self.skipped)}.")
        if self.remarks:
            notices.append(f"Kept {self.described(self.remarks)}.")
        if self.unused:
            names = listed(self.unused, SHOWN_NAMES)
            notices.append(f"Unused fields of {self.source}: {names}. --columns FIELD=NAME puts one to use.")
        if self.specials:
            notices.append(self.described_specials())
        return notices

    def described_passed_over(self) -> str:
        if not self.passed_over:
            return ""
        file, what = self.passed_over[0]
        count = len(self.passed_over)
        subject = "1 file or sheet" if count == 1 else f"{count:,} files or sheets"
        return f"{subject} with no text or records (the first: {self.files[file]}, {what})"

    def described_specials(self) -> str:
        times = "once" if self.specials == 1 else f"{self.specials:,} times"
        spelled = f"{self.source} spells a special token {times} (the first: {self.first_special!r})."
        if self.specials_are_ids:
            return f"{spelled} Each is read as that token."
        return f"{spelled} That stays ordinary text. With --special-tokens ids, each is read as the token."

    def described_splits(self) -> str:
        parts = []
        for verb, counts in (("took", self.splits_taken), ("left out", self.splits_left)):
            if counts:
                splits = [f"{_records(count)} marked {split[:40]!r}" for split, count in counts.most_common(10)]
                parts.append(f"{verb} {', '.join(splits)}")
        return "by the field 'split', " + " and ".join(parts)

    def report(self) -> None:
        for text in self.notices():
            notice(text)


def _records(count: int) -> str:
    return "1 record" if count == 1 else f"{count:,} records"
