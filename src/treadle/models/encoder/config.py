"""The shape of the bidirectional encoder."""

from dataclasses import dataclass
from typing import ClassVar

from treadle.errors import SettingsError
from treadle.models.decoder.config import check_divides
from treadle.settings.values import Amount, Count, Size

MODERNBERT_ROWS = 50_432
"""Rows of the embedding where nothing gives a size: ModernBERT's vocabulary, rounded up to a multiple of 256."""


@dataclass(frozen=True, kw_only=True)
class EncoderModelSettings:
    """The architecture. With --init, it is that model's."""

    vocab_size: Size | None = None
    """Vocabulary size. Default: the tokenizer's, rounded up to a multiple of 256."""
    num_hidden_layers: Size = 20
    """Number of layers. It must be a multiple of 4."""
    hidden_size: Size = 768
    """Hidden size (the model's width)."""
    num_attention_heads: Size = 6
    """Number of attention heads. The size of a head must be a multiple of 4, and at least 8."""
    intermediate_size: Size = 2048
    """Intermediate size of the MLP."""
    logit_cap: Amount | None = 15.0
    """Logit soft-capping: the logits of masked tokens stay between plus and minus this."""
    cls_token_id: Count | None = None
    """The id of the CLS token, which begins a document. Give the special ids only for data that has no tokenizer.
    Default: the tokenizer's."""
    sep_token_id: Count | None = None
    """The id of the SEP token, which ends a text. Default: the tokenizer's."""
    pad_token_id: Count | None = None
    """The id of the padding token, which is never masked. Default: the tokenizer's."""
    mask_token_id: Count | None = None
    """The id of the MASK token. Default: the tokenizer's, or without one the last id of the vocabulary."""

    ADJUSTABLE: ClassVar[tuple[str, ...]] = ("logit_cap",)

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def check(self) -> None:
        check_divides("model.num_attention_heads", self.num_attention_heads, "model.hidden_size", self.hidden_size)
        if self.num_hidden_layers % 4:
            raise SettingsError(
                f"model.num_hidden_layers is {self.num_hidden_layers}. The last quarter of the layers reuses the "
                "first quarter's values, so give a multiple of 4."
            )
        if self.head_size % 4 or self.head_size < 8:
            raise SettingsError(
                f"The heads have the size {self.head_size}, and rotary positions need a multiple of 4 from 8 on. "
                "Change --model.hidden-size or --model.num-attention-heads."
            )
        if self.logit_cap == 0:
            raise SettingsError("model.logit_cap is 0, which makes every logit 0. For no cap give None.")
