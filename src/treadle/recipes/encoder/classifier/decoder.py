"""What differs when a classifier starts from a decoder, which gives the label at a text's last token."""

import copy

from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import SettingsError
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.recipes.encoder.classifier.settings import ClassifierSettings
from treadle.recipes.shared.init_model import model_tokenizer
from treadle.recipes.shared.rates import Rates
from treadle.recipes.shared.tuning import rates_like, tuning_rate

ADAPTER_RATE = 5e-4


def refuse_misfits(settings: ClassifierSettings, is_decoder: bool) -> None:
    if not is_decoder:
        if settings.adapter.rank is not None:
            raise SettingsError("--adapter.rank is for a decoder, and an encoder is trained in full. Leave it out.")
        return
    only_for_encoders = {"--dropout": settings.dropout, "--token-dropout": settings.token_dropout}
    for name, value in only_for_encoders.items():
        if value:
            raise SettingsError(f"{name} is for encoders, and {settings.init} is a decoder. Set it to 0.")
    if settings.adapter.tokens:
        raise SettingsError("A classifier's adapter trains no token embeddings. Leave out --adapter.tokens.")
    if settings.layout.pipeline > 1:
        raise SettingsError("A classifier cannot be pipelined. Use --layout.shard in place of --layout.pipeline.")


def decoder_tokenizer(settings: ClassifierSettings, init: ModelFiles) -> Tokenizer:
    """The model's own, with a padding token, without which transformers labels only one text at a time."""
    tokenizer = copy.copy(model_tokenizer(settings, init))
    if tokenizer.special("pad") is None and tokenizer.special("eos") is not None:
        tokenizer.config = tokenizer.config | {"pad_token": tokenizer.special("eos")}
    return tokenizer


def decoder_rates(model: Model, with_adapter: bool) -> Rates:
    """The head alone is new, so it learns fastest."""
    head_rate = 0.5 / model.head().weight.shape[1]
    if with_adapter:
        return {"adamw": {"lr": ADAPTER_RATE, "head_lr": head_rate}}
    return {name: {**rates, "head_lr": head_rate} for name, rates in rates_like(tuning_rate(model)).items()}
