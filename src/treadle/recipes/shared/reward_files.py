"""The files that --reward names: how a run remembers them, and when it may run them."""

from collections.abc import Sequence
from pathlib import Path

from treadle.errors import SettingsError
from treadle.inference.rewards import Rewards, names_a_model
from treadle.models.base import Model
from treadle.parallel.launch import has_launcher
from treadle.recipes.shared.job import absolute_if_local
from treadle.settings.run import Settings
from treadle.storage.fingerprints import digest


def open_rewards(settings: Settings) -> Rewards:
    if not settings.has_data:  # a plan or a benchmark
        return Rewards(())
    check_trusted(settings)
    return Rewards(settings.reward, settings.reward_weights)


def reward_models(settings: Settings, rewards: Rewards) -> list[Model]:
    """Without data nothing is scored, but a plan still counts their memory."""
    if not settings.has_data:
        rewards = Rewards(list(filter(names_a_model, settings.reward)))
    return rewards.models()


def check_trusted(settings: Settings) -> None:
    """A run folder may be anyone's, so a file that only its settings name is not run unasked."""
    if "reward" not in settings.from_run or settings.trust_remote_code:
        return
    if has_launcher():  # it has made this check, and hands its settings to the ranks in a file
        return
    for name in settings.reward:
        file = _file_of(name)
        if file is not None:
            raise SettingsError(f"The run's reward runs the code in {file}. Read that, then add --trust-remote-code.")


def with_absolute_path(name: str) -> str:
    """So that the run's settings hold from any folder."""
    file = _file_of(name)
    if file is not None:
        return str(Path(file).expanduser().resolve()) + name.removeprefix(file)
    if name in ("exact", "number") or name.startswith("regex:"):
        return name
    return absolute_if_local(name) or name


def rewards_fingerprint(names: Sequence[str], rewards: Rewards) -> str:
    """A resume compares this in place of the paths."""
    patterns = [name for name in names if name.startswith("regex:")]
    return digest(list(rewards.rewards), patterns, rewards.fingerprints())


def _file_of(name: str) -> str | None:
    """The file of FILE.py:FUNCTION. None for any other reward."""
    file = name.rpartition(":")[0]
    return file if file.endswith(".py") and not name.startswith("regex:") else None
