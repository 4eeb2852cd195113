"""treadle data show FILE, and treadle data prepare PATH... --out DIR"""

import itertools
import shlex
import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import tyro

from treadle.analysis.records import Survey, as_chat, kinds_to_read
from treadle.analysis.records_text import SHOWN_TOKENS, record_text, row_text, summary_text, tokens_text
from treadle.cli.help import asks_for_help, wrapped
from treadle.cli.parsing import ReadArguments, TokenizeArguments, parse
from treadle.data.read.datasets import Dataset, check_config, find_datasets, parts_to_show, training_parts
from treadle.data.read.records import Kind, ReadOptions, Record
from treadle.data.tokens.chunks import Part
from treadle.errors import SettingsError, notice, suggestion
from treadle.settings.dialogue import Variables
from treadle.settings.values import Size, flag, flatten
from treadle.storage.files import to_json
from treadle.storage.outputs import local_output
from treadle.terminal import show, show_unescaped

if TYPE_CHECKING:
    from treadle.analysis.record_tokens import RecordTokenizer, Tokenized

SHOWN_RECORDS = 5


@dataclass(frozen=True, kw_only=True)
class Show(TokenizeArguments):
    """Print the records of a dataset as treadle reads them, and check all of them."""

    data: tyro.conf.Positional[tuple[str, ...]]
    """The data: files, folders, globs, URLs or Hub datasets."""
    kind: Kind | None = None
    """The kind of records to read the data as. Default: detected from the column names."""
    limit: Size | None = None
    """Number of records to print. All records are checked in any case. Default: 5, or all with --json."""
    json: bool = False
    """Print a line of JSON for each record."""
    init: str | None = None
    """Show the tokens as this model would see them, and highlight those that count in the loss."""
    template: str | None = None
    """With --init, a chat template to use in place of the model's own."""
    template_kwargs: Variables = field(default_factory=dict)
    """With --init, variables for the chat template, as in enable_thinking=false."""
    step: Size | None = None
    """Give a run folder in place of the data, and print the batch of this step, with the source of each sequence."""
    trust_remote_code: bool = False
    """With --step, allow the code of the run's recipe file or model to run."""


@dataclass(frozen=True, kw_only=True)
class Prepare(TokenizeArguments):
    """Tokenize a dataset ahead of time. This is optional, as training tokenizes and caches its data by itself."""

    data: tyro.conf.Positional[tuple[str, ...]]
    """The data: files, folders, globs, URLs or Hub datasets."""
    out: str
    """The folder to write, or an HDF5 file if the name ends in .h5."""
    tokenizer: str | None = None
    """The tokenizer: a Hub name, a folder, bytes, or bpe:N to train one of N tokens. Default: GPT-2's for HDF5, else
    one trained on the data."""
    max_tokens: Size | None = None
    """Stop after the document that brings the total to this many tokens."""
    part: str | None = None
    """With I/N, such as 1/4, prepare only that share of the data, so that N machines can divide the work."""
    format: Literal["bin"] | None = None
    """With bin, write shards for the encoder recipe, named NAME_SPLIT_000000.bin."""
    name: str | None = None
    """With --format bin, the NAME in the names of the shards. Default: data."""
    split: str | None = None
    """With --format bin, the SPLIT in the names of the shards. Default: train."""


def main(words: list[str]) -> None:
    action = words[0] if words else "--help"
    if asks_for_help([action]):
        show("usage: treadle data show|prepare [--help]\n")
        show(wrapped(str(Show.__doc__), first="  show     "))
        show(wrapped(str(Prepare.__doc__), first="  prepare  "))
    elif action == "show":
        show_data(parse(Show, "data show", words[1:]))
    elif action == "prepare":
        prepare(parse(Prepare, "data prepare", words[1:]))
    else:
        raise SettingsError(f"unknown command 'data {action}'. {suggestion(action, ['show', 'prepare'])}")


def show_step(arguments: Show, step: int) -> None:
    defaults = flatten(Show(data=arguments.data))
    for key, value in flatten(arguments).items():
        if value != defaults[key] and key not in ("step", "json", "limit", "trust_remote_code"):
            raise SettingsError(f"{flag(key)} would have no effect with --step, which reads as the run did.")
    if len(arguments.data) != 1:
        raise SettingsError("--step shows a step of one run. Give its folder.")
    from treadle.recipes.step_rows import rows_of_step

    rows = rows_of_step(arguments.data[0], step, arguments.trust_remote_code)
    for row in itertools.islice(rows, arguments.limit):
        show(to_json(row) if arguments.json else row_text(row))


