"""Texts and pairs with labels, from tables, JSON lines and shards; their label names; a stratified held-out part."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from treadle.data.documents import NO_LABEL, START, Documents, spread
from treadle.data.read.records import ReadOptions, Record, read_records
from treadle.data.read.sources import Source
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, notice, suggestion
from treadle.recipes.encoder.bin_files import label_names, read_shard, shard_files
from treadle.recipes.encoder.special_tokens import Framer
from treadle.seeds import numpy_generator

BATCH_RECORDS = 1024


@dataclass(frozen=True)
class LabelledExamples:
    """Those of one shard, or of a source's records."""

    documents: Documents
    names: Sequence[str]
    """What the documents' label numbers stand for here."""
    place: Callable[[int], str]
    """Of a document."""

    def numbered(self, labels: Sequence[str]) -> Documents:
        """With each label's number among a model's. Every document must have one of them."""
        known, own = {name: number for number, name in enumerate(labels)}, self.documents.labels
        numbers = np.array([*(known.get(name, NO_LABEL) for name in self.names), NO_LABEL])[own]
        for index in np.flatnonzero(numbers == NO_LABEL)[:1]:
            if own[index] == NO_LABEL:
                raise InputError(f"{self.place(index)}: the text has no label. Only `treadle score` takes such data.")
            name = self.names[own[index]]
            raise InputError(
                f"{self.place(index)}: the label {name!r} is not among the {len(labels)} that the model is trained on. "
                f"{suggestion(name, labels)} Correct it, or add examples of it to the training data."
            )
        return self.documents.with_labels(numbers)


def read_examples(
    source: Source, tokenizer: Tokenizer | None, cls_id: int | None, vocab_size: int, options: ReadOptions, limit: int
) -> list[LabelledExamples]:
    """No document has more than `limit` tokens."""
    if shards := shard_files(source):
        return [_of_shard(path, cls_id, vocab_size, limit) for path in shards]
    if tokenizer is None:
        raise InputError(f"{source.files[0]} is text, and the model has no tokenizer. Name one with --tokenizer.")
    names: dict[str, int] = {}
    documents, labels, places = [], [], []
    for record, ids in encode(read_records(source.files, replace(options, kinds=("labelled",))), tokenizer, limit):
        documents.append(np.array(ids, np.int32))
        labels.append(names.setdefault(record.fields["label"], len(names)) if "label" in record.fields else NO_LABEL)
        places.append(record.place)
    return [LabelledExamples(Documents.of(documents, labels), list(names), places.__getitem__)]


def encode(records: Iterable[Record], tokenizer: Tokenizer, limit: int) -> Iterator[tuple[Record, list[int]]]:
    """Each record with its framed ids. At the end the user learns how many were cut to `limit`."""
    frame, records, cut = Framer(tokenizer, limit), iter(records), []
    while batch := list(itertools.islice(records, BATCH_RECORDS)):
        fields = [record.fields for record in batch]
        texts = [(f["text"], f["text_pair"]) if "text_pair" in f else f["text"] for f in fields]
        for record, (ids, was_cut) in zip(batch, frame(texts), strict=True):
            cut += [record.place] * was_cut
            yield record, ids
    if cut:
        notice(f"Cut {len(cut):,} text{'s' * (len(cut) > 1)} to the limit of {limit:,} tokens (the first: {cut[0]}).")


def _of_shard(path: str, cls_id: int | None, vocab_size: int, limit: int) -> LabelledExamples:
    documents = read_shard(path, cls_id, vocab_size, labelled=True)

    def place(index: int) -> str:
        return f"{path}, token {documents.table[index, START] - 2}"

    for index in np.flatnonzero(documents.lengths > limit)[:1]:
        raise InputError(
            f"{place(index)}: the document has {documents.lengths[index]:,} tokens, and a labelled one must fit in "
            f"{limit:,}. Raise --seq-len, or give the texts themselves, which are then cut to fit."
        )
    names = label_names(path) or []
    return LabelledExamples(documents, names + [str(n) for n in range(len(names), documents.labels.max() + 1)], place)


def in_order(names: Iterable[str]) -> list[str]:
    """Each once, whatever order the file has: numbers by value, then words."""
    return sorted(set(names), key=lambda name: (len(name) if name.isdecimal() else np.inf, name))


def stratified(labels: np.ndarray, share: float) -> np.ndarray:
    """True for the examples to hold out: `share` of each class to within one, but never the last of a class."""
    order = np.lexsort((numpy_generator(0, "holdout").random(len(labels)), labels))
    held = np.zeros(len(labels), bool)
    held[order] = spread(len(labels), share)
    emptied = np.flatnonzero(~np.isin(labels, labels[~held]))
    held[emptied[np.unique(labels[emptied], return_index=True)[1]]] = False
    return held
