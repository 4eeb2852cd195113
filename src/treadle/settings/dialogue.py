"""The settings of every recipe that tunes a decoder through its chat template: chat, and what follows it."""

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from tyro.constructors import PrimitiveConstructorSpec

from treadle.errors import SettingsError
from treadle.settings.optim import ScheduleSettings
from treadle.settings.tuning import TuningSettings
from treadle.settings.values import Count, Proportion, Size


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
    """The model and its tokenizer. The --model.* settings are only for looped models."""

    projection: Literal["auto", "ngpt", "off"] = "auto"
    """How a looped model's weight matrices are kept at unit norm. auto uses the axes that have unit norm when the model
    is loaded, ngpt uses those of nGPT, and off does not normalise."""


@dataclass(frozen=True, kw_only=True)
class DialogueSettings(TuningSettings):
    template: str | None = None
    """The chat template: a Jinja file, or `default` for treadle's own, which keeps tool calls and reasoning. Default:
    the model's."""
    template_kwargs: Variables = field(default_factory=dict, hash=False)
    """Variables for the chat template, as in enable_thinking=false."""
    add_tokens: tuple[str, ...] = ()
    """Special tokens to add to the vocabulary, such as '<|act|>'. Each is one token wherever the data spells it, and
    its embedding is trained under LoRA too."""
    max_example_len: Size | None = None
    """Maximum length of an example, in tokens. Longer examples are dropped and counted, never truncated. Default: the
    model's context length, or --seq-len if you give it."""
    model: ChatModelSettings = field(default_factory=ChatModelSettings)

    seed: Count = 1234
    holdout: Proportion = 0.02
    """The fraction of the records that is held out for validation when there is no --eval-data. The default grows to at
    most 0.1 for a small file. 0 turns evaluation off."""
    log_every: Count = 1
    schedule: ScheduleSettings = field(default_factory=lambda: ScheduleSettings(warmup_fraction=0.03))

    # The template is compared by the tokens that it gives.
    FREE_ON_RESUME = TuningSettings.FREE_ON_RESUME | {"template"}

    def check(self) -> None:
        """Refuse what is at odds with itself."""
        if self.init is None:
            raise SettingsError(
                f"{self.recipe} fine-tunes a model. Name it with --init: a run, a model folder or a Hub name."
            )
        if self.max_example_len and self.seq_len and self.max_example_len > self.seq_len:
            raise SettingsError(
                f"--max-example-len {self.max_example_len} is more than --seq-len {self.seq_len}, and an example "
                "must fit in a sequence. Lower the first or raise the second."
            )
        if None in self.template_kwargs.values():
            raise SettingsError("--template-kwargs holds a null, which config.toml could not keep. Leave it out.")
        if not all(map(str.strip, self.add_tokens)):
            raise SettingsError("--add-tokens has a blank token. Give each in quotes, such as '<|act|>'.")
        self.check_adapter()
        if self.adapter.rank and self.model.projection == "ngpt":
            raise SettingsError("--model.projection would have no effect: LoRA leaves the matrices frozen. Drop one.")
