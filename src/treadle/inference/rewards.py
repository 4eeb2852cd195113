"""Rewards: what a completion of a problem is worth. Tasks and reinforcement learning both use them."""

import contextlib
import functools
import hashlib
import inspect
import math
import re
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from treadle.data.chat.templates import Message
from treadle.data.read.records import Record
from treadle.errors import InputError, SettingsError, suggestion
from treadle.inference.numbers import read_number
from treadle.inference.reward_model import RewardModel
from treadle.models.base import Model
from treadle.models.folder import LoadOptions
from treadle.run.finding import find_model, stored_digest
from treadle.settings.compute import Compute
from treadle.settings.values import changed
from treadle.storage.hub import may_lack_weights


@dataclass(frozen=True)
class Problem:
    prompt: Sequence[Message]
    answer: str | None = None
    place: str = ""
    """Its file and line, for messages."""
    row: Mapping[str, Any] = field(default_factory=dict)
    """Its fields as they are stored."""

    @staticmethod
    def of(record: Record) -> "Problem":
        return Problem(record.fields["prompt"], record.fields["answer"], record.place, record.raw or {})

    def columns(self) -> dict[str, Any]:
        """What a reward function may ask for. A lone question that is stored as text is given as text."""
        columns = {name: value for name, value in self.row.items() if name != "prompt"}
        if self.answer is not None:
            columns.setdefault("answer", self.answer)
        stored_as_messages = any(isinstance(self.row.get(name), list) for name in ("prompt", "messages"))
        is_text = len(self.prompt) == 1 and not stored_as_messages
        columns["prompts"] = self.prompt[0]["content"] if is_text else self.prompt
        return columns


class Attempt(NamedTuple):
    problem: Problem
    text: str
    """The completion, without its end marker."""
    finished: bool = True


class Score(NamedTuple):
    total: float | None
    """The weighted sum. None if no reward scored the completion."""
    parts: dict[str, float | None]
    """Each reward's own value, by its name."""

    @property
    def is_right(self) -> bool:
        """For pass@k: every reward that scored the completion gave it 1 or more."""
        return self.total is not None and all(value is None or value >= 1 for value in self.parts.values())


class RewardError(InputError):
    """A user's reward function raised an error, or returned something that is no reward."""


class Rewards:
    """Several rewards, which add up with weights."""

    def __init__(self, names: Sequence[str], weights: Sequence[float] = ()) -> None:
        """A name is `exact`, `number`, `regex:PATTERN`, `FILE.py:NAME` or a reward model's. A file is run now."""
        if weights and len(weights) != len(names):
            raise SettingsError(f"--reward-weights has {len(weights)} values for {len(names)} rewards. Give one each.")
        self.weights = list(weights) or [1.0] * len(names)
        self.rewards: dict[str, _BuiltIn | _Function | _Model] = {}
        """By a short name that suits a metric."""
        for number, name in enumerate(names, 1):
            reward = _open(name)
            self.rewards[f"{reward.name}-{number}" if reward.name in self.rewards else reward.name] = reward

    def fingerprints(self) -> dict[str, str]:
        """Of the users' files and models, so that a run can refuse to resume with another."""
        stored = {name: one for name, one in self.rewards.items() if not isinstance(one, _BuiltIn)}
        return {f"reward {name}": one.fingerprint for name, one in stored.items()}

    def lacks(self, problem: Problem) -> str | None:
        """What the problem lacks to be scored, if anything, such as "no answer, which the reward exact needs"."""
        for name, reward in self.rewards.items():
            missing = reward.lacks(problem)
            if missing:
                return f"{missing}, which the reward {name} needs"
        return None

    def use_device(self, device: torch.device, in_fp32: bool) -> None:
        """Reward models are loaded there, when they first score. By default they choose a device themselves."""
        for reward in self.rewards.values():
            if isinstance(reward, _Model):
                reward.compute = changed(Compute(), {"device": device.type, "precision": "fp32" if in_fp32 else None})

    def models(self) -> list[Model]:
        return [reward.files.model for reward in self.rewards.values() if isinstance(reward, _Model)]

    def score(self, attempts: Sequence[Attempt]) -> list[Score]:
        """Raises `RewardError`, naming the function and the record."""
        if not attempts:
            return []
        values = {name: reward(attempts) for name, reward in self.rewards.items()}
        scores = []
        for number in range(len(attempts)):
            parts = {name: column[number] for name, column in values.items()}
            pairs = zip(self.weights, parts.values(), strict=True)
            weighted = [weight * value for weight, value in pairs if value is not None]
            scores.append(Score(sum(weighted) if weighted else None, parts))
        return scores


class _BuiltIn:
    def __init__(self, name: str, pattern: re.Pattern[str] | None = None) -> None:
        self.name = name
        self.pattern = pattern

    def lacks(self, problem: Problem) -> str | None:
        if self.pattern is not None:
            return None
        if problem.answer is None:
            return "no answer"
        if self.name == "number" and read_number(problem.answer) is None:
            return "no number in its answer"
        return None

    def __call__(self, attempts: Sequence[Attempt]) -> list[float | None]:
        return [float(one.finished and self._is_right(_without_thinking(one.text), one.problem)) for one in attempts]

    def _is_right(self, text: str, problem: Problem) -> bool:
        if self.pattern is not None:
            return bool(self.pattern.fullmatch(text) or self.pattern.fullmatch(text.strip()))
        answer = _without_thinking(problem.answer or "")
        if self.name == "exact":
            return text.strip() == answer.strip()
        number = read_number(text)
        return number is not None and number == read_number(answer)


