"""treadle data show FILE, and treadle data prepare PATH... --out DIR"""

import json
import shlex
import sys
from dataclasses import dataclass
from typing import Literal

import tyro

from treadle.analysis.formatting import counted
from treadle.analysis.records import FirstRecords, kinds_to_read
from treadle.analysis.records_text import record_text, tokens_text
from treadle.cli.parsing import ReadArguments, parse
from treadle.data.read.records import Kind, ReadOptions, Record
from treadle.data.read.sources import find_sources
from treadle.errors import SettingsError, notice, suggestion
from treadle.settings.values import Size
from treadle.storage.outputs import local_output

SHOWN_RECORDS = 5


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


def show(arguments: Show) -> None:
    if arguments.template and not arguments.init:
        raise SettingsError("--template would have no effect without a model. Give one with --init.")
    files = _files(arguments)
    options = ReadOptions.of(arguments, *kinds_to_read(arguments.kind), pieces=not arguments.json)
    limit = arguments.limit
    if limit is None and not arguments.json:
        limit = SHOWN_RECORDS
    records = FirstRecords(files, options, limit, as_chat=arguments.kind == "chat")
    if arguments.init:
        _print_tokens(list(records), arguments.init, arguments.template, arguments.json)
    else:
        for record in records:
            print(json.dumps(record.fields, default=str) if arguments.json else record_text(record))
    if not arguments.json:
        counts = [counted(count, f"{kind} record") for kind, count in records.counts.items()]
        notice(", ".join(counts) + ".")


def _print_tokens(records: list[Record], model: str, template: str | None, as_json: bool) -> None:
    if all(record.kind in ("chat", "pairs") for record in records):
        from treadle.recipes.chat.build import marked_tokens
    else:
        from treadle.analysis.document_tokens import marked_tokens

    for record, tokens in zip(records, marked_tokens(model, records, template), strict=True):
        if as_json:
            texts, trained = zip(*tokens, strict=True)
            print(json.dumps({"tokens": texts, "trained": trained}))
        else:
            print(tokens_text(record, tokens, colour=sys.stdout.isatty()))


def prepare(arguments: Prepare) -> None:
    out = local_output(arguments.out)
    files = _files(arguments)
    options = ReadOptions.of(arguments)
    naming = {}
    if arguments.name:
        naming["name"] = arguments.name
    if arguments.split:
        naming["split"] = arguments.split
    if arguments.format == "bin":
        from treadle.recipes.encoder.prepare import prepare_shards

        count, pattern = prepare_shards(files, out, arguments.tokenizer, options, arguments.max_tokens, **naming)
    elif naming:
        raise SettingsError(f"--{next(iter(naming))} would have no effect without --format bin. Leave it out.")
    else:
        from treadle.data.tokens.choose import learned_for_size
        from treadle.data.tokens.prepare import prepare_tokens

        count = prepare_tokens(files, out, arguments.tokenizer, options, arguments.max_tokens, learned_for_size)
        pattern = str(out)
    print(f"Wrote {count:,} tokens to {out}. Train on them with --data {shlex.quote(pattern)}")


def _files(arguments: ReadArguments) -> list[str]:
    if not arguments.data:
        raise SettingsError("name the data: files, folders or globs.")
    files: list[str] = []
    for source in find_sources(arguments.data):
        files += source.files
    return files
