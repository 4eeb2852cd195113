"""Generating with a decoder, and scoring text with it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers.decoders import DecodeStream

from treadle.batch import Batch
from treadle.data.read.records import Kind, ReadOptions, Record, read_records
from treadle.data.read.sources import Source, find_sources
from treadle.data.stream import Rows
from treadle.data.tokens.store import open_source, record_files
from treadle.data.windows import Span
from treadle.errors import InputError
from treadle.generate import generate
from treadle.inference.base import LoadedModel
from treadle.objectives.tokens import TokenObjective
from treadle.ops.loss import log_probabilities
from treadle.recipes.common import check_length
from treadle.recipes.pretrain.corpus import eval_windows
from treadle.settings.run import Settings
from treadle.settings.sampling import Sampling
from treadle.settings.values import changed

LONGEST_DEFAULT_ROW = 2048
KINDS: tuple[Kind, ...] = ("text", "ids", "chat", "pairs")


class LoadedDecoder(LoadedModel):
    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """Without a tokenizer, the prompt and the result are ids with spaces between them."""
        if self.tokenizer is None:
            words = prompt.replace(",", " ").split()
            if not all(word.isdecimal() for word in words):
                raise InputError("This model has no tokenizer. Give the prompt as ids (12 7 99), or add --tokenizer.")
            ids = self._in_vocabulary([int(word) for word in words], "--prompt")
            return (f" {token}" for token in self.generate_ids(ids, **sampling))
        if prompt.encode(errors="ignore").decode() != prompt:
            raise InputError("The prompt is not valid Unicode. Give it as UTF-8.")
        ids = self.tokenizer.start_ids + self.tokenizer.encode(prompt)
        ids = ids or self.stop_ids()[:1]  # an empty prompt asks for a new document
        return self.as_text(self.generate_ids(ids, **sampling), after=ids)

    def generate_ids(self, prompt: Sequence[int], **sampling: Any) -> Iterator[int]:
        """The new ids, with the stop id if one was drawn."""
        chosen, size = changed(Sampling(), sampling), self.tokenizer.size if self.tokenizer else None
        self._check_loops(chosen.loops)
        return generate(self.model, prompt, chosen, stop_ids=self.stop_ids(), vocab_size=size)

    def stop_ids(self) -> list[int]:
        eos = self.tokenizer.eos_id if self.tokenizer else None
        return self.inference_defaults.get("stop_ids") or ([] if eos is None else [eos])

    def as_text(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """A character that spans several tokens comes once it is whole."""
        assert self.tokenizer is not None
        backend, decoder, stops = self.tokenizer.backend, DecodeStream(skip_special_tokens=True), self.stop_ids()
        for token in after:
            decoder.step(backend, token)
        held = []
        for token in (token for token in ids if token not in stops):
            held.append(token)
            if (text := decoder.step(backend, token)) is not None:
                held.clear()
                yield text
        yield self.tokenizer.decode(held)

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        seq_len = self.inference_defaults.get("seq_len") or min(self.model.context_length or 10**9, LONGEST_DEFAULT_ROW)
        settings = self._settings(data, options, seq_len)
        check_length(self.model, settings.seq_len or 1)
        sets = {source.name: self._rows(source, settings) for source in find_sources(settings.data)}
        objective = TokenObjective(self.tokenizer.byte_lengths if self.tokenizer else None)
        return self._measure(objective, sets, settings, loops)

    def score(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        settings = self._settings(data, options, 1)
        files = [file for source in find_sources(settings.data) for file in source.files]
        for record in read_records(files, ReadOptions.of(settings, *KINDS)):
            yield {"logprobs": self.logprobs(self._in_vocabulary(self._ids(record), record.place), loops)}

    @torch.inference_mode()
    def logprobs(self, ids: Sequence[int], loops: int | None = None) -> list[float]:
        """Of each token after the first. A text longer than the context is read in windows that overlap by half."""
        self._check_loops(loops)
        reach, found = self.model.context_length or len(ids), []  # type: ignore[var-annotated]
        while len(found) < len(ids) - 1:
            start = max(0, len(found) - reach // 2)
            batch = replace(Batch.of_documents([ids[start : start + reach]]), loops=loops).to(self.device)
            targets = torch.tensor(ids[len(found) + 1 : start + reach + 1], device=self.device)
            hidden = self.model(batch).hidden[0, len(found) - start :][: len(targets)]
            found += log_probabilities(hidden, self.model.head(), targets).tolist()
        return found

    def _rows(self, source: Source, settings: Settings) -> Rows:
        options, files = ReadOptions.of(settings, *KINDS), record_files(source)
        if files and next(read_records(files, replace(options, pieces=True))).kind in ("chat", "pairs"):
            from treadle.inference import chat

            return chat.conversation_rows(self, source, settings)
        parts = open_source(source, self.tokenizer, options)
        for part in parts:
            part.check_vocabulary(self.model.vocab_size)
        eos_id = self.inference_defaults.get("eos_id")
        spans = [Span.whole(part if eos_id is None else replace(part, eos_id=eos_id)) for part in parts]
        return eval_windows(spans, settings.seq_len or 1, self.inference_defaults.get("isolate_documents", True))

    def _ids(self, record: Record) -> list[int]:
        if record.kind == "ids":
            return record.fields["input_ids"]
        if self.tokenizer is None:
            raise InputError(f"{record.place} is text, and the model has no tokenizer. Name one with --tokenizer.")
        if record.kind == "text":
            return self.tokenizer.start_ids + self.tokenizer.encode(record.fields["text"])
        from treadle.inference import chat

        return chat.conversation_ids(self, record)

    def _in_vocabulary(self, ids: list[int], place: str) -> list[int]:
        if max(ids, default=0) >= self.model.vocab_size:
            raise InputError(
                f"{place}: the id {max(ids)} is outside the model's vocabulary of {self.model.vocab_size}. "
                "Use the model that the ids were made for."
            )
        return ids
