"""Using an encoder: filling masks, embedding texts, and the loss at masked tokens."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import Batch
from treadle.data.documents import DocumentRows, Documents
from treadle.data.read.records import ReadOptions
from treadle.data.read.sources import find_sources
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError, notice
from treadle.inference.base import LoadedModel
from treadle.models.encoder.model import Encoder
from treadle.recipes.encoder.build import masked_rows, read_documents
from treadle.recipes.encoder.common import make_masker
from treadle.recipes.encoder.objective import MaskedObjective
from treadle.recipes.encoder.special_tokens import Framer, framed
from treadle.settings.sampling import Sampling
from treadle.settings.values import changed

BATCH_TOKENS = 2048
MASKS = ("[MASK]", "<mask>")


class Bidirectional(LoadedModel):
    """What encoders and classifiers share."""

    model: Any
    """treadle's own or a Hugging Face one. Both have `config` and `labels`."""

    @property
    def seq_len(self) -> int:
        return self.inference_defaults.get("seq_len") or min(self.model.context_length or 512, 8192)

    def _framed(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer, so it cannot read text. Name one with --tokenizer.")
        return framed(self.tokenizer)

    def _documents(self, texts: Sequence[str | tuple[str, str]], limit: int) -> Documents:
        encoded = Framer(self._framed(), limit)(texts)
        if cut := sum(was_cut for _, was_cut in encoded):
            notice(f"Cut {cut:,} of the texts to the limit of {limit:,} tokens.")
        return Documents.of([ids for ids, _ in encoded])

    def _hidden(self, documents: Documents) -> Iterator[tuple[Batch, Tensor]]:
        """The documents in order, a packed row at a time, with its hidden states [T, D]."""
        rows = DocumentRows(documents, max(BATCH_TOKENS, int(documents.lengths.max())))
        for index in range(len(rows)):
            batch = rows.take(np.array([index])).trimmed().to(self.device)
            with torch.no_grad():
                hidden = self.model(batch).hidden[0]
            yield batch, hidden


class LoadedEncoder(Bidirectional):
    def embed(self, texts: str | Sequence[str]) -> Tensor:
        """[texts, D], or [D] for one text: the mean of its tokens' hidden states, scaled to length 1."""
        if isinstance(texts, str):
            return self.embed([texts])[0]
        means = [torch.zeros(0, self.model.config.hidden_size)]
        limit = self.model.context_length or 2**31
        for batch, hidden in self._hidden(self._documents(texts, limit)) if len(texts) else ():
            lengths = batch.documents[0].bincount().tolist()
            means.append(torch.stack([states.mean(0) for states in hidden.split(lengths)]).cpu())
        return F.normalize(torch.cat(means), dim=-1)

    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """The prompt with the likeliest token in place of each [MASK]. The surest is filled first."""
        chosen = changed(Sampling(), sampling)
        self._check_loops(chosen.loops)
        if chosen.temperature not in (0, Sampling.temperature) or chosen.top_p < 1:
            raise SettingsError("An encoder takes the likeliest token. Leave out --temperature and --top-p.")
        model, tokenizer = self._own("fill masks"), self._framed()
        masker = make_masker(model, tokenizer)
        texts = re.split("|".join(map(re.escape, {*MASKS, str(tokenizer.special("mask"))})), prompt)
        if len(texts) == 1:
            raise InputError('An encoder fills masks, and the prompt has none. Write one as in "It is [MASK] here."')
        if tokenizer.byte_lengths.max() > 1:  # tokens are words, and a space is part of the one that follows it
            texts = [*(text.removesuffix(" ") for text in texts[:-1]), texts[-1]]
        ids = [token for text in texts for token in (masker.mask_id, *tokenizer.encode(text))]
        ids, ordinary = [*tokenizer.start_ids, *ids[1:], tokenizer.eos_id or 0], torch.from_numpy(masker.ordinary)
        slots = [slot for slot, token in enumerate(ids) if token == masker.mask_id]
        while left := [slot for slot in slots if ids[slot] == masker.mask_id]:
            ((_, hidden),) = self._hidden(Documents.of([ids]))
            best = model.head().logits(hidden[left]).cpu()[:, ordinary].softmax(-1).max(-1)
            surest = int(best.values.argmax())
            ids[left[surest]] = int(ordinary[best.indices[surest]])
        # The user's own text stays as it is, whatever the tokenizer would make of it.
        ends = [len(tokenizer.decode(ids[: slot + more])) for slot in slots for more in (0, 1)]
        fills = [tokenizer.decode(ids)[start:stop] for start, stop in zip(ends[::2], ends[1::2], strict=True)]
        return (text + fill for text, fill in zip(texts, [*fills, ""], strict=True))

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        model, settings = self._own("predict tokens"), self._settings(data, options, self.seq_len)
        tokenizer, reading = self.tokenizer and self._framed(), ReadOptions.of(settings, "text", "ids", pieces=True)
        masker, seq_len = make_masker(model, tokenizer), settings.seq_len or 1
        found = {s.name: read_documents(s, model, tokenizer, reading) for s in find_sources(settings.data)}
        sets = {name: masked_rows(documents, seq_len, masker) for name, documents in found.items()}
        return self._measure(MaskedObjective(masker.mask_id), sets, settings, loops)

    def score(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        raise InputError("This encoder has no labels to give. Teach it some with `treadle train classifier --init`.")

    def _own(self, purpose: str) -> Encoder:
        if not isinstance(self.model, Encoder):
            raise InputError(
                f"A Hugging Face encoder is opened without its vocabulary head, so it cannot {purpose}. "
                "Fine-tune it with `treadle train classifier --init`."
            )
        return self.model
