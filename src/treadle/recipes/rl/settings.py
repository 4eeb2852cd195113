"""`rl`: draw several completions for each prompt, score them, and move towards those that beat their group."""

from dataclasses import dataclass
from typing import Literal

from treadle.errors import SettingsError
from treadle.settings.dialogue import DialogueSettings
from treadle.settings.values import Amount, Count, Hidden, Proportion, Size, flag


@dataclass(frozen=True, kw_only=True)
class RLSettings(DialogueSettings):
    recipe: Hidden[str] = "rl"
    group_size: Size = 8
    """Number of completions (rollouts) sampled for each prompt."""
    temperature: Amount = 1.0
    """Sampling temperature. The log-probabilities in the loss use it too."""
    scale: Literal["none", "group", "step"] = "none"
    """How advantages are normalised. group divides them by the standard deviation of their group's rewards, and step by
    that of all the step's rewards."""
    divisor: Literal["tokens", "completions", "constant"] = "tokens"
    """How the loss is averaged. tokens takes the mean over all tokens, completions takes each completion's mean first,
    and constant divides by the completions times --max-tokens."""
    kl_weight: Amount = 0.0
    """Weight of the KL penalty against the reference model. At 0, no reference model is loaded."""
    reference: str | None = None
    """The reference model of the KL penalty. Default: --init."""
    mask_truncated: bool = False
    """Do not train on completions that are cut off at --max-tokens. Their rewards still count in their group's mean."""
    refill: Count = 0
    """Dynamic sampling: replace groups whose rewards are all equal with new prompts, for at most this many rounds in a
    step."""
    updates: Size = 1
    """Number of optimizer updates from each step's completions. With 1, training is on-policy and nothing is
    clipped."""
    surrogate: Literal["clip", "sequence", "cispo"] = "clip"
    """The policy loss. clip clips each token's probability ratio as PPO does, sequence clips each completion's (GSPO),
    and cispo caps the ratio and uses it as a weight."""
    clip_low: Proportion = 0.2
    """The lower clipping range (epsilon): the probability ratio is clipped at 1 minus this."""
    clip_high: Amount = 0.28
    """The upper clipping range: the probability ratio is clipped at 1 plus this."""
    cap: Amount = 5.0
    """The largest probability ratio under --surrogate cispo."""

    batch_rows: Size | None = None
    """Global batch size, in prompts. Each prompt gets --group-size completions. Default: 16."""
    seq_len: Size | None = None
    """Sequence length, in tokens. Prompts and their completions are packed into sequences of this length. Default: up
    to 2048, or more if a prompt and its completion need it."""
    epochs: Amount | None = 1
    eval_every: Count = 50
    """Evaluate every this many steps. With 0, there is no evaluation during the run, but still one at its end."""
    eval_rows: Size | None = 256
    """Evaluate on at most this many prompts of each validation set. They are the same ones every time."""

    TRAINS_ON_REWARDS = True

    @property
    def draws_completions(self) -> bool:
        return True

    def check(self) -> None:
        super().check()
        if self.has_data and not self.reward:
            raise SettingsError(
                f"{self.recipe} needs a reward. Give --reward with exact, number, regex:PATTERN, FILE.py:FUNCTION or "
                "a reward model."
            )
        if self.group_size < 2:
            raise SettingsError("--group-size is 1, and a completion is judged against its group. Give 2 or more.")
        if self.temperature == 0:
            raise SettingsError("At --temperature 0, all completions of a prompt would be the same. Raise it.")
        if self.reference is not None and not self.kl_weight:
            raise SettingsError("--reference would have no effect without a KL penalty. Add --kl-weight 0.04.")
        if self.cap == 0:
            raise SettingsError("--cap is 0, so no token would be trained. Raise it.")
        if self.skip_spikes:
            raise SettingsError(
                f"--skip-spikes judges a step by its loss, which in {self.recipe} is noise around 0. Leave it out."
            )
        ignored = ("clip_low", "clip_high") if self.surrogate == "cispo" else ("cap",)
        for key in ignored:
            defaults = (getattr(RLSettings, key), getattr(PRESETS.get(self.recipe, RLSettings), key))
            if getattr(self, key) not in defaults:
                raise SettingsError(
                    f"{flag(key)} would have no effect with --surrogate {self.surrogate}. Leave it out."
                )


PRESETS = {
    "rl": RLSettings(),
    "grpo": RLSettings(clip_high=0.2, scale="group", divisor="completions", kl_weight=0.04),
    "dr-grpo": RLSettings(clip_high=0.2, divisor="constant"),
    "dapo": RLSettings(scale="group", mask_truncated=True, refill=3),
    "gspo": RLSettings(surrogate="sequence", clip_low=3e-4, clip_high=4e-4, scale="group", divisor="completions"),
    "cispo": RLSettings(surrogate="cispo", scale="step"),
}
