"""`chat`: fine-tune any causal model, in full or with LoRA, on the assistant's turns of your conversations."""

from dataclasses import dataclass

from treadle.settings.dialogue import DialogueSettings
from treadle.settings.loops import LoopSettings
from treadle.settings.values import Amount, Count, Hidden, Size


@dataclass(frozen=True, kw_only=True)
class ChatSettings(DialogueSettings, LoopSettings):
    recipe: Hidden[str] = "chat"
    eval_loops: tuple[Size, ...] = (1, 2, 4)
    """Loop counts at which a looped model is also evaluated."""
    balance_weight: Amount | None = None
    """Weight of the auxiliary load-balancing loss of a mixture of experts. Default: 0, unless the model's config sets
    output_router_logits."""
    sample_replies: Count = 8
    """Number of replies to sample at the end of the run, to see whether the model has learned to stop."""

    epochs: Amount | None = 2

    FREE_ON_RESUME = DialogueSettings.FREE_ON_RESUME | {"eval_loops", "sample_replies"}

    def check(self) -> None:
        super().check()
        self.check_loops()


PRESETS = {"chat": ChatSettings()}
