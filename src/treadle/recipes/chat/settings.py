"""`chat`: fine-tune any causal model, in full or with LoRA, on the assistant's turns of your conversations."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from tyro.constructors import PrimitiveConstructorSpec

from treadle.errors import SettingsError
from treadle.settings.optim import ScheduleSettings
from treadle.settings.run import Settings
from treadle.settings.tuning import TuningSettings
from treadle.settings.values import Amount, Count, Hidden, Proportion, Size


def _variables(words: list[str]) -> dict[str, Any]:
    """One JSON object, or NAME=VALUE for each, where a value is JSON or else text."""
    table: dict[str, Any] = {}
    for word in words:
        whole = _json_or_text(word)
        if isinstance(whole, dict):
            table |= whole
            continue
        name, _, value = word.partition("=")
        if not name.isidentifier() or not value:
            raise SettingsError(f"--template-kwargs {word}: expected NAME=VALUE, such as enable_thinking=false.")
        if value in ("True", "False"):
            value = value.lower()
        table[name] = _json_or_text(value)
    return table


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


Variables = Annotated[
    dict[str, Any], PrimitiveConstructorSpec("*", "NAME=VALUE ...", _variables, lambda v: isinstance(v, dict), list)
]


@dataclass(frozen=True, kw_only=True)
class ChatModelSettings:
    projection: Literal["auto", "ngpt", "off"] = "auto"
    """A looped model's matrices are kept at unit norm along the axes measured on loading, along nGPT's, or not."""


@dataclass(frozen=True, kw_only=True)
class ChatSettings(TuningSettings):
    recipe: Hidden[str] = "chat"
    template: str | None = None
    """A Jinja file in place of the model's chat template, or `default`: treadle's keeps tools and reasoning."""
    template_kwargs: Variables = field(default_factory=dict, hash=False)
    """Variables for the template: enable_thinking=false."""
    max_example_len: Size | None = None
    """Longer examples are dropped and counted, never cut. Default: the model's context, or a given --seq-len."""
    model: ChatModelSettings = field(default_factory=ChatModelSettings)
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

    seed: Count = 1234
    epochs: Amount | None = 2
    holdout: Proportion = 0.02
    """The share of records held out when there is no --eval-data; 0 is off. The default grows for a small file."""
    log_every: Count = 1
    schedule: ScheduleSettings = field(default_factory=lambda: ScheduleSettings(warmup_fraction=0.03))

    # The template is compared by the tokens that it gives.
    FREE_ON_RESUME = Settings.FREE_ON_RESUME | {"template", "eval_loops", "sample_replies"}

    def check(self) -> None:
        """Refuse what is at odds with itself."""
        if self.init is None:
            raise SettingsError("chat fine-tunes a model. Name it with --init: a run, a model folder or a Hub name.")
        if self.max_example_len and self.seq_len and self.max_example_len > self.seq_len:
            raise SettingsError(
                f"--max-example-len {self.max_example_len} is more than --seq-len {self.seq_len}, and an example "
                "must fit in a row. Lower the first or raise the second."
            )
        if self.loop_probs and (len(self.loop_probs) != len(self.loops) or not any(self.loop_probs)):
            raise SettingsError(
                f"--loop-probs is {list(self.loop_probs)} and --loops is {list(self.loops)}. "
                "Give a weight for each loop count, and at least one above 0."
            )
        if None in self.template_kwargs.values():
            raise SettingsError("--template-kwargs holds a null, which config.toml could not keep. Leave it out.")
        self.check_adapter()
        if self.adapter.rank and self.model.projection == "ngpt":
            raise SettingsError("--model.projection would have no effect: LoRA leaves the matrices frozen. Drop one.")


PRESETS = {"chat": ChatSettings()}
