"""Text that spells a special token, such as <|endoftext|>. It is counted, and stays text unless the user wants ids."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import tokenizers

from treadle.data.read.records import Record
from treadle.data.read.tally import Tally
from treadle.data.tokens.tokenizer import Tokenizer


def counting_specials(records: Iterable[Record], tokenizer: Tokenizer | None, tally: Tally) -> Iterator[Record]:
    added = tokenizer.backend.get_added_tokens_decoder().values() if tokenizer else ()
    spellings = sorted((token.content for token in added if token.special), key=len, reverse=True)
    if not spellings:
        yield from records
        return
    pattern = re.compile("|".join(map(re.escape, spellings)))
    for record in records:
        if record.kind != "ids":
            text = record.fields["text"] if record.kind == "text" else str(record.fields)
            if first := pattern.search(text):
                tally.count_specials(len(pattern.findall(text)), first[0])
        yield record


def reading_specials(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that gives a special token's id for its spelling."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    copy = Tokenizer(backend, tokenizer.config, tokenizer.name)
    backend.encode_special_tokens = False
    return copy


def split_at_end_of_text(records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[Record]:
    """Each text ends wherever it spells the end-of-text token. Blank space between two of them is no document."""
    marker = tokenizer.special("eos")
    is_open = False  # a document has begun
    for record in records:
        if record.kind != "text" or not marker:
            yield record
            continue
        texts = record.fields["text"].split(marker)
        line = record.line
        for number, text in enumerate(texts, 1):
            continues = record.continues and number == len(texts)
            if is_open or text.strip():
                yield replace(record, fields={"text": text}, line=line, continues=continues)
                is_open = continues
            if record.raw is None:  # plain text, whose lines are those of the file
                line += text.count("\n")
