"""What a recipe returns, and all that the loop, `plan` and `check` ever see of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from torch import Tensor

from treadle.batch import Batch
from treadle.data.stream import Rows, Stream
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.models.weights import LazyStateDict
from treadle.objectives.base import Objective
from treadle.optim.optimizer import Optimizer
from treadle.settings.run import ResolvedSettings

if TYPE_CHECKING:
    from treadle.inference.base import LoadedModel
    from treadle.parallel.layout import Layout


@dataclass(frozen=True)
class Evaluation:
    """Held-out data on which the job's objective is measured."""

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


class Prepared(NamedTuple):
    """What a step trains on."""

    batches: list[Batch]
    """This rank's microbatches, on the host. `Layout.repack` cuts any rows into such."""
    figures: Mapping[str, Any] = {}
    """For the step's line of metrics. They are already those of all ranks."""


class Twin(NamedTuple):
    """Two ways to the same values, which `check` compares."""

    name: str
    fast: Tensor
    slow: Tensor
    description: str


class Workload(NamedTuple):
    """What a preparation asks of a step, so that its memory and its work can be counted beforehand."""

    repacks: bool = False
    """The stream's rows are single examples, which it packs into rows of --seq-len."""
    completions: int = 0
    """How many it draws for each of the stream's rows."""
    max_tokens: int = 0
    """In each of them."""
    policy_passes: int = 0
    """Forward passes of the job's model over the step's tokens, beside those of training. Drawing is one."""
    unsharded_models: Sequence[Model] = ()
    """Those that it runs itself, and that each rank holds whole, such as a reward model."""


class Preparation:
    """The work on a step's rows that needs a model, such as drawing completions. All ranks call it together."""

    @property
    def updates(self) -> int:
        """How many times a step trains on what `step` gave, with an update each time."""
        return 1

    @property
    def workload(self) -> Workload:
        return Workload()

    def start(self, job: "Job", layout: "Layout") -> None:
        """Once in each process, before the job's models take their memory. So there is room for another one.

        Unless `layout.training`, only the job's evaluations will follow.
        """

    def step(self, layout: "Layout", step: int, batches: list[Batch]) -> Prepared:
        """Between reading and counting, with the current weights. A first step that fails may call it again."""
        raise NotImplementedError

    def measure(self, layout: "Layout", rows: Rows, adjust: Callable[[Batch], Batch]) -> dict[str, Tensor]:
        """An evaluation set's sums over all ranks, for `Objective.summarize`. Override it if its rows need work too."""
        return layout.measure(rows, adjust)

    def for_check(self) -> "Preparation":
        """What `check` runs in its place, many times over. It should be quick, and always leave something to train."""
        return self

    def for_timing(self) -> "Preparation":
        """What runs in its place when a few steps are timed. Work on all the data should move into the steps."""
        return self

    def twins(self, job: "Job", batch: Batch) -> Sequence[Twin]:
        """For `check`. The job's models are whole and in fp32, and `batch` is what `step` made of the first step."""
        return ()


@dataclass(frozen=True, kw_only=True)
class Job:
    """The parts of a run: what is trained, on what, by which loss and optimizer, and how it is evaluated."""

    settings: ResolvedSettings
    model: Model
    """Usually on the meta device."""
    objective: Objective
    stream: Stream
    optimizer: Optimizer
    frozen: Mapping[str, ModelFiles] = field(default_factory=dict)
    """Models that are only run, such as a teacher. The layout places and shards them, and no checkpoint holds them.

    The objective calls them itself. A sharded one's head is whole after its forward pass.
    """
    prepare: Preparation | None = None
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

    @property
    def frozen_models(self) -> list[Model]:
        return [files.model for files in self.frozen.values()]

    @property
    def workload(self) -> Workload:
        return Workload() if self.prepare is None else self.prepare.workload

    @property
    def updates_per_step(self) -> int:
        return 1 if self.prepare is None else self.prepare.updates

    def for_timing(self) -> "Job":
        """The job whose steps `bench` and --minutes time."""
        return self if self.prepare is None else replace(self, prepare=self.prepare.for_timing())

    def measure(self, layout: "Layout", rows: Rows, adjust: Callable[[Batch], Batch]) -> dict[str, Tensor]:
        """The sums of one evaluation set."""
        if self.prepare is None:
            return layout.measure(rows, adjust)
        return self.prepare.measure(layout, rows, adjust)
