"""treadle data show FILE, and treadle data prepare PATH... --out DIR"""

import dataclasses
import itertools
import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro

from treadle.cli.parsing import ReadArguments, parse
from treadle.data.read.records import Kind, ReadOptions, Record, read_records
from treadle.data.read.sources import find_sources
from treadle.errors import SettingsError, notice, suggestion
from treadle.settings.values import Size

SHOWN_RECORDS, SHOWN_CHARACTERS = 5, 600


@dataclass(frozen=True, kw_only=True)
class Show(ReadArguments):
    """The records as they were understood."""

    data: tyro.conf.Positional[tuple[str, ...]]
    """Files, folders, globs or URLs."""
    kind: Kind | None = None
    """Default: told from the fields' names."""
    limit: Size | None = None
    """Records to print; all are checked. Default: 5, or all with --json."""
    json: bool = False
    """Print a JSON line for each record."""
    init: str | None = None
    """Show the tokens as this model would see them, the trained ones highlighted."""
    template: str | None = None
    """With --init: a template in place of the model's own."""


@dataclass(frozen=True, kw_only=True)
class Prepare(ReadArguments):
    """Tokenize ahead of time. `train` does it by itself otherwise, and caches it."""

    data: tyro.conf.Positional[tuple[str, ...]]
    """Files, folders, globs or URLs."""
    out: str
    """A folder, or an HDF5 file if it ends in .h5."""
    tokenizer: str | None = None
    """bytes, bpe:N, a Hub name or a folder. Default: GPT-2's for HDF5, else one learned from the data."""
    max_tokens: Size | None = None
    """Stop after the document that reaches this many tokens."""
    format: Literal["bin"] | None = None
    """Write an encoder's shards, as NAME_SPLIT_000000.bin."""
    name: str | None = None
    """With --format bin. Default: data."""
    split: str | None = None
    """With --format bin. Default: train."""


def main(words: list[str]) -> None:
    action = words[0] if words else "--help"
    if action in ("-h", "--help"):
        print(f"usage: treadle data show|prepare [--help]\n\n  show     {Show.__doc__}\n  prepare  {Prepare.__doc__}")
    elif action == "show":
        show(parse(Show, "data show", words[1:]))
    elif action == "prepare":
        prepare(parse(Prepare, "data prepare", words[1:]))
    else:
        raise SettingsError(f"unknown command 'data {action}'. {suggestion(action, ['show', 'prepare'])}")


def _files(arguments: ReadArguments) -> list[str]:
    if not arguments.data:
        raise SettingsError("name the data: files, folders or globs.")
    return [file for source in find_sources(arguments.data) for file in source.files]


def show(arguments: Show) -> None:
    if arguments.template and not arguments.init:
        raise SettingsError("--template would have no effect without a model. Give one with --init.")
    files, counts = _files(arguments), Counter[str]()
    kinds = {None: (), "chat": ("chat", "pairs")}.get(arguments.kind, (arguments.kind,))
    options = ReadOptions.of(arguments, *kinds, pieces=not arguments.json)
    limit = arguments.limit or (sys.maxsize if arguments.json else SHOWN_RECORDS)

    def shown() -> Iterator[Record]:
        begins = True
        for record in read_records(files, options):
            counts[record.kind] += begins
            if begins and counts.total() <= limit:
                yield _as_chat(record) if arguments.kind == "chat" and record.kind == "pairs" else record
            begins = not record.continues

    if arguments.init:
        records = list(shown())
        for record, tokens in zip(records, _marked_tokens(records, arguments.init, arguments.template), strict=True):
            texts, trained = zip(*tokens, strict=True)
            print(json.dumps({"tokens": texts, "trained": trained}) if arguments.json else _highlighted(record, tokens))
    else:
        for record in shown():
            print(json.dumps(record.fields, default=str) if arguments.json else _in_words(record))
    if not arguments.json:
        notice(", ".join(f"{count:,} {kind} record{'s' * (count > 1)}" for kind, count in counts.items()) + ".")


