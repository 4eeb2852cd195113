"""Using an encoder: filling masks, embedding texts, and the loss at masked tokens."""

import functools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.batch import Batch
from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows
from treadle.data.read.datasets import sources_to_evaluate
from treadle.data.read.records import ReadOptions
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError, notice
from treadle.inference.base import LoadedModel
from treadle.inference.rows import Scored
from treadle.models.encoder.model import Encoder
from treadle.models.folder import ModelFiles
from treadle.models.hf.encoder import HFEncoder
from treadle.recipes.encoder.build import masked_rows, read_documents
from treadle.recipes.encoder.objective import MaskedObjective
from treadle.recipes.encoder.special_tokens import SPELLINGS, TruncatingTokenizer, add_cls_sep
from treadle.recipes.encoder.vocabulary import make_masker
from treadle.settings.compute import Compute
from treadle.settings.sampling import Sampling
from treadle.settings.values import changed

BATCH_TOKENS = 2048


class LoadedBidirectional(LoadedModel):
    """What encoders and classifiers share."""

    model: Any
    """treadle's own or a Hugging Face one. Both have `config` and `labels`."""

    def __init__(self, files: ModelFiles, compute: Compute | None = None) -> None:
        if isinstance(files.model, HFEncoder):
            files.model.use_tokenizer(files.tokenizer)  # the user may have named another than the folder's
        super().__init__(files, compute)
        self._truncating: dict[int, TruncatingTokenizer] = {}
        """By limit. Each copies the tokenizer, which takes far longer than labelling a text does."""

    @property
    def seq_len(self) -> int:
        """The run's limit on a text, else the lower of the model's and the tokenizer's."""
        if self.inference_defaults.get("seq_len"):
            return self.inference_defaults["seq_len"]
        limit = min(self.model.context_length or 512, 8192)
        if self.tokenizer is not None:
            limit = min(limit, self.tokenizer.config.get("model_max_length") or limit)
        return int(limit)

    @functools.cached_property
    def _text_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer, so it cannot read text. Name one with --tokenizer.")
        return self.tokenizer if self.model.causal else add_cls_sep(self.tokenizer)

    def _documents(self, texts: Sequence[str | tuple[str, str]], limit: int) -> Extents:
        if limit not in self._truncating:
            self._truncating[limit] = TruncatingTokenizer(self._text_tokenizer, limit)
        encoded = self._truncating[limit].encode(texts)
        cut = sum(was_cut for _, was_cut in encoded)
        if cut:
            notice(f"Cut {cut:,} of the texts to the limit of {limit:,} tokens.")
        return Extents.of([ids for ids, _ in encoded])

    def _hidden(self, documents: Extents) -> Iterator[tuple[Batch, Tensor]]:
        """The documents in order, a packed row at a time, with its hidden states [T, D]."""
        rows = DocumentRows(documents, max(BATCH_TOKENS, int(documents.lengths.max())))
        for index in range(len(rows)):
            batch = rows.take(np.array([index])).trimmed().to(self.device)
            with torch.no_grad(), self.computing(cached=False):
                hidden = self.model(batch).hidden[0]
            yield batch, hidden.float()

    def _logits(self, hidden: Tensor) -> Tensor:
        with torch.no_grad(), self.computing():
            return self.model.head().logits(hidden)


class LoadedEncoder(LoadedBidirectional):
    def embed(self, texts: str | Sequence[str]) -> Tensor:
        """[texts, D], or [D] for one text: the mean of its tokens' hidden states, scaled to length 1."""
        if isinstance(texts, str):
            return self.embed([texts])[0]
        if not len(texts):
            return torch.zeros(0, self.model.config.hidden_size)
        means = []
        documents = self._documents(texts, self.model.context_length or sys.maxsize)
        for batch, hidden in self._hidden(documents):
            lengths = batch.documents[0].bincount().tolist()
            means.append(torch.stack([states.mean(0) for states in hidden.split(lengths)]).cpu())
        return F.normalize(torch.cat(means), dim=-1)

    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """The prompt with the likeliest token in place of each [MASK]. The surest is filled first."""
        self._check_sampling(changed(Sampling(), sampling))
        model = self._native_model("fill masks")
        tokenizer = self._text_tokenizer
        masker = make_masker(model, tokenizer)
        spellings = {*SPELLINGS["mask"], str(tokenizer.special("mask"))}
        texts = re.split("|".join(map(re.escape, spellings)), prompt)
        if len(texts) == 1:
            raise InputError('An encoder fills masks, and the prompt has none. Write one as in "It is [MASK] here."')
        if tokenizer.byte_lengths.max() > 1:  # tokens are words, and a space is part of the one that follows it
            texts[:-1] = [text.removesuffix(" ") for text in texts[:-1]]

        ids = tokenizer.start_ids + tokenizer.encode(texts[0])
        slots = []
        for text in texts[1:]:
            slots.append(len(ids))
            ids += [masker.mask_id, *tokenizer.encode(text)]
        ids.append(tokenizer.eos_id or 0)

        ordinary = torch.from_numpy(masker.ordinary)
        unfilled = list(slots)
        while unfilled:
            _, hidden = next(self._hidden(Extents.of([ids])))
            best = self._logits(hidden[unfilled]).cpu()[:, ordinary].softmax(-1).max(-1)
            surest = int(best.values.argmax())
            ids[unfilled.pop(surest)] = int(ordinary[best.indices[surest]])

        # The user's own text stays as it is, whatever the tokenizer would make of it.
        decoded = tokenizer.decode(ids)
        pieces = []
        for text, slot in zip(texts[:-1], slots, strict=True):
            start = len(tokenizer.decode(ids[:slot]))
            stop = len(tokenizer.decode(ids[: slot + 1]))
            pieces.append(text + decoded[start:stop])
        return iter([*pieces, texts[-1]])

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        model = self._native_model("predict tokens")
        settings = self._settings(data, options, self.seq_len)
        tokenizer = self._text_tokenizer if self.tokenizer else None
        read_options = ReadOptions.of(settings, "text", "ids", pieces=True)
        masker = make_masker(model, tokenizer)
        sets = {}
        for source in sources_to_evaluate(settings):
            documents = read_documents(source, model, tokenizer, read_options)
            sets[source.name] = masked_rows(documents, settings.seq_len, masker)
        return self._measure(MaskedObjective(masker.mask_id), sets, settings, loops)

    def score_rows(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[Scored]:
        raise InputError("This encoder has no labels to give. Teach it some with `treadle train classifier --init`.")

    def _check_sampling(self, sampling: Sampling) -> None:
        self._check_loops(sampling.loops)
        if sampling.temperature not in (0, Sampling.temperature) or sampling.top_p < 1:
            raise SettingsError("An encoder takes the likeliest token. Leave out --temperature and --top-p.")
        if sampling.top_k or sampling.min_p or sampling.stop:
            raise SettingsError("An encoder only fills masks. Leave out --top-k, --min-p and --stop.")

    def _native_model(self, purpose: str) -> Encoder:
        if not isinstance(self.model, Encoder):
            raise InputError(
                f"A Hugging Face encoder is opened without its vocabulary head, so it cannot {purpose}. "
                "Fine-tune it with `treadle train classifier --init`."
            )
        return self.model