def _without_thinking(text: str) -> str:
    """A template may have opened the first block, and the last may never be closed."""
    first, *opened = text.split("<think>")
    return first.rpartition("</think>")[2] + "".join(part.partition("</think>")[2] for part in opened)


class _Function:
    """A user's function. It is given, by keyword, those of the lists that it has parameters for."""

    def __init__(self, file: str, name: str) -> None:
        path = Path(file).expanduser()
        if not path.is_file():
            raise SettingsError(f"--reward {file}:{name}: there is no file {file}. Check its path.")
        self.name = name
        self.label = f"{file}:{name}"
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()
        self.function = _load_function(path, name)
        parameters = inspect.signature(self.function).parameters.values()
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self.takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self.takes = {one.name for one in named}
        self.needs = [one.name for one in named if one.default is one.empty]

    def lacks(self, problem: Problem) -> str | None:
        offered = {"completions", *problem.columns()}
        return next((f"no field {name}" for name in self.needs if name not in offered), None)

    def __call__(self, attempts: Sequence[Attempt]) -> list[float | None]:
        try:
            return self._values(attempts)
        except Exception as error:  # a user's code can fail in any way
            culprit, cause = self._first_to_fail(attempts) or (attempts[0], error)
            raise RewardError(
                f"{culprit.problem.place}: the reward {self.label} failed: {_in_words(cause)}. "
                "Mend it, or have it return None for a completion that it cannot score."
            ) from error

    def _first_to_fail(self, attempts: Sequence[Attempt]) -> tuple[Attempt, Exception] | None:
        """An error does not say which completion caused it, so each is tried alone."""
        if all(attempt.problem is attempts[0].problem for attempt in attempts):
            return None
        for attempt in attempts:
            try:
                self._values([attempt])
            except Exception as error:
                return attempt, error
        return None

    def _values(self, attempts: Sequence[Attempt]) -> list[float | None]:
        rows = [attempt.problem.columns() | {"completions": attempt.text} for attempt in attempts]
        names = {name for row in rows for name in row if self.takes_any or name in self.takes}
        with contextlib.redirect_stdout(sys.stderr):  # stdout is for results
            returned = self.function(**{name: [row.get(name) for row in rows] for name in names})
        if hasattr(returned, "tolist"):  # an array or a tensor
            returned = returned.tolist()
        if not isinstance(returned, list | tuple) or len(returned) != len(attempts):
            raise ValueError(f"it must return a list of {len(attempts)}, and returned {returned!r:.60}")
        for value in returned:
            if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
                raise ValueError(f"it returned {value!r:.60}, which is not a finite number")
        return [None if value is None else float(value) for value in returned]


def _load_function(path: Path, name: str) -> Callable[..., Any]:
    sys.path.insert(0, str(path.parent))  # so that it can import its neighbours, as a script can
    try:
        with contextlib.redirect_stdout(sys.stderr):
            defined = runpy.run_path(str(path))
    except Exception as error:
        raise InputError(f"{path} cannot be run: {_in_words(error)}. Mend it.") from error
    finally:
        sys.path.remove(str(path.parent))
    functions = [key for key, value in defined.items() if callable(value)]
    if name not in functions:
        raise SettingsError(f"{path} has no function {name!r}. {suggestion(name, functions)}")
    return defined[name]


class _Model:
    """A reward model. It reads the prompt and the completion through its own template, whatever its tokens."""

    name = "model"

    def __init__(self, source: str) -> None:
        self.files = find_model(source, LoadOptions())
        if self.files.model.task != "reward" or not (self.files.weights or may_lack_weights(source)):
            raise SettingsError(f"--reward {source} is not a reward model. Train one with `treadle train reward`.")
        self.fingerprint = stored_digest(source)
        self.compute = Compute()

    @functools.cached_property
    def loaded(self) -> RewardModel:
        return RewardModel(self.files, self.compute)

    def lacks(self, problem: Problem) -> str | None:
        return None

    def __call__(self, attempts: Sequence[Attempt]) -> list[float | None]:
        conversations = [[*one.problem.prompt, {"role": "assistant", "content": one.text}] for one in attempts]
        return self.loaded.rewards(conversations)


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300].rstrip('.')}"


def names_a_model(name: str) -> bool:
    is_code = name.endswith(".py") or name.rpartition(":")[0].endswith(".py")
    if is_code or name in ("exact", "number") or name.startswith("regex:"):
        return False
    return "/" in name or Path(name).expanduser().is_dir()


def _open(name: str) -> _BuiltIn | _Function | _Model:
    if name in ("exact", "number"):
        return _BuiltIn(name)
    if name.startswith("regex:"):
        try:
            return _BuiltIn("regex", re.compile(name.removeprefix("regex:"), re.DOTALL))
        except re.error as error:
            raise SettingsError(f"--reward {name} is not a regular expression: {error}. Mend it.") from error
    file, _, function = name.rpartition(":")
    if file.endswith(".py"):
        return _Function(file, function)
    if names_a_model(name):
        return _Model(name)
    raise SettingsError(
        f"--reward {name} is unknown. Choose exact, number, regex:PATTERN, FILE.py:FUNCTION or a reward model."
    )
