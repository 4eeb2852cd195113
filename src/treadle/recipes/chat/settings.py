"""`chat`: fine-tune any causal model, in full or with LoRA, on the assistant's turns of your conversations."""

from dataclasses import dataclass

from treadle.errors import SettingsError
from treadle.settings.dialogue import DialogueSettings
from treadle.settings.values import Amount, Count, Hidden, Size


@dataclass(frozen=True, kw_only=True)
class ChatSettings(DialogueSettings):
    recipe: Hidden[str] = "chat"
    loops: tuple[Size, ...] = ()
    """For a looped model: each step draws one of these loop counts. Default: the model's own."""
    loop_probs: tuple[Amount, ...] = ()
    """Their weights. Default: equal."""
    eval_loops: tuple[Size, ...] = (1, 2, 4)
    """Loop counts at which a looped model is also evaluated."""
    balance_weight: Amount | None = None
    """Weight of a mixture of experts' load-balancing loss. Default: 0, unless its config sets output_router_logits."""
    sample_replies: Count = 8
    """End the run by sampling this many replies, to see whether they stop."""

    epochs: Amount | None = 2

    FREE_ON_RESUME = DialogueSettings.FREE_ON_RESUME | {"eval_loops", "sample_replies"}

    def check(self) -> None:
        super().check()
        if self.loop_probs and (len(self.loop_probs) != len(self.loops) or not any(self.loop_probs)):
            raise SettingsError(
                f"--loop-probs is {list(self.loop_probs)} and --loops is {list(self.loops)}. "
                "Give a weight for each loop count, and at least one above 0."
            )


PRESETS = {"chat": ChatSettings()}
