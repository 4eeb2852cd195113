"""`preference`: teach a chat model which of its replies are better, or train a reward model to score them."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from treadle.errors import SettingsError
from treadle.settings.dialogue import DialogueSettings
from treadle.settings.values import Amount, Hidden, Size, flag

Loss = Literal["dpo", "dpo-norm", "ipo", "simpo", "orpo", "kto", "reward"]

DEFAULTS: dict[Loss, dict[str, Any]] = {
    "dpo": {"beta": 0.1, "nll_weight": 0.0, "reference": None},
    "dpo-norm": {"beta": 5.0, "nll_weight": 0.0, "reference": None},
    "ipo": {"beta": 0.1, "nll_weight": 0.0, "reference": None},
    "simpo": {"beta": 2.0, "gamma": 0.5, "nll_weight": 0.0},
    "orpo": {"beta": 0.1, "nll_weight": 1.0},
    "kto": {"beta": 0.1, "good_weight": 1.0, "bad_weight": 1.0, "reference": None},
    "reward": {"centre": 0.0},
}
"""The settings that each loss reads, with their defaults."""


@dataclass(frozen=True, kw_only=True)
class PreferenceSettings(DialogueSettings):
    recipe: Hidden[str] = "preference"
    loss: Loss = "dpo"
    """The preference loss. dpo-norm is DPO with length normalisation, kto also takes unpaired replies, and reward
    trains a reward model."""
    beta: Amount | None = None
    """The loss's beta, which scales the implicit reward. Default: 0.1, but 5 for dpo-norm and 2 for simpo."""
    reference: str | None = None
    """The reference model of dpo, dpo-norm, ipo and kto. Default: --init as it is loaded, with its adapter."""
    nll_weight: Amount | None = None
    """Weight of an added SFT loss on the chosen replies. Default: 1 for orpo, else 0."""
    gamma: Amount | None = None
    """SimPO's target reward margin. Default: 0.5."""
    good_weight: Amount | None = None
    """KTO's weight for desirable replies. Default: 1."""
    bad_weight: Amount | None = None
    """KTO's weight for undesirable replies. Default: 1."""
    centre: Amount | None = None
    """Weight of a penalty that keeps a reward model's scores centred on 0. Default: 0."""

    epochs: Amount | None = 1
    batch_rows: Size | None = None
    """Global batch size, in pairs (for KTO, in replies). Gradient accumulation is worked out from it. Default: 32, or
    as few as 8 on small data."""
    seq_len: Size | None = None
    """Sequence length, in tokens. Pairs are packed into sequences of this length, each with its prompt and both
    replies. Default: up to 2048, or more if a pair needs it."""
    max_example_len: Size | None = None
    """Maximum length of a prompt with one reply, in tokens. A longer pair is dropped and counted, never truncated.
    Default: the model's context length."""

    @property
    def uses_reference(self) -> bool:
        return "reference" in DEFAULTS[self.loss]

    @property
    def trains_reward_model(self) -> bool:
        return self.loss == "reward"

    def with_loss_defaults(self) -> Self:
        missing = {key: value for key, value in DEFAULTS[self.loss].items() if getattr(self, key) is None}
        return replace(self, **missing)

    def check(self) -> None:
        super().check()
        for key in sorted(set().union(*DEFAULTS.values()) - DEFAULTS[self.loss].keys()):
            if getattr(self, key) is not None:
                users = ", ".join(loss for loss, keys in DEFAULTS.items() if key in keys)
                raise SettingsError(f"{flag(key)} would have no effect with --loss {self.loss}. It is for {users}.")
        if self.beta == 0:
            raise SettingsError("--beta is 0, so the loss could not tell the replies apart. Raise it.")
        if self.good_weight == 0 and self.bad_weight == 0:
            raise SettingsError("--good-weight and --bad-weight are both 0, so nothing would be learned. Raise one.")
        if self.loss == "kto" and 1 in (self.batch_rows, *(rows for _, rows in self.batch_schedule)):
            raise SettingsError("KTO joins each prompt to another record's reply, so it needs --batch-rows 2 or more.")
        if self.loss == "reward" and self.adapter.tokens:
            raise SettingsError("--adapter.tokens is for models that write tokens, not for rewards. Leave it out.")


PRESETS = {
    "preference": PreferenceSettings(),
    "dpo": PreferenceSettings(loss="dpo"),
    "kto": PreferenceSettings(loss="kto"),
    "orpo": PreferenceSettings(loss="orpo"),
    "simpo": PreferenceSettings(loss="simpo"),
}
REWARD_PRESETS = {"reward": PreferenceSettings(loss="reward")}
