"""Documents as a model would see them: each token's text, and whether it is trained."""

import dataclasses
from collections.abc import Iterator, Sequence

from tokenizers.decoders import DecodeStream

from treadle.data.read.records import Record
from treadle.data.tokens.store import documents
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError
from treadle.models.folder import LoadOptions
from treadle.run.finding import find_model


def marked_tokens(model: str, records: Sequence[Record], template_file: str | None) -> Iterator[list[tuple[str, bool]]]:
    """For each record. Every token of a document is a target but the first."""
    if template_file or any(record.kind not in ("text", "ids") for record in records):
        raise SettingsError(
            "--init shows either dialogues, or documents without a template. For other data, use treadle check RECIPE."
        )
    tokenizer = find_model(model, LoadOptions()).tokenizer
    for record in records:
        whole = dataclasses.replace(record, continues=False)
        ids = []
        for piece, _, _ in documents([whole], tokenizer):
            ids += piece
        yield [(text, index > 0) for index, text in enumerate(_texts(ids, tokenizer))]


def _texts(ids: list[int], tokenizer: Tokenizer | None) -> list[str]:
    """A character that takes several tokens goes with the last of them."""
    if tokenizer is None:
        return [f"{token} " for token in ids]
    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend, token) or "" for token in ids]
