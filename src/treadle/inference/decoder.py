"""Generating with a decoder, and scoring text with it."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from treadle.batch import Batch
from treadle.data.chat import conversations
from treadle.data.chat.targets import messages_of
from treadle.data.chat.templates import Template
from treadle.data.packing import Packed
from treadle.data.read.records import Kind, ReadOptions, Record, read_records
from treadle.data.read.sources import Source, find_sources
from treadle.data.stream import Rows
from treadle.data.tokens.store import open_source, record_files
from treadle.data.windows import Span, check_length, eval_windows
from treadle.errors import InputError, notice
from treadle.generate.generator import Completion, Generator, Request
from treadle.generate.text import TextStream
from treadle.inference.base import LoadedModel
from treadle.objectives.tokens import TokenObjective
from treadle.ops.loss import log_probabilities
from treadle.settings.run import ShapedSettings
from treadle.settings.sampling import Sampling
from treadle.settings.values import changed

LONGEST_DEFAULT_ROW = 2048
KINDS: tuple[Kind, ...] = ("text", "ids", "chat", "pairs")


def pieces_of(growing: Iterable[Completion]) -> Iterator[str]:
    """The text that a completion gains, as it does."""
    length = 0
    for completion in growing:
        if len(completion.text) > length:
            yield completion.text[length:]
            length = len(completion.text)


class LoadedDecoder(LoadedModel):
    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """Without a tokenizer, the prompt and the result are ids with spaces between them."""
        if self.tokenizer is None:
            words = prompt.replace(",", " ").split()
            if not all(word.isdecimal() for word in words):
                raise InputError("This model has no tokenizer. Give the prompt as ids (12 7 99), or add --tokenizer.")
            ids = self._in_vocabulary([int(word) for word in words], "--prompt")
            return (f" {so_far.ids[-1]}" for so_far in self.generator(**sampling).stream(Request(ids)) if so_far.ids)
        if prompt.encode(errors="ignore").decode() != prompt:
            raise InputError("The prompt is not valid Unicode. Give it as UTF-8.")
        ids = self.tokenizer.start_ids + self.tokenizer.encode(prompt)
        ids = ids or self.stop_ids()[:1]  # an empty prompt asks for a new document
        context_length = self.model.context_length
        if context_length is not None and len(ids) > context_length:
            notice(f"The prompt has {len(ids):,} tokens, and the model sees only the last {context_length:,}.")
        return pieces_of(self.generator(**sampling).stream(Request(ids, continues_text=True)))

    def generate_ids(self, prompt: Sequence[int], **sampling: Any) -> list[int]:
        """The new ids, with the stop id if one was drawn."""
        [completion] = self.generator(**sampling).complete([Request(prompt)])
        return completion.ids

    def generator(self, **sampling: Any) -> Generator:
        chosen = changed(Sampling(), sampling)
        self._check_loops(chosen.loops)
        return Generator(self.model, chosen, self.stop_ids(), self.tokenizer, computing=self.computing)

    def stop_ids(self) -> list[int]:
        if self.inference_defaults.get("stop_ids"):
            return self.inference_defaults["stop_ids"]
        if self.tokenizer is None or self.tokenizer.eos_id is None:
            return []
        return [self.tokenizer.eos_id]

    def make_template(self, variables: Mapping[str, Any]) -> Template:
        """The chat template, with these variables beside those that the model was trained with."""
        if self.tokenizer is None:
            raise InputError("Conversations are text, and the model has no tokenizer. Name one with --tokenizer.")
        return Template(self.tokenizer, {**self.inference_defaults.get("template_kwargs", {}), **variables})

    @functools.cached_property
    def _template(self) -> Template:
        return self.make_template({})

    def as_text(self, ids: Iterable[int]) -> Iterator[str]:
        """A character that spans several tokens comes once it is whole."""
        assert self.tokenizer is not None
        stop_ids = self.stop_ids()
        stream = TextStream(self.tokenizer)
        for token in ids:
            if token not in stop_ids:
                yield stream.add(token)
        yield stream.finish()

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        seq_len = self.inference_defaults.get("seq_len")
        if not seq_len:
            seq_len = min(self.model.context_length or sys.maxsize, LONGEST_DEFAULT_ROW)
        settings = self._settings(data, options, seq_len)
        check_length(settings.seq_len, self.model.context_length)
        sets = {source.name: self._rows(source, settings) for source in find_sources(settings.data)}
        objective = TokenObjective(self.tokenizer.byte_lengths if self.tokenizer else None)
        return self._measure(objective, sets, settings, loops)

    def score(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        settings = self._settings(data, options, seq_len=1)  # unused: each record is read whole
        files = [file for source in find_sources(settings.data) for file in source.files]
        for record in read_records(files, ReadOptions.of(settings, *KINDS)):
            ids = self._in_vocabulary(self._ids(record), record.place)
            yield {"logprobs": self.logprobs(ids, loops)}

    @torch.inference_mode()
    def logprobs(self, ids: Sequence[int], loops: int | None = None) -> list[float]:
        """Of each token after the first. A text longer than the context is read in windows that overlap by half."""
        self._check_loops(loops)
        window = self.model.context_length or len(ids)
        logprobs: list[float] = []
        while len(logprobs) < len(ids) - 1:
            done = len(logprobs)
            start = max(0, done - window // 2)
            batch = replace(Batch.of_documents([ids[start : start + window]]), loops=loops).to(self.device)
            targets = torch.tensor(ids[done + 1 : start + window + 1], device=self.device)
            with self.computing(cached=False):
                hidden = self.model(batch).hidden[0, done - start :][: len(targets)]
                logprobs += log_probabilities(hidden, self.model.head(), targets).tolist()
        return logprobs

    def _rows(self, source: Source, settings: ShapedSettings) -> Rows:
        options = ReadOptions.of(settings, *KINDS)
        files = record_files(source)
        if files:
            first_record = next(read_records(files, replace(options, pieces=True)))
            if first_record.kind in conversations.KINDS:
                return self._conversation_rows(source, settings)
        spans = []
        for tokens in open_source(source, self.tokenizer, options):
            tokens.check_vocabulary(self.model.vocab_size)
            if self.inference_defaults.get("eos_id") is not None:
                tokens = replace(tokens, eos_id=self.inference_defaults["eos_id"])
            spans.append(Span.whole(tokens))
        return eval_windows(spans, settings.seq_len, self.inference_defaults.get("isolate_documents", True))

    def _conversation_rows(self, source: Source, settings: ShapedSettings) -> Rows:
        options = ReadOptions.of(settings, *conversations.KINDS)
        examples = conversations.open_conversations(source, self._template, options)
        limit = settings.seq_len
        if settings.seq_len == self.inference_defaults.get("seq_len"):
            # No other length was asked for. Keep all that the model can take, unless its run dropped examples too.
            limit = self.inference_defaults.get("max_example_len", sys.maxsize)
        limit = min(limit, self.model.context_length or limit)
        kept = examples.usable(limit).documents
        counts, dropped = conversations.count_dropped([examples], limit)
        advice = " A longer --seq-len keeps more, up to the model's context." if counts["too_long"] else ""
        if not len(kept):
            raise InputError(f"{source.name} has no example left to score: dropped {dropped}.{advice}")
        if dropped:
            notice(f"Scoring {len(kept):,} examples of {source.name}; dropped {dropped}.{advice}")
        return Packed(kept, max(settings.seq_len, int(kept.lengths.max())))

    def _ids(self, record: Record) -> list[int]:
        if record.kind == "ids":
            return record.fields["input_ids"]
        if self.tokenizer is None:
            raise InputError(f"{record.place} is text, and the model has no tokenizer. Name one with --tokenizer.")
        if record.kind == "text":
            return self.tokenizer.start_ids + self.tokenizer.encode(record.fields["text"])
        return self._template.ids(messages_of(record), record.fields.get("tools"), place=record.place)

    def _in_vocabulary(self, ids: list[int], place: str) -> list[int]:
        if max(ids, default=0) >= self.model.vocab_size:
            raise InputError(
                f"{place}: the id {max(ids)} is outside the model's vocabulary of {self.model.vocab_size}. "
                "Use the model that the ids were made for."
            )
        return ids
