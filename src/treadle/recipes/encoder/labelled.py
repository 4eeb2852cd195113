"""Texts and pairs with labels, from tables, JSON lines and .bin files, and the names of the labels."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.documents import NO_LABEL, Extents
from treadle.data.read.records import ReadOptions, Record
from treadle.data.read.sources import Source
from treadle.data.read.values import ClassName
from treadle.data.tokens.store import cached_store
from treadle.data.tokens.store_writer import writing_store
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, notice, suggestion
from treadle.recipes.encoder.bin_files import bin_files_of, check_tokenizer, label_names, read_bin
from treadle.recipes.encoder.special_tokens import TruncatingTokenizer, truncation_side
from treadle.recipes.shared.init_model import check_ids_fit
from treadle.storage.fingerprints import as_number

BATCH_RECORDS = 1024
STORE_VERSION = 2
"""Raise it when the store gets other columns or notes, so that the cache is filled again."""


@dataclass(frozen=True)
class LabelledExamples:
    """Those of one .bin file, or of a source's records."""

    documents: Extents
    names: Sequence[str]
    """What the documents' label numbers stand for here."""
    place: Callable[[int], str]
    """Of a document."""
    was_cut: np.ndarray
    """For each document, whether it lost a part to the limit."""
    stored_numbers: Mapping[str, str] = field(default_factory=dict)
    """For names from a file's metadata, the numbers that it holds. A model may know its classes only by those."""

    def numbered(self, labels: Sequence[str]) -> Extents:
        """With each label's number among a model's. Every document must have one of them."""
        model_numbers = {name: number for number, name in enumerate(labels)}
        if model_numbers.keys().isdisjoint(self.stored_numbers):
            for name, stored in self.stored_numbers.items():
                model_numbers[name] = model_numbers.get(stored, NO_LABEL)
        translation = [model_numbers.get(name, NO_LABEL) for name in self.names]
        translation.append(NO_LABEL)  # NO_LABEL is -1, so it picks this entry
        local_numbers = self.documents.label_numbers()
        numbers = np.array(translation)[local_numbers]
        unknown = numbers == NO_LABEL
        if unknown.any():
            index = int(unknown.argmax())
            if local_numbers[index] == NO_LABEL:
                raise InputError(f"{self.place(index)}: the text has no label. Only `treadle score` takes such data.")
            name = self.names[local_numbers[index]]
            raise InputError(
                f"{self.place(index)}: the label {name!r} is not among the {len(labels)} that the model is trained on. "
                f"{suggestion(name, labels)} Correct it, or add examples of it to the training data."
            )
        return self.documents.with_labels(numbers)


def numbered(parts: Sequence[LabelledExamples], labels: Sequence[str]) -> Extents:
    """All the parts' documents, with each label's number among `labels`."""
    return Extents.join([part.numbered(labels) for part in parts])


def read_labelled(
    source: Source, model: Any, tokenizer: Tokenizer | None, options: ReadOptions, limit: int
) -> list[LabelledExamples]:
    """Texts are cut to `limit` tokens, or to the model's context."""
    if tokenizer is not None:
        cls_id = tokenizer.special_id("cls")
    else:
        cls_id = getattr(model.config, "cls_token_id", None)
    limit = min(limit, model.context_length or sys.maxsize)
    parts = read_examples(source, tokenizer, cls_id, model.vocab_size, options, limit)
    if tokenizer is not None and tokenizer.size > model.vocab_size:
        for part in parts:
            documents = part.documents
            for index, (start, length) in enumerate(zip(documents.starts, documents.lengths, strict=True)):
                largest_id = int(documents.ids[start : start + length].max())
                check_ids_fit(largest_id, part.place(index), tokenizer, model.vocab_size)
    return parts


def read_examples(
    source: Source, tokenizer: Tokenizer | None, cls_id: int | None, vocab_size: int, options: ReadOptions, limit: int
) -> list[LabelledExamples]:
    """No document has more than `limit` tokens."""
    bin_files = bin_files_of(source)
    if bin_files:
        check_tokenizer(bin_files, tokenizer)
        return [_of_bin_file(path, cls_id, vocab_size, limit) for path in bin_files]
    if tokenizer is None:
        raise InputError(f"{source.files[0]} is text, and the model has no tokenizer. Name one with --tokenizer.")
    return [_of_records(source.files, tokenizer, replace(options.for_source(source), kinds=("labelled",)), limit)]


