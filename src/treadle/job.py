"""What a recipe returns, and all that the loop, `plan` and `check` ever see of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from treadle.batch import Batch
from treadle.data.stream import Rows, Stream
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.models.base import Model
from treadle.models.weights import LazyStateDict
from treadle.objectives.base import Objective
from treadle.optim.optimizer import Optimizer
from treadle.settings.run import ResolvedSettings

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel


@dataclass(frozen=True)
class Evaluation:
    sets: Mapping[str, Rows]
    """By name. A "/" in a name makes a hierarchy of tags."""
    name: str = "eval"
    """The prefix of its metrics."""
    adjust: Callable[[Batch, int], Batch] | None = None
    """Changes each batch, given the steps done: a loop count, say."""
    tags: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Further tags for each set."""


class Task(Protocol):
    """An evaluation that runs the model as it likes, to generate or to compare choices."""

    name: str
    """Its metrics are task/NAME/FIGURE."""

    def figures(self, model: Model, memory: int) -> dict[str, Any]:
        """All ranks call this inside `Layout.inference`, and get the same result. `memory` is the spare bytes."""


@dataclass(frozen=True, kw_only=True)
class Job:
    settings: ResolvedSettings
    model: Model
    """Usually on the meta device."""
    objective: Objective
    stream: Stream
    optimizer: Optimizer
    evaluations: Sequence[Evaluation] = ()
    """The first is the run's result."""
    tasks: Sequence[Task] = ()
    evaluate_first: bool = False
    """Also evaluate before the first step and after each epoch, as a fine-tuning run does."""
    weights: LazyStateDict = field(default_factory=dict)
    """Starting values. A parameter that has none here, and no memory yet, is drawn from the seed."""
    tokenizer: Tokenizer | None = None
    inference_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Saved with the model, so that `eval`, `score` and `sample` feed it as training did."""
    fingerprints: Mapping[str, str] = field(default_factory=dict)
    """Hashes of the data and the tokenizer. A run resumes only if they are the same."""
    facts: Mapping[str, Any] = field(default_factory=dict)
    """Figures about the data, for record.json and `plan`."""
    setup_seconds: float = 0.0
    """Time spent learning a tokenizer, which counts as training."""
    epilogue: Callable[["LoadedModel"], dict[str, Any]] | None = None
    """Given the finished model, returns more for summary.json, such as a sample."""
    program: str | None = None
    """The Python program that put the job together, if no recipe did. `treadle.train` fills it in."""

    @property
    def steps(self) -> int:
        return self.optimizer.steps

    @property
    def seq_len(self) -> int:
        return self.settings.seq_len
