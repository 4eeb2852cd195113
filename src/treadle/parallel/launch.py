"""Starting local ranks through torchrun's launcher, and joining the others from within one."""

import atexit
import ctypes
import logging
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from treadle import collectives
from treadle.errors import Interrupted, SettingsError, notice
from treadle.ops import device as devices
from treadle.parallel.failure import REPORTS, Failure, find_cause, first_failure
from treadle.parallel.signals import save_signals, stop_signals
from treadle.settings.migration import SETTINGS_VERSION
from treadle.settings.recipe_file import RECIPE_FILE, TRUSTED_FILE, recipe_file_of
from treadle.settings.run import Settings
from treadle.settings.values import flatten
from treadle.storage.files import write_json

_LAUNCHER = "TREADLE_LAUNCHER"
_HEARD = "TREADLE_HEARD"
"""Keeps ranks quiet until they join: the launcher built the same job, and has given its notices."""
PREPARING = timedelta(days=7)
"""How long ranks wait to begin, as one of them may be tokenizing."""
WAITING = timedelta(hours=2)
"""How long they wait for each other after that."""
SAVING_SECONDS = 1800
"""How long the launcher lets them save after a signal."""

_PR_SET_PDEATHSIG = 1

_joined = ExitStack()
atexit.register(_joined.close)


def is_worker() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def has_launcher() -> bool:
    """Whether --ranks started this process, and not the user's own torchrun."""
    return _LAUNCHER in os.environ


def needs_launcher(settings: Settings) -> bool:
    return (settings.ranks > 1 or settings.max_restarts > 0) and not is_worker()


def join(settings: Settings) -> None:
    """In a process that torchrun started."""
    if not is_worker() or dist.is_initialized():
        return
    os.environ.pop(_HEARD, None)
    if _LAUNCHER not in os.environ:
        _check_torchrun(settings)
    elif sys.platform == "linux":
        # A rank that outlived a killed launcher would go on training, and hold the run folder.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(os.environ[_LAUNCHER]):
            os._exit(1)
    store, rank, ranks = next(dist.rendezvous("env://", timeout=PREPARING))
    store = dist.PrefixStore(_meet(store, rank, ranks), store)
    backend = devices.collective_backend(devices.choose(settings.device))
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=WAITING)
    _joined.callback(dist.destroy_process_group)


def leave() -> None:
    """End the group, if `join` began it. What follows runs on each rank alone."""
    collectives.set_groups(collectives.ProcessGroups())
    _joined.close()


def _check_torchrun(settings: Settings) -> None:
    ranks = int(os.environ["WORLD_SIZE"])
    if settings.ranks not in (1, ranks):
        raise SettingsError(f"--ranks is {settings.ranks}, and torchrun started {ranks}. Leave out --ranks.")
    if settings.max_restarts > int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise SettingsError("Under torchrun, only torchrun can restart ranks. Put --max-restarts before -m treadle.")


def _meet(store: dist.Store, rank: int, ranks: int) -> str:
    """Wait for all ranks, and agree on a name for this attempt.

    torchrun keeps its store over a restart, and ranks that found the old addresses in it would call the dead.
    """
    if rank == 0:
        attempt = uuid.uuid4().hex
        store.set("treadle/attempt", attempt)
        store.wait([f"{attempt}/{other}" for other in range(1, ranks)], PREPARING)
        store.set(f"{attempt}/all", "")
        return attempt
    fresh: dict[str, bool] = {}
    while True:
        attempt = store.get("treadle/attempt").decode()
        if attempt not in fresh:
            fresh[attempt] = store.add(f"{attempt}/{rank}", 1) == 1
        if fresh[attempt] and store.check([f"{attempt}/all"]):
            return attempt
        time.sleep(0.05)


def launch(settings: Settings, *command: str) -> None:
    """Run `treadle COMMAND...` with these settings on `settings.ranks` processes, and wait for them."""
    if not _launcher_can_wait():
        notice(
            f"torch {torch.__version__} gives the ranks only 30 seconds to save after a signal. "
            "If a checkpoint takes longer, rely on --save-minutes, or upgrade to torch 2.13."
        )
    for restarts_left in range(settings.max_restarts, -1, -1):
        with tempfile.TemporaryDirectory() as folder:
            failure = _attempt(settings, command, Path(folder))
        if failure is None:
            return
        if failure.lasting or not restarts_left:
            raise failure.error
        notice(f"{failure.error}\nRestarting; {restarts_left - 1} more restarts are allowed after this one.")


def _launcher_can_wait() -> bool:
    from torch.distributed.launcher.api import LaunchConfig

    return hasattr(LaunchConfig, "shutdown_timeout")


def _attempt(settings: Settings, command: tuple[str, ...], folder: Path) -> Failure | None:
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    values = flatten(settings)
    chosen = {key: values[key] for key in sorted({"recipe", *settings.given})}
    file = recipe_file_of(settings)
    if file is not None:
        chosen[RECIPE_FILE] = str(file.path)
    write_json(folder / "settings.json", {"format_version": SETTINGS_VERSION} | chosen)
    with _as_launcher(settings, folder):
        os.environ[TRUSTED_FILE] = chosen.get(RECIPE_FILE, "")
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=settings.ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="127.0.0.1:0",
            local_addr="127.0.0.1",
            max_restarts=0,
            signals_to_handle=",".join(number.name for number in stop_signals()),
            logs_specs=DefaultLogsSpecs(log_dir=str(folder / "logs")),
        )
        try:
            elastic_launch(config, sys.executable)(
                "-m", "treadle", command[0], str(folder / "settings.json"), *command[1:]
            )
        except SignalException as error:  # the ranks got the signal too, and have saved, or said why not
            failure = first_failure(folder)
            if failure is not None and failure.lasting:
                return failure
            raise Interrupted(error.sigval) from None
        except ChildFailedError as error:
            exit_codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
            _raise_if_interrupted(list(exit_codes.values()), folder)
            return find_cause(exit_codes, folder)
    return None


def _raise_if_interrupted(exit_codes: list[int], folder: Path) -> None:
    """A signal went to a rank and not to the launcher. Once the first has left, the launcher ends the others."""
    signalled = [code - 128 for code in exit_codes if code > 128]
    if signalled and first_failure(folder) is None:
        raise Interrupted(signalled[0])


@contextmanager
def _as_launcher(settings: Settings, folder: Path) -> Iterator[None]:
    """The environment that the ranks inherit, and the signals, for as long as they run."""

    def forward_signal(number: int, _: object) -> None:
        for child in psutil.Process().children():
            child.send_signal(number)

    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in (*stop_signals(), *save_signals())}
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    for number in save_signals():
        signal.signal(number, forward_signal)
    os.environ.update({_LAUNCHER: str(os.getpid()), REPORTS: str(folder), _HEARD: "1"})
    cores = psutil.cpu_count(logical=False) or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // settings.ranks)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(SAVING_SECONDS))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            signal.signal(number, handler)
