"""A reader with its writer: one read of a context serves the reader's outputs and any number of written fields."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.data.read.records import ReadOptions, read_records
from treadle.data.read.sources import find_sources
from treadle.errors import InputError
from treadle.generate import generate
from treadle.inference import decoder
from treadle.inference.base import LoadedModel
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.models.writer.model import Writer
from treadle.models.writer.state import Continuation, read
from treadle.ops.loss import log_probabilities
from treadle.recipes.writer.build import LONGEST_DEFAULT_ITEM, grouped
from treadle.recipes.writer.data import LAYOUTS, Passage
from treadle.recipes.writer.objective import WriterObjective
from treadle.recipes.writer.settings import WriterSettings
from treadle.settings.run import shaped
from treadle.settings.sampling import Sampling
from treadle.settings.values import changed


class LoadedWriter(LoadedModel):
    model: Writer

    def __init__(self, stored: ModelFiles, device: str | None = None) -> None:
        super().__init__(stored, device)
        if stored.tokenizer is None:
            raise InputError(f"{stored.path} has lost its tokenizer. Name the reader's with --tokenizer.")
        origin = self.model.origin
        self.layout = LAYOUTS[origin.layout](stored.tokenizer)
        self.reader = decoder.LoadedDecoder(
            ModelFiles(self.model.reader, {}, stored.tokenizer, origin.reader.stored.inference_defaults), device
        )
        """The reader alone, as `treadle.load` would give it. It takes no further memory."""

    def read(self, context: str) -> "Reading":
        return Reading(self, self.layout.context(context))

    def stream(self, prompt: str, context: str | None = None, **sampling: Any) -> Iterator[str]:
        if context is None:
            raise InputError("A writer writes about a context. Give a file that holds one with --context.")
        return self.read(context).stream(prompt, **sampling)

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        """Every kept field that training would not have found too long, whatever its split."""
        chosen = {"seq_len": self.inference_defaults.get("seq_len", LONGEST_DEFAULT_ITEM), "data": data, **options}
        longest = max(self.inference_defaults.get("max_item_tokens", chosen["seq_len"]), options.get("seq_len", 0))
        longest = min(longest, self.model.context_length or longest)
        settings = changed(WriterSettings(device=self.device.type, max_item_tokens=longest), chosen)  # type: ignore[arg-type]
        sources, reading = find_sources(settings.data), ReadOptions.of(settings, "contexts")
        records = {source.name: list(read_records(source.files, reading)) for source in sources}
        sets, _ = grouped(records, self.layout, settings, "evaluation", ", ".join(settings.data))
        return self._measure(
            WriterObjective(self.layout.tokenizer.byte_lengths), sets, shaped(replace(settings, batch_rows=1)), loops
        )

    def score(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        """For each record, a list for each of its fields, kept or not."""
        self._check_loops(loops)
        settings = self._settings(data, options, 1)
        files = [file for source in find_sources(settings.data) for file in source.files]
        for record in read_records(files, ReadOptions.of(settings, "contexts")):
            try:
                reading = self.read(record.fields["context"])
                found = [reading.logprobs(field["prompt"], field["target"]) for field in record.fields["fields"]]
            except InputError as error:
                raise InputError(f"{record.place}: {error}") from error
            yield {"logprobs": found}

    def example(self, passage: Passage) -> dict[str, Any]:
        """For the end of a run: what is written for one field, held out if any is."""
        (prompt, target), decode = passage.fields[0], self.layout.tokenizer.decode
        written = Reading(self, passage.context).follow(prompt, writes=True, temperature=0, max_tokens=len(target) + 20)
        return {
            "samples": [f"Prompt:  {decode(prompt).strip()}\nWritten: {''.join(written)}\nTarget:  {decode(target)}"]
        }


class Reading:
    """A context that has been read. Nothing that follows changes it."""

    def __init__(self, loaded: LoadedWriter, ids: Sequence[int]) -> None:
        if not ids:
            raise InputError("The context is empty. Give some text to read.")
        self._loaded, self.ids = loaded, list(ids)
        self._room(0)
        hidden, self._state = read(loaded.model.reader, Batch.of_documents([ids]).to(loaded.device))
        self.hidden = hidden[0]
        """[tokens, width] the reader's last hidden states: what a task head takes."""

    def logits(self) -> Tensor:
        """[vocabulary] the reader's, for the token after the context."""
        return self._loaded.model.head().logits(self.hidden[-1])

    def query(self, text: str) -> Tensor:
        """[tokens, width] the reader's last hidden states for a text that continues the context."""
        return self._hidden(self._loaded.model.reader, self._loaded.layout.tokenizer.encode(text))

    def ask(self, text: str, **sampling: Any) -> str:
        """What the reader, with its own weights, generates after the context and the text."""
        return "".join(self.follow(self._loaded.layout.tokenizer.encode(text), writes=False, **sampling))

    def write(self, prompt: str, **sampling: Any) -> str:
        """A field. Takes max_tokens, temperature, top_p and seed."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """The same, piece by piece."""
        return self.follow(self._loaded.layout.prompt(prompt), writes=True, **sampling)

    def logprobs(self, prompt: str, target: str) -> list[float]:
        """The writer's, of each token of the target and of the end token."""
        model, layout = self._loaded.model, self._loaded.layout
        ids, wanted = layout.prompt(prompt), layout.target(target)
        self._check_prompt(ids)
        hidden = self._hidden(model.writer, ids + wanted[:-1])[-len(wanted) :]
        return log_probabilities(hidden, model.head(), torch.tensor(wanted, device=hidden.device)).tolist()

    def follow(self, ids: Sequence[int], writes: bool, **sampling: Any) -> Iterator[str]:
        loaded, chosen = self._loaded, changed(Sampling(), sampling)
        loaded._check_loops(chosen.loops)
        self._check_prompt(ids)
        chosen = replace(chosen, max_tokens=int(min(chosen.max_tokens, self._room(len(ids)) + 1)))
        model = Continuation(loaded.model.writer if writes else loaded.model.reader, self._state)
        stops = [loaded.layout.end_id] if writes else loaded.reader.stop_ids()
        new = generate(model, ids, chosen, stop_ids=stops, vocab_size=loaded.layout.tokenizer.size)
        # A target is tokenized by itself, so it is decoded by itself.
        return loaded.reader.as_text((token for token in new if token not in stops), after=() if writes else ids)

    @torch.no_grad()
    def _hidden(self, model: Model, ids: Sequence[int]) -> Tensor:
        self._check_prompt(ids)
        return Continuation(model, self._state)(Batch.of_documents([ids]).to(self._loaded.device)).hidden[0]

    def _check_prompt(self, ids: Sequence[int]) -> None:
        if not ids:
            raise InputError("The prompt is empty, and needs at least one token. Say in it what to write.")
        self._room(len(ids))

    def _room(self, more: int) -> float:
        reach, length = self._loaded.model.context_length or float("inf"), len(self.ids) + more
        if length > reach:
            raise InputError(f"The text has {length:,} tokens, and the reader takes {reach:,}. Shorten the context.")
        return reach - length
