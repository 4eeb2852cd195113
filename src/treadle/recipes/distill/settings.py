"""`distill`: train a student to match a teacher's distribution over the next token, on given text or on its own."""

from dataclasses import dataclass
from typing import Literal

from treadle.errors import SettingsError
from treadle.recipes.chat.settings import ChatSettings
from treadle.settings.values import Amount, Count, Hidden, Proportion


@dataclass(frozen=True, kw_only=True)
class DistillSettings(ChatSettings):
    recipe: Hidden[str] = "distill"
    teacher: str | None = None
    """The teacher model: a Hub name, a model folder or a run. It must have the same tokens as the student, which is
    --init."""
    loss: Literal["forward", "reverse", "jsd"] | None = None
    """The divergence: forward KL, reverse KL or Jensen-Shannon. forward is KL(teacher || student). Default: forward, or
    reverse with --on-policy."""
    mix: Proportion = 0.5
    """The teacher's weight in the mixture distribution of --loss jsd."""
    temperature: Amount = 1.0
    """Distillation temperature, which divides both models' logits. With --on-policy, the student also samples at it."""
    on_policy: bool = False
    """Train on the student's own completions of the prompts. They are at most --max-tokens long, and the replies in the
    data are not used."""

    sample_replies: Count = 0
    """Number of replies to sample at the end of a run on conversations, to see whether the model has learned to
    stop."""
    epochs: Amount | None = 1

    @property
    def draws_completions(self) -> bool:
        return self.on_policy

    def check(self) -> None:
        super().check()
        if self.teacher is None:
            raise SettingsError("distill needs a teacher. Name it with --teacher: a run, a model folder or a Hub name.")
        if self.loss != "jsd" and self.mix != DistillSettings.mix:
            raise SettingsError("--mix would have no effect: it is for --loss jsd. Add that, or leave it out.")
        if self.mix in (0, 1):
            nearest = "forward" if self.mix == 0 else "reverse"
            raise SettingsError(
                f"At --mix {self.mix:g} the Jensen-Shannon divergence is 0 whatever the student does. "
                f"Give a value between 0 and 1, or use --loss {nearest}."
            )
        if self.temperature == 0:
            raise SettingsError("--temperature is 0, and the logits are divided by it. Raise it.")


PRESETS = {"distill": DistillSettings()}
