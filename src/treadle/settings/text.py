"""What the recipes that predict the next token of plain text have in common."""

from dataclasses import dataclass

from treadle.settings.run import Settings
from treadle.settings.values import Count


@dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    isolate_documents: bool = False
    """Confine attention to each document and restart its positions."""
    eos_id: Count | None = None
    """The id that ends a document in a flat token file. Default: the file's, else the tokenizer's."""
    eval_train: bool = False
    """Also evaluate fixed rows of the training data, as eval/train."""
    sample_tokens: Count = 0
    """End the run by printing a sample of this length."""

    FREE_ON_RESUME = Settings.FREE_ON_RESUME | {"eval_train", "sample_tokens"}
