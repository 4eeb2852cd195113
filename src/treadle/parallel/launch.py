"""Starting local ranks through torchrun's launcher, and joining the others from within one."""

import ctypes
import logging
import os
import signal
import sys
import tempfile
import uuid
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from treadle.errors import RunFailed
from treadle.files import write_json
from treadle.ops import device as devices
from treadle.settings.run import Settings
from treadle.settings.values import flatten

_LAUNCHER = "TREADLE_LAUNCHER"


def is_worker() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def join(settings: Settings) -> None:
    """In a process that torchrun started."""
    if _LAUNCHER in os.environ and sys.platform == "linux":
        # A rank that outlived a killed launcher would go on training, and hold the run folder.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
        if os.getppid() != int(os.environ[_LAUNCHER]):
            os._exit(1)
    if is_worker() and not dist.is_initialized():
        dist.init_process_group(devices.collective_backend(devices.choose(settings.device)), timeout=timedelta(hours=2))


def launch(settings: Settings, *command: str) -> None:
    """Run `treadle COMMAND...` with these settings on `settings.ranks` processes, and wait for them."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    def forward_signal(number: int, _: object) -> None:
        for child in psutil.Process().children():
            child.send_signal(number)

    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    signal.signal(signal.SIGUSR1, forward_signal)
    os.environ[_LAUNCHER] = str(os.getpid())
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (psutil.cpu_count(logical=False) or 1) // settings.ranks)))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=settings.ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=settings.max_restarts,
    )
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "settings.json"
        values = flatten(settings)
        write_json(file, {key: values[key] for key in sorted({"recipe", *settings.given})})
        try:
            elastic_launch(config, sys.executable)("-m", "treadle", *command, str(file))
        except SignalException:
            pass  # the ranks got the signal too, and have saved
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            raise RunFailed(f"Rank {rank} ended with status {failure.exitcode}. Its error is above.") from error