def show_data(arguments: Show) -> None:
    if arguments.step is not None:
        show_step(arguments, arguments.step)
        return
    if arguments.trust_remote_code:
        raise SettingsError("--trust-remote-code would have no effect without --step. Leave it out.")
    if arguments.template_kwargs and not arguments.init:
        raise SettingsError("--template-kwargs would have no effect without a model. Give one with --init.")
    if arguments.template and not arguments.init:
        raise SettingsError("--template would have no effect without a model. Give one with --init.")
    if arguments.special_tokens and not arguments.init:
        raise SettingsError("--special-tokens would have no effect without a model. Give one with --init.")
    options = ReadOptions.of(arguments, *kinds_to_read(arguments.kind), pieces=not arguments.json)
    limit = arguments.limit
    if limit is None and not arguments.json:
        limit = SHOWN_RECORDS
    datasets = _datasets(arguments, options)
    tokenizer = None
    if arguments.init:
        from treadle.analysis.record_tokens import RecordTokenizer

        kept_ids = None if arguments.json else SHOWN_TOKENS
        tokenizer = RecordTokenizer(
            arguments.init, arguments.template, options.special_ids, kept_ids, arguments.template_kwargs
        )

    shown = 0
    summaries = []
    for dataset, source in zip(datasets, parts_to_show(datasets, arguments.data_split), strict=True):
        survey = Survey(source, options)
        for item in survey.tokenized(tokenizer) if tokenizer else survey.records():
            if limit is None or shown < limit:
                _show_item(item, tokenizer, arguments)
                shown += 1
        summaries.append(summary_text(survey, dataset.described(("took", source))))
    sys.stdout.flush()  # so that the summary comes last in a pipe too
    notice("\n".join(summaries))


def _show_item(item: "Record | Tokenized", tokenizer: "RecordTokenizer | None", arguments: Show) -> None:
    if isinstance(item, Record):
        record = as_chat(item) if arguments.kind == "chat" else item
        show(to_json(record.fields, default=str) if arguments.json else record_text(record))
        return
    assert tokenizer is not None
    texts = tokenizer.texts(item.ids)
    if arguments.json:
        show(to_json({"tokens": texts, "trained": item.trained}))
    else:
        show_unescaped(tokens_text(item, texts, colour=sys.stdout.isatty()) + "\n")


def prepare(arguments: Prepare) -> None:
    out = local_output(arguments.out)
    part = None if arguments.part is None else Part.parse(arguments.part)
    if part is not None and arguments.format == "bin":
        raise SettingsError("--part does not go with --format bin. Give each machine its own files and its own --name.")
    files, options = _to_prepare(arguments)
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
        from treadle.data.tokens.prepare import prepare_tokens

        count = prepare_tokens(files, out, arguments.tokenizer, options, arguments.max_tokens, part)
        pattern = str(out)
    training = f"--data {shlex.quote(pattern)}"
    if part is None:
        show(f"Wrote {count:,} tokens to {out}. Train on them with {training}")
    else:
        show(f"Wrote {count:,} tokens to {out / part.folder_name}. Once all the parts are there, train with {training}")


def _datasets(arguments: ReadArguments, options: ReadOptions) -> list[Dataset]:
    if not arguments.data:
        raise SettingsError("name the data: files, folders or globs.")
    check_config(arguments.data, arguments.data_config)
    return find_datasets(arguments.data, options, arguments.data_config)


def _to_prepare(arguments: Prepare) -> tuple[list[str], ReadOptions]:
    """The files of all the sources together, and how to read them."""
    options = ReadOptions.of(arguments)
    datasets = _datasets(arguments, options)
    sources = training_parts(datasets, arguments.data_split)
    if len({source.split for source in sources}) > 1:
        raise SettingsError(f"The sources mark the split {arguments.data_split} in different ways. Prepare each alone.")
    for dataset, source in zip(datasets, sources, strict=True):
        dataset.tell(("preparing", source))
    return [file for source in sources for file in source.files], options.for_source(sources[0])
