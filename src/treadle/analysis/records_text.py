"""Records and their tokens, for the terminal."""

import bisect
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from treadle.analysis.formatting import counted
from treadle.analysis.records import Survey
from treadle.data.read.records import Record
from treadle.data.read.tally import SHOWN_NAMES
from treadle.data.read.values import listed
from treadle.terminal import escaped

if TYPE_CHECKING:
    from treadle.analysis.record_tokens import Tokenized

SHOWN_CHARACTERS = 600
SHOWN_TOKENS = 600
"""Of a document. A dialogue is shown whole."""


def record_text(record: Record) -> str:
    lines = [record.place]
    for name, value in _labelled_values(record.fields):
        text = value
        if not isinstance(value, str):
            text = json.dumps(value, ensure_ascii=False, default=str)
        if len(text) > SHOWN_CHARACTERS:
            text = text[:SHOWN_CHARACTERS] + " ..."
        lines.append(f"  {name}: " + text.replace("\n", "\n    "))
    return escaped("\n".join(lines)) + "\n"


def tokens_text(item: "Tokenized", texts: Sequence[str], colour: bool) -> str:
    """`texts` are those of its ids. The trained ones stand in green, or else in [[ ]]."""
    start, stop = ("\033[1;32m", "\033[0m") if colour else ("[[", "]]")
    shown = list(zip(texts, item.trained, strict=True))
    if item.record.kind in ("text", "ids"):
        shown = shown[:SHOWN_TOKENS]
    text = ""
    for trained, neighbours in itertools.groupby(shown, key=lambda token: token[1]):
        span = escaped("".join(piece for piece, _ in neighbours))
        text += f"{start}{span}{stop}" if trained else span
    length = sum(item.lengths)
    if len(shown) < length:
        text += " ..."
    place = f"{item.record.place}, {item.side}" if item.side else item.record.place
    return f"{escaped(place)}: {length:,} tokens, {item.targets:,} trained\n{text}\n"


def row_text(row: Mapping[str, Any]) -> str:
    """A row of a run's step, whole."""
    place = ""
    if "file" in row:
        place = f", {row['file']}, tokens {row['start']:,} to {row['stop']:,}"
    elif "row" in row:
        place = f", sequence {row['row']:,}"
    if "documents" in row:
        place += f", documents {' '.join(map(str, row['documents']))}"
    heading = f"Sequence {row['index']}: {row.get('source', 'a stream of your own')}{place}; {row['targets']:,} targets"
    text = row["text"] if "text" in row else " ".join(map(str, row["input_ids"]))
    return escaped(heading + "\n  " + text.replace("\n", "\n  ")) + "\n"


def summary_text(survey: Survey, files_taken: str) -> str:
    """What to check before training. `files_taken` says which files of a dataset with splits were read."""
    tally = survey.tally
    splits = [files_taken] if files_taken else []
    if tally.splits_taken or tally.splits_left:
        splits.append(tally.described_splits())
    rows = {
        "Kept": ", ".join(counted(count, f"{kind} record") for kind, count in survey.kinds.items()),
        "Among them": tally.described(tally.remarks),
        "Skipped": tally.described(tally.skipped) or "none",
        "Passed over": tally.described_passed_over(),
        "Unused fields": listed(tally.unused, SHOWN_NAMES) if tally.unused else "none",
        "Split": "; ".join(splits) or "all of the data",
    }
    if survey.lengths:
        rows["Lengths"] = _lengths_text(survey.lengths)
        tokens = sum(length * count for length, count in survey.lengths.items())
        rows["Trained"] = f"{survey.targets:,} of {tokens:,} tokens ({survey.targets / max(tokens, 1):.1%})"
        if list(survey.kinds) == ["labelled"]:
            rows["Trained"] = f"the labels, from {tokens:,} tokens"
    if tally.specials:
        rows["Special tokens"] = tally.described_specials()
    lines = [f"  {name:<15}{text}" for name, text in rows.items() if text]
    return escaped("\n".join([f"{survey.source.name} ({tally.source})", *lines]))


def _lengths_text(lengths: Counter[int]) -> str:
    ordered = sorted(lengths)
    so_far = list(itertools.accumulate(lengths[length] for length in ordered))
    median, high = (ordered[bisect.bisect_left(so_far, share * so_far[-1])] for share in (0.5, 0.95))
    figures = f"shortest {ordered[0]:,}, median {median:,}, 95th percentile {high:,}, longest {ordered[-1]:,}"
    return f"{counted(so_far[-1], 'example')}, in tokens: {figures}"


def _labelled_values(fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Nested parts are flattened, and a message's content goes under its role."""
    for key, value in fields.items():
        if key in ("messages", "fields"):
            for inner in value:
                yield from _labelled_values(inner)
        elif key in ("prompt", "chosen", "rejected", "completion") and isinstance(value, list):
            for message in value:
                yield from ((f"{key}, {name}", text) for name, text in _labelled_values(message))
        elif key == "content":
            yield fields["role"], value
        elif key != "role":
            yield key, value
