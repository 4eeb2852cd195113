"""Using a classifier: labelling texts and files, and measuring it on labelled ones."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from treadle.data.documents import DocumentRows, Documents
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import Source, find_sources
from treadle.recipes.encoder.classifier.build import ROW, numbered
from treadle.recipes.encoder.classifier.objective import ClassObjective
from treadle.recipes.encoder.inference import Bidirectional
from treadle.recipes.encoder.labelled import LabelledExamples, read_examples
from treadle.settings.run import Settings


class LoadedClassifier(Bidirectional):
    def classify(self, texts: Sequence[str | tuple[str, str]]) -> list[dict[str, Any]]:
        """The likeliest label of each text or pair, and its probability."""
        texts = [texts] if isinstance(texts, str) else texts
        return list(self._predict(self._documents(texts, self.seq_len))) if len(texts) else []

    def score(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        self._check_loops(loops)
        settings = self._settings(data, options, self.seq_len)
        for source in find_sources(settings.data):
            for examples in self._read(source, settings, labels_optional=True):
                yield from self._predict(examples.documents)

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        settings, labels = self._settings(data, options, self.seq_len), self.model.labels
        found = {source.name: numbered(self._read(source, settings), labels) for source in find_sources(settings.data)}
        sets = {name: DocumentRows(part, max(ROW, settings.seq_len or 1)) for name, part in found.items()}
        return self._measure(ClassObjective(labels), sets, settings, loops)

    def _read(self, source: Source, settings: Settings, labels_optional: bool = False) -> list[LabelledExamples]:
        tokenizer, model = self.tokenizer and self._framed(), self.model
        cls_id = tokenizer.special_id("cls") if tokenizer else getattr(model.config, "cls_token_id", None)
        options = ReadOptions.of(settings, "labelled", labels_optional=labels_optional)
        limit = min(settings.seq_len or 1, model.context_length or 10**9)
        return read_examples(source, tokenizer, cls_id, model.vocab_size, options, limit)

    def _predict(self, documents: Documents) -> Iterator[dict[str, Any]]:
        for batch, hidden in self._hidden(documents):
            best = self.model.head().logits(hidden[batch.positions[0] == 0]).softmax(-1).max(-1)
            for probability, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
                yield {"label": self.model.labels[label], "probability": probability}