def _as_chat(pair: Record) -> Record:
    turns = [{"role": role, "content": pair.fields[key]} for role, key in (("user", "prompt"), ("assistant", "answer"))]
    return dataclasses.replace(pair, kind="chat", fields={"messages": turns})


def _visible(text: str) -> str:
    """Control characters are spelled out, so that data cannot steer the terminal."""
    return re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def _in_words(record: Record) -> str:
    def parts(fields: dict[str, Any]) -> Iterable[tuple[str, Any]]:
        for key, value in fields.items():
            if key in ("messages", "fields"):
                yield from (part for inner in value for part in parts(inner))
            elif key != "role":
                yield fields["role"] if key == "content" else key, value

    lines = [record.place]
    for name, value in parts(record.fields):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        text = text[:SHOWN_CHARACTERS] + " ..." * (len(text) > SHOWN_CHARACTERS)
        lines.append(f"  {name}: " + text.replace("\n", "\n    "))
    return _visible("\n".join(lines)) + "\n"


def _highlighted(record: Record, tokens: list[tuple[str, bool]]) -> str:
    start, stop = ("\033[1;32m", "\033[0m") if sys.stdout.isatty() else ("[[", "]]")
    shown, text = tokens[:SHOWN_CHARACTERS] if record.kind in ("text", "ids") else tokens, ""
    for trained, run in itertools.groupby(shown, key=lambda token: token[1]):
        text += start * trained + _visible("".join(piece for piece, _ in run)) + stop * trained
    counts = f"{len(tokens):,} tokens{' so far' * record.continues}, {sum(trained for _, trained in tokens):,} trained"
    return f"{_visible(record.place)}: {counts}\n{text}{' ...' * (len(shown) < len(tokens))}\n"


def _marked_tokens(records: list[Record], model: str, template: str | None) -> Iterator[list[tuple[str, bool]]]:
    if all(record.kind in ("chat", "pairs") for record in records):
        from treadle.recipes.chat.build import marked_tokens

        yield from marked_tokens(model, records, template)
        return
    if template or any(record.kind not in ("text", "ids") for record in records):
        raise SettingsError(
            "--init shows either dialogues, or documents without a template. For other data, use treadle check RECIPE."
        )
    from treadle.data.tokens.store import documents
    from treadle.models.folder import LoadOptions
    from treadle.run.finding import find_model

    tokenizer = find_model(model, LoadOptions()).tokenizer
    for record in records:
        ids = [n for run, _, _ in documents([dataclasses.replace(record, continues=False)], tokenizer) for n in run]
        texts = _spelled(ids, tokenizer) if tokenizer else [f"{n} " for n in ids]
        yield [(text, at > 0) for at, text in enumerate(texts)]


def _spelled(ids: list[int], tokenizer: Any) -> list[str]:
    """Each token's text. A character that takes several tokens goes with the last of them."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend, n) or "" for n in ids]


def _learned(size: int) -> str:
    from treadle.data.tokens.choose import learned_for_size

    return learned_for_size(size)


def prepare(arguments: Prepare) -> None:
    out, files, options = Path(arguments.out), _files(arguments), ReadOptions.of(arguments)
    naming = {key: value for key, value in (("name", arguments.name), ("split", arguments.split)) if value}
    if arguments.format == "bin":
        from treadle.recipes.encoder.prepare import prepare_shards

        count, pattern = prepare_shards(files, out, arguments.tokenizer, options, arguments.max_tokens, **naming)
    elif naming:
        raise SettingsError(f"--{next(iter(naming))} would have no effect without --format bin. Leave it out.")
    else:
        from treadle.data.tokens.prepare import prepare_tokens

        count, pattern = (
            prepare_tokens(files, out, arguments.tokenizer, options, arguments.max_tokens, _learned),
            str(out),
        )
    print(f"Wrote {count:,} tokens to {out}. Train on them with --data {shlex.quote(pattern)}")
