"""The settings of every recipe that trains a looped model."""

from dataclasses import dataclass

from treadle.errors import SettingsError
from treadle.settings.run import Settings
from treadle.settings.values import Amount, Size, flag


@dataclass(frozen=True, kw_only=True)
class LoopSettings(Settings):
    loops: tuple[Size, ...] = ()
    """For a looped model, the loop counts to train with. Each step samples one of them. Default: the model's own."""
    loop_probs: tuple[Amount, ...] = ()
    """The probability of each of --loops. Default: equal."""
    eval_loops: tuple[Size, ...] = ()
    """Loop counts at which a looped model is also evaluated. Default: those of --loops, if there are several."""

    def check_loops(self) -> None:
        if self.loop_probs and (len(self.loop_probs) != len(self.loops) or not any(self.loop_probs)):
            raise SettingsError(
                f"--loop-probs is {list(self.loop_probs)} and --loops is {list(self.loops)}. "
                "Give a weight for each loop count, and at least one above 0."
            )

    def refuse_loops(self) -> None:
        """For a model that is not looped."""
        defaults = type(self)()
        for key in ("loops", "loop_probs", "eval_loops"):
            if getattr(self, key) != getattr(defaults, key):
                model = self.init or "the default model"
                raise SettingsError(f"{flag(key)} is for looped models, and {model} is not one. Leave it out.")
