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
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from treadle import collectives
from treadle.errors import Interrupted, SettingsError, notice
from treadle.ops import device as devices
from treadle.parallel.failure import REPORTS, Failure, find_cause, first_failure, is_worker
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

_PR_SET_PDEATHSIG = 1

_joined = ExitStack()
atexit.register(_joined.close)


def has_launcher() -> bool:
    """Whether --ranks started this process, and not the user's own torchrun."""
    return _LAUNCHER in os.environ


def needs_launcher(settings: Settings) -> bool:
    return (settings.ranks > 1 or settings.max_restarts > 0) and not is_worker()


def join(settings: Settings) -> None:
    """Join the other ranks, if torchrun or --ranks started this process."""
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
    from torch.distributed.launcher.api import LaunchConfig  # slow to import

    ranks = int(os.environ["WORLD_SIZE"])
    if settings.ranks not in (1, ranks):
        raise SettingsError(f"--ranks is {settings.ranks}, and torchrun started {ranks}. Leave out --ranks.")
    if settings.max_restarts > int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise SettingsError("Under torchrun, only torchrun can restart ranks. Put --max-restarts before -m treadle.")
    if not hasattr(LaunchConfig, "shutdown_timeout"):
        notice(
            f"The torchrun of torch {torch.__version__} kills the ranks 30 seconds after a signal. If a checkpoint "
            "takes longer, rely on --save-minutes, use --ranks in place of torchrun, or upgrade to torch 2.13."
        )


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
    # The store may still name an earlier attempt. This rank has signed that one before, and so can tell.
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
    for restarts_left in range(settings.max_restarts, -1, -1):
        with tempfile.TemporaryDirectory() as folder:
            failure = _attempt(settings, command, Path(folder))
        if failure is None:
            return
        if failure.lasting or not restarts_left:
            raise failure.error
        notice(f"{failure.error}\nRestarting; {restarts_left - 1} more restarts are allowed after this one.")


def _attempt(settings: Settings, command: tuple[str, ...], folder: Path) -> Failure | None:
    """Start the ranks once, and wait for them. Returns None if all ended well."""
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
    with _as_launcher(settings, folder) as stopped_by:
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
            # After a signal that it handles, torch kills ranks that are still saving. So the others are ours.
            signals_to_handle="SIGQUIT",
            logs_specs=DefaultLogsSpecs(log_dir=str(folder / "logs")),
        )
        try:
            elastic_launch(config, sys.executable)(
                "-m", "treadle", command[0], str(folder / "settings.json"), *command[1:]
            )
        except SignalException as error:
            raise Interrupted(error.sigval) from None
        except ChildFailedError as error:
            exit_codes = {rank: failure.exitcode for rank, failure in error.failures.items()}
            cause = find_cause(exit_codes, folder)
            # A signal may also have gone straight to a rank. Then all have saved, and none has an error to report.
            if first_failure(folder) is None:
                stopped_by += [code - 128 for code in exit_codes.values() if code > 128]
            if cause.lasting or not stopped_by:
                return cause
        if stopped_by:
            raise Interrupted(stopped_by[0])
    return None


@contextmanager
def _as_launcher(settings: Settings, folder: Path) -> Iterator[list[int]]:
    """The environment that the ranks inherit, and the signals, for as long as they run.

    Yields a list, which receives each signal that asks to stop.
    """
    stopped_by: list[int] = []
    stopping = stop_signals()

    def forward_signal(number: int, _: object) -> None:
        children = psutil.Process().children()
        if number in stopping:
            if not children:  # the ranks have not started yet
                raise Interrupted(number)
            stopped_by.append(number)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    environment = dict(os.environ)
    handlers = {number: signal.signal(number, forward_signal) for number in (*stopping, *save_signals())}
    if hasattr(signal, "SIGQUIT"):  # torch does not put it back
        handlers[signal.SIGQUIT] = signal.getsignal(signal.SIGQUIT)
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    os.environ.update({_LAUNCHER: str(os.getpid()), REPORTS: str(folder), _HEARD: "1"})
    cores = psutil.cpu_count(logical=False) or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // settings.ranks)))
    try:
        yield stopped_by
    finally:
        os.environ.clear()
        os.environ.update(environment)
        for number, handler in handlers.items():
            signal.signal(number, handler)
