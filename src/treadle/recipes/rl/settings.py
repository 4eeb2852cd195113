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
    """Completions drawn for each prompt."""
    temperature: Amount = 1.0
    """Of the draws, and of every log-probability in the loss."""
    scale: Literal["none", "group", "step"] = "none"
    """Divide each advantage by the standard deviation of its group's rewards, or of the step's."""
    divisor: Literal["tokens", "completions", "constant"] = "tokens"
    """Average the loss over all tokens, over each completion's mean, or over completions times --max-tokens."""
    kl_weight: Amount = 0.0
    """Weight of the KL penalty towards the reference. At 0 no reference is loaded."""
    reference: str | None = None
    """The model that the KL penalty holds on to. Default: --init."""
    mask_truncated: bool = False
    """Do not train on completions that reach --max-tokens. Their rewards still count in their group's mean."""
    refill: Count = 0
    """Replace groups whose rewards are all equal with other prompts, for at most this many rounds a step."""
    updates: Size = 1
    """Optimizer updates from each step's completions. With 1, nothing is ever clipped."""
    surrogate: Literal["clip", "sequence", "cispo"] = "clip"
    """Clip each token's probability ratio, clip each completion's (GSPO), or cap it as a weight (CISPO)."""
    clip_low: Proportion = 0.2
    """The ratio is clipped at 1 minus this."""
    clip_high: Amount = 0.28
    """The ratio is clipped at 1 plus this."""
    cap: Amount = 5.0
    """The largest ratio under --surrogate cispo."""

    batch_rows: Size | None = None
    """Prompts in a step, over all ranks together. Default: 16."""
    seq_len: Size | None = None
    """The length of the rows into which prompts and their completions are packed."""
    epochs: Amount | None = 1
    eval_every: Count = 50
    """Steps between evaluations; 0 leaves only the final one."""
    eval_rows: Size | None = 256
    """Answer at most this many held-out prompts of each set, always the same ones."""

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
