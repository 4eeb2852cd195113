"""Using a classifier: labelling texts and files, and measuring it on labelled ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows, label_slots
from treadle.data.read.datasets import sources_to_evaluate, sources_to_score
from treadle.data.read.records import ReadOptions, Record
from treadle.data.read.sources import Source
from treadle.errors import InputError
from treadle.inference.rows import Scored, every_row, scored_rows
from treadle.recipes.encoder.bin_files import bin_files_of
from treadle.recipes.encoder.classifier.build import USUAL_SEQ_LEN
from treadle.recipes.encoder.classifier.objective import ClassObjective
from treadle.recipes.encoder.inference import LoadedBidirectional
from treadle.recipes.encoder.labelled import LabelledExamples, encode_records, numbered, read_labelled, report_cut
from treadle.recipes.encoder.special_tokens import TruncatingTokenizer
from treadle.settings.run import ShapedSettings


class LoadedClassifier(LoadedBidirectional):
    def classify(self, texts: Sequence[str | tuple[str, str]]) -> list[dict[str, Any]]:
        """The likeliest label of each text or pair, and its probability."""
        if isinstance(texts, str):
            texts = [texts]
        if not len(texts):
            return []
        return list(self._predict(self._documents(texts, self.seq_len)))

    def score_rows(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[Scored]:
        self._check_loops(loops)
        self._labels_are_independent()  # a regression is refused here, and not for each record
        settings = self._settings(data, options, self.seq_len)
        for source in sources_to_score(settings):
            if bin_files_of(source):  # prepared ids, which have no columns
                for examples in self._read(source, settings, labels_optional=True):
                    for result in self._predict(examples.documents):
                        yield {}, result
            else:
                yield from self._score_source(source, settings)

    def _score_source(self, source: Source, settings: ShapedSettings) -> Iterator[Scored]:
        limit = min(settings.seq_len, self.model.context_length or settings.seq_len)
        truncating = TruncatingTokenizer(self._text_tokenizer, limit, settings.special_tokens == "ids")
        cut = 0
        first_cut = ""

        def score(records: list[Record]) -> Iterator[dict[str, Any]]:
            nonlocal cut, first_cut
            documents = []
            for record, ids, was_cut in encode_records(records, truncating):
                documents.append(ids)
                if was_cut:
                    cut += 1
                    first_cut = first_cut or record.place
            yield from self._predict(Extents.of(documents))

        rows = every_row([source], ReadOptions.of(settings, "labelled", labels_optional=True))
        yield from scored_rows(rows, score, ["label", "probability"])
        if cut:
            report_cut(cut, limit, first_cut)

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        settings = self._settings(data, options, self.seq_len)
        if self._labels_are_independent():
            raise InputError(
                "This model gives each label a probability of its own (multi_label_classification), and eval takes "
                "one label for each text. Use `treadle score`."
            )
        sets = {}
        cut = 0
        for source in sources_to_evaluate(settings):
            parts = self._read(source, settings)
            cut += sum(int(part.was_cut.sum()) for part in parts)
            documents = numbered(parts, self.model.labels)
            sets[source.name] = DocumentRows(documents, max(USUAL_SEQ_LEN, settings.seq_len), causal=self.model.causal)
        figures = self._measure(ClassObjective(self.model.labels), sets, settings, loops)
        if cut:
            figures["cut"] = cut
        return figures

    def _labels_are_independent(self) -> bool:
        problem_type = getattr(self.model, "problem_type", None)
        if problem_type == "regression":
            raise InputError(
                "This model's problem_type is regression, so it has no labels to give. Run it with transformers, or "
                "teach it some with `treadle train classifier --init`."
            )
        return problem_type == "multi_label_classification"

    def _read(self, source: Source, settings: ShapedSettings, labels_optional: bool = False) -> list[LabelledExamples]:
        tokenizer = self._text_tokenizer if self.tokenizer else None
        options = ReadOptions.of(settings, "labelled", labels_optional=labels_optional)
        return read_labelled(source, self.model, tokenizer, options, settings.seq_len)

    def _predict(self, documents: Extents) -> Iterator[dict[str, Any]]:
        independent = self._labels_are_independent()
        for batch, hidden in self._hidden(documents):
            logits = self._logits(hidden[label_slots(batch, self.model.causal)[0]])
            probabilities = logits.sigmoid() if independent else logits.softmax(-1)
            best = probabilities.max(-1)
            for probability, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                yield {"label": self.model.labels[label], "probability": probability}
