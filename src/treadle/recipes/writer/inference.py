"""A reader with its writer: one read of a context serves the reader's outputs and any number of written fields."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.data.read.datasets import sources_to_evaluate, sources_to_score
from treadle.data.read.memory import as_patterns
from treadle.data.read.records import ReadOptions, Record
from treadle.errors import InputError, notice
from treadle.generate.generator import Generator, Request
from treadle.generate.rows import Prefix, continue_prefix
from treadle.inference.base import LoadedModel
from treadle.inference.completing import Completer
from treadle.inference.decoder import LoadedDecoder, pieces_of
from treadle.inference.prompts import Chat, Prompt
from treadle.inference.rows import Scored, every_row, scored_rows
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.models.writer.model import Writer
from treadle.ops.loss import log_probabilities
from treadle.recipes.encoder.labelled import text_or_pair
from treadle.recipes.encoder.special_tokens import TruncatingTokenizer
from treadle.recipes.writer.contexts import Contexts, open_contexts
from treadle.recipes.writer.data import Groups, Passage, make_prompt_format
from treadle.recipes.writer.objective import WriterObjective
from treadle.recipes.writer.reading import grouped
from treadle.recipes.writer.settings import GROUP_TOKENS, WriterSettings
from treadle.settings.compute import Compute
from treadle.settings.run import shaped
from treadle.settings.sampling import Sampling
from treadle.settings.values import changed


class LoadedWriter(LoadedModel):
    model: Writer

    def __init__(self, files: ModelFiles, compute: Compute | None = None) -> None:
        super().__init__(files, compute)
        if files.tokenizer is None:
            raise InputError(f"{files.path} has lost its tokenizer. Name the reader's with --tokenizer.")
        origin = self.model.origin
        self.prompt_format = make_prompt_format(origin.prompt_format, files.tokenizer)
        reader_files = ModelFiles(self.model.reader, {}, files.tokenizer, origin.reader.files.inference_defaults)
        self.reader = LoadedDecoder(reader_files, compute)
        """The reader alone, as `treadle.load` would give it. It takes no further memory."""
        self.labels: Sequence[str] = ()
        """Those of a reader that is a classifier."""
        class_head = origin.reader.class_head
        if class_head is not None:
            self.labels = class_head.labels
            self._class_weight = class_head.read_weight().to(self.device, torch.float32)
            limit = origin.reader.files.inference_defaults.get("seq_len") or self.model.context_length
            self._as_classifier = TruncatingTokenizer(origin.reader.files.tokenizer or files.tokenizer, limit or 2**20)

    def read(self, context: str) -> "Reading":
        return Reading(self, self.prompt_format.context(context), context)

    def classify(self, texts: str | Sequence[str | tuple[str, str]]) -> list[dict[str, Any]]:
        """The reader's likeliest label for each text or pair, and its probability."""
        if isinstance(texts, str):
            texts = [texts]
        return [self._label(text, None) for text in texts]

    def _label(self, text: str | tuple[str, str], reading: "Reading | None") -> dict[str, Any]:
        """From the reading, if that began with the ids that the classifier takes. In the chat layout it does not."""
        if not self.labels:
            raise InputError("This writer's reader has no labels. Train one with `treadle train classifier --init`.")
        ids, was_cut = self._as_classifier.encode([text])[0]
        if was_cut:
            notice(f"A label is given from only {len(ids):,} tokens of its text, as the classifier does.")
        if reading is None or reading.ids[: len(ids)] != ids:
            reading = Reading(self, ids)
        best = (self._class_weight @ reading.hidden[len(ids) - 1]).softmax(-1).max(-1)
        return {"label": self.labels[int(best.indices)], "probability": float(best.values)}

    def stream(self, prompt: str, context: str | None = None, **sampling: Any) -> Iterator[str]:
        return self._read_given(context).stream(prompt, **sampling)

    def _completer(self, samples: int = 1, context: str | None = None, **sampling: Any) -> Completer:
        reading = self._read_given(context)

        def request_of(prompt: Prompt, max_tokens: int) -> Request:
            if isinstance(prompt, Chat) and len(prompt.messages) == 1:
                prompt = prompt.messages[0]["content"]
            if not isinstance(prompt, str):
                raise InputError("A writer takes a single prompt, as text.")
            return reading.request(self.prompt_format.prompt(prompt), max_tokens)

        return Completer(reading.generator(writes=True, **sampling), request_of, samples)

    def _read_given(self, context: str | None) -> "Reading":
        if context is None:
            raise InputError("A writer writes about a context. Give a file that holds one with --context.")
        reading = self.read(context)
        if self.labels:
            notice("The reader's label: {label} ({probability:.1%}).".format(**reading.label()))
        return reading

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        """Every kept field that training would not have found too long, whatever its split."""
        defaults = self.inference_defaults
        chosen = {
            "seq_len": defaults.get("seq_len", GROUP_TOKENS),
            "data": as_patterns(data, "data"),
            **options,
        }
        chosen["special_tokens"] = chosen.get("special_tokens") or "text"
        longest = max(defaults.get("max_item_tokens", chosen["seq_len"]), options.get("seq_len", 0))
        longest = min(longest, self.model.context_length or longest)
        settings = changed(WriterSettings(), {**self.compute.as_settings(), "max_item_tokens": longest, **chosen})
        read_options = ReadOptions.of(settings, "contexts")
        stores = {}
        for source in sources_to_evaluate(settings):
            options_here = read_options.for_source(source)
            stores[source.name] = open_contexts(source, self.prompt_format, options_here, distinct_ids=False)
        contexts = Contexts(list(stores.values()))
        records = dict(zip(stores, contexts.by_store(), strict=True))
        groups, counts = grouped(contexts, records, settings, "evaluation", ", ".join(settings.data))
        sets = {name: Groups(part) for name, part in groups.items()}
        objective = WriterObjective(self.prompt_format.tokenizer.byte_lengths)
        figures = self._measure(objective, sets, shaped(replace(settings, batch_rows=1)), loops)
        if counts["too_long"]:
            figures["left_out"] = counts["too_long"]
        return figures

    def score_rows(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[Scored]:
        """For each record, a list for each of its fields, kept or not; and the reader's label, if it has labels."""
        self._check_loops(loops)
        settings = self._settings(data, options, seq_len=1)  # unused: each record is read whole
        read_options = ReadOptions.of(settings, "contexts")
        names = ["logprobs"]
        if self.labels:
            read_options = ReadOptions.of(settings, "contexts", "labelled", labels_optional=True)
            names = ["label", "probability"]
        rows = every_row(sources_to_score(settings), read_options)
        return scored_rows(rows, lambda records: map(self._score, records), names)

    def _score(self, record: Record) -> dict[str, Any]:
        if record.kind == "labelled":
            return self._label(text_or_pair(record), None)
        try:
            reading = self.read(record.fields["context"])
            logprobs = [reading.logprobs(one["prompt"], one["target"]) for one in record.fields["fields"]]
        except InputError as error:
            return {"error": str(error)}
        label = reading.label() if self.labels else {}
        return label | {"logprobs": logprobs}

    def example(self, passage: Passage) -> dict[str, Any]:
        """For the end of a run: what is written for one field, held out if any is."""
        prompt, target = passage.fields[0]
        reading = Reading(self, passage.context)
        written = "".join(reading.follow(prompt, writes=True, temperature=0, max_tokens=len(target) + 20))
        decode = self.prompt_format.tokenizer.decode
        return {"samples": [f"Prompt:  {decode(prompt).strip()}\nWritten: {written}\nTarget:  {decode(target)}"]}


class Reading:
    """A context that has been read. Nothing that follows changes it."""

    def __init__(self, loaded: LoadedWriter, ids: Sequence[int], text: str = "") -> None:
        if not ids:
            raise InputError("The context is empty. Give some text to read.")
        self._loaded = loaded
        self._text = text
        self.ids = list(ids)
        self._room(0)
        model = loaded.model
        with loaded.computing():
            hidden, for_reader, for_writer = model.read_context(Batch.of_documents([ids]).to(loaded.device))
        self._prefixes = {model.reader: Prefix(self.ids, for_reader), model.writer: Prefix(self.ids, for_writer)}
        self.hidden = hidden.float()
        """[tokens, width] the reader's last hidden states: what a task head takes."""

    def label(self) -> dict[str, Any]:
        """The `label` that the reader, as a classifier, gives the context, and its `probability`."""
        return self._loaded._label(self._text, self)

    def logits(self) -> Tensor:
        """[vocabulary] the reader's, for the token after the context."""
        with self._loaded.computing():
            return self._loaded.model.head().logits(self.hidden[-1])

    def query(self, text: str) -> Tensor:
        """[tokens, width] the reader's last hidden states for a text that continues the context."""
        return self._hidden(self._loaded.model.reader, self._loaded.prompt_format.tokenizer.encode(text))

    def ask(self, text: str, **sampling: Any) -> str:
        """What the reader, with its own weights, generates after the context and the text."""
        return "".join(self.follow(self._loaded.prompt_format.tokenizer.encode(text), writes=False, **sampling))

    def write(self, prompt: str, **sampling: Any) -> str:
        """A field. Takes max_tokens, temperature, top_p and seed."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """The same, piece by piece."""
        return self.follow(self._loaded.prompt_format.prompt(prompt), writes=True, **sampling)

    def logprobs(self, prompt: str, target: str) -> list[float]:
        """The writer's, of each token of the target and of the end token."""
        model = self._loaded.model
        prompt_ids = self._loaded.prompt_format.prompt(prompt)
        target_ids = self._loaded.prompt_format.target(target)
        self._check_prompt(prompt_ids)
        hidden = self._hidden(model.writer, prompt_ids + target_ids[:-1])[-len(target_ids) :]
        with self._loaded.computing():
            return log_probabilities(hidden, model.head(), torch.tensor(target_ids, device=hidden.device)).tolist()

    def follow(self, ids: Sequence[int], writes: bool, **sampling: Any) -> Iterator[str]:
        """What the writer, or else the reader, generates after the context and these ids."""
        generator = self.generator(writes, **sampling)
        request = self.request(ids, generator.sampling.max_tokens)
        # A target is tokenized by itself, so it is decoded by itself.
        return pieces_of(generator.stream(replace(request, continues_text=not writes)))

    def request(self, ids: Sequence[int], max_tokens: int) -> Request:
        self._check_prompt(ids)
        room = self._room(len(ids)) + 1  # the last new token is never read
        return Request(ids, max_tokens=int(min(max_tokens, room)))

    def generator(self, writes: bool, **sampling: Any) -> Generator:
        loaded = self._loaded
        chosen = changed(Sampling(), sampling)
        loaded._check_loops(chosen.loops)
        model: Model
        if writes:
            model = loaded.model.writer
            stop_ids = [loaded.prompt_format.end_id]
        else:
            model = loaded.model.reader
            stop_ids = loaded.reader.stop_ids()
        tokenizer = loaded.prompt_format.tokenizer
        prefix = self._prefixes[model]
        return Generator(model, chosen, stop_ids, tokenizer, prefix=prefix, computing=loaded.computing)

    def _hidden(self, model: Model, ids: Sequence[int]) -> Tensor:
        self._check_prompt(ids)
        with self._loaded.computing():
            return continue_prefix(model, self._prefixes[model], ids).float()

    def _check_prompt(self, ids: Sequence[int]) -> None:
        if not ids:
            raise InputError("The prompt is empty, and needs at least one token. Say in it what to write.")
        self._room(len(ids))

    def _room(self, more: int) -> float:
        """Slots that are left in the reader's context after so many more tokens."""
        context_length = self._loaded.model.context_length or float("inf")
        length = len(self.ids) + more
        if length > context_length:
            raise InputError(
                f"The text has {length:,} tokens, and the reader takes {context_length:,}. Shorten the context."
            )
        return context_length - length
