"""Opening the model of --init, and checking that a tokenizer fits a model's vocabulary."""

from collections.abc import Mapping
from typing import Any

from treadle.data.read.records import ReadOptions
from treadle.data.tokens.choose import TokenizerRules, resolve_tokenizer
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.errors import InputError, SettingsError
from treadle.models.changed import Changed
from treadle.models.decoder.model import Decoder
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.run.finding import find_model
from treadle.settings.recipe_file import recipe_file_of
from treadle.settings.run import Settings
from treadle.settings.values import flatten

ENLARGE = "first enlarge the model with transformers' resize_token_embeddings"
DROPOUTS = ("embed_dropout", "attention_dropout", "residual_dropout")


def open_init(
    settings: Settings, keep_dropout: bool = False, wanted: Mapping[str, Any] | None = None
) -> ModelFiles | None:
    """The model of --init, with the user's --model.* settings, and those of `wanted` that its architecture has.

    Dropout and a frozen router bias were an earlier run's choices, so they are off unless the user asks for them.
    """
    if settings.init is None:
        return None
    changes = {}
    for key, value in flatten(settings).items():
        if key.startswith("model.") and key in settings.given:
            changes[key.removeprefix("model.")] = value
    init = find_model(settings.init, LoadOptions(changes, settings.trust_remote_code))
    if init.model.task == "writer":
        raise SettingsError(f"--init {settings.init} is a writer, which only that recipe can train. Give its reader.")
    if init.model.task == "reward":
        raise SettingsError(f"--init {settings.init} is a reward model. Train it further with `treadle train reward`.")
    if isinstance(init.model, Changed) and not init.model.causal and recipe_file_of(settings) is None:
        # The encoder recipes build their model anew from its config, which would drop the change.
        raise SettingsError(
            f"--init {settings.init} is an encoder that a recipe file changed. Train it from a recipe file that "
            f"makes the same change, with RECIPE = {settings.recipe!r}."
        )
    resets = dict(wanted or {})
    if isinstance(init.model, Decoder) and not keep_dropout:
        resets |= dict.fromkeys(DROPOUTS, 0.0)
    if not init.model.borrowed() and not keep_dropout:
        resets["freeze_bias"] = False
    config = getattr(init.model, "config", None)
    resets = {key: value for key, value in resets.items() if getattr(config, key, value) != value}
    if resets.keys() - changes.keys():
        init = find_model(settings.init, LoadOptions(resets | changes, settings.trust_remote_code))
    return init


def model_tokenizer(settings: Settings, init: ModelFiles) -> Tokenizer:
    """For a recipe that cannot change which ids the model of --init knows."""
    vocab_size = init.model.vocab_size
    rules = TokenizerRules(vocab_size=vocab_size)
    tokenizer = resolve_tokenizer(settings.tokenizer, init.tokenizer, (), ReadOptions.of(settings), rules).tokenizer
    if tokenizer is None:
        raise SettingsError("--tokenizer is empty. Give a name, or leave it out.")
    tokenizer.name = settings.tokenizer or str(settings.init)
    check_fits(tokenizer, vocab_size, ENLARGE, spare_tokens=True)
    return tokenizer


def check_fits(
    tokenizer: Tokenizer | None, vocab_size: int, remedy: str = "raise --model.vocab-size", spare_tokens: bool = False
) -> None:
    """With `spare_tokens`, added tokens may lie beyond the vocabulary. The caller then refuses data that uses one."""
    if tokenizer is None or tokenizer.size <= vocab_size:
        return
    beyond = set(range(vocab_size, tokenizer.size))
    spare = tokenizer.backend.get_added_tokens_decoder().keys() - {tokenizer.eos_id, *tokenizer.start_ids}
    if not spare_tokens or not beyond <= spare:
        raise SettingsError(
            f"The tokenizer {tokenizer.name} has {tokenizer.size:,} ids, and the model's vocabulary only "
            f"{vocab_size:,}. Name another with --tokenizer, or {remedy}."
        )


def check_ids_fit(largest_id: int, place: str, tokenizer: Tokenizer, vocab_size: int) -> None:
    if largest_id >= vocab_size:
        raise InputError(
            f"{place} needs the token {tokenizer.backend.id_to_token(largest_id)!r}, whose id {largest_id:,} is beyond "
            f"the model's vocabulary of {vocab_size:,}. Leave it out, or {ENLARGE}."
        )