def encode_records(
    records: Iterable[Record], truncating: TruncatingTokenizer
) -> Iterator[tuple[Record, list[int], bool]]:
    """Each record with its ids, the tokenizer's special ones included, and whether they were cut."""
    records = iter(records)
    while batch := list(itertools.islice(records, BATCH_RECORDS)):
        encoded = truncating.encode([text_or_pair(record) for record in batch])
        for record, (ids, was_cut) in zip(batch, encoded, strict=True):
            yield record, ids, was_cut


def report_cut(count: int, limit: int, first_place: str) -> None:
    texts = "text" if count == 1 else "texts"
    notice(f"Cut {count:,} {texts} to the limit of {limit:,} tokens (the first: {first_place}).")


def text_or_pair(record: Record) -> str | tuple[str, str]:
    if "text_pair" in record.fields:
        return record.fields["text"], record.fields["text_pair"]
    return record.fields["text"]


def _text_hash(record: Record) -> int:
    """Texts that differ only in case or spacing are one text: many tokenizers cannot tell them apart."""
    texts = (record.fields["text"], record.fields.get("text_pair", ""))
    return as_number("\n".join(" ".join(text.casefold().split()) for text in texts).encode())


def _of_records(files: Sequence[str], tokenizer: Tokenizer, options: ReadOptions, limit: int) -> LabelledExamples:
    def write(folder: Path) -> None:
        numbers: dict[str, int] = {}
        stored_numbers = {}
        truncating = TruncatingTokenizer(tokenizer, limit, options.special_ids)
        with writing_store(folder, files, tokenizer) as writer:
            for record, ids, was_cut in encode_records(writer.records(options), truncating):
                label = NO_LABEL
                if "label" in record.fields:
                    label = numbers.setdefault(record.fields["label"], len(numbers))
                    if isinstance(record.fields["label"], ClassName):
                        stored_numbers[record.fields["label"]] = str(record.fields["label"].number)
                writer.add(ids, record)
                file = writer.file_numbers[record.path]
                writer.end_document(label=label, cut=was_cut, text=_text_hash(record), file=file, line=record.line)
            writer.notes.update(labels=list(numbers), stored_numbers=stored_numbers)

    depends_on = (limit, truncation_side(tokenizer), STORE_VERSION)
    store = cached_store(files, tokenizer, options, write, depends_on)

    def place(index: int) -> str:
        return f"{files[store.columns['file'][index]]}, line {store.columns['line'][index]}"

    cut = np.flatnonzero(store.columns["cut"])
    if len(cut):
        report_cut(len(cut), limit, place(cut[0]))
    documents = replace(store.documents(), keys=store.columns["text"])
    was_cut = store.columns["cut"].astype(bool)
    return LabelledExamples(documents, store.notes["labels"], place, was_cut, store.notes["stored_numbers"])


def _of_bin_file(path: str, cls_id: int | None, vocab_size: int, limit: int) -> LabelledExamples:
    documents = read_bin(path, cls_id, vocab_size, labelled=True)

    def place(index: int) -> str:
        return f"{path}, token {documents.starts[index] - 2}"  # in the file, CLS and the label come first

    too_long = documents.lengths > limit
    if too_long.any():
        index = int(too_long.argmax())
        raise InputError(
            f"{place(index)}: the document has {documents.lengths[index]:,} tokens, and a labelled one must fit in "
            f"{limit:,}. Raise --seq-len, or give the texts themselves, which are then cut to fit."
        )
    names = label_names(path) or []
    unnamed = range(len(names), documents.label_numbers().max() + 1)
    return LabelledExamples(documents, [*names, *map(str, unnamed)], place, np.zeros(len(documents), bool))


def in_order(names: Iterable[str]) -> list[str]:
    """Each once, whatever order the file has: numbers by value, then words."""
    distinct = set(names)
    numbers = sorted(filter(str.isdecimal, distinct), key=lambda name: (len(name), name))
    words = sorted(distinct.difference(numbers))
    return numbers + words
