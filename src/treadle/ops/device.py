"""What depends on the kind of device, apart from kernels."""

import ctypes
import gc
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from treadle.errors import RunFailed, SettingsError, notice
from treadle.ops.cpu.allocator import keep_freed_memory
from treadle.ops.cpu.memory_limits import host_memory

PEAK_FLOPS = {"H100 80GB HBM3": 989.5e12, "H100 SXM": 989.5e12, "H200": 989.5e12, "A100": 312e12}
"""Dense bf16 peaks by a part of the device's name. The PCIe and NVL cards are slower, so they are unknown."""
DEFAULT_DEVICE = "TREADLE_DEVICE"
"""An environment variable that gives --device its default."""
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Card(NamedTuple):
    """What the choice of kernels needs to know of a CUDA device."""

    generation: int
    """The major compute capability: 7 for a T4, 8 for an A100 or a 4090, 9 for an H100."""
    shared_memory: int
    """The bytes that one kernel may ask for."""
    has_flash: bool = True
    """PyTorch's builds for Windows have no flash attention."""


def card(device: torch.device) -> Card | None:
    if device.type != "cuda":
        return None
    properties = torch.cuda.get_device_properties(device)
    shared_memory = getattr(properties, "shared_memory_per_block_optin", 0)  # ROCm does not report it
    return Card(properties.major, shared_memory, torch.backends.cuda.is_flash_attention_available())


def find(name: str | None = None, local_ranks: int = 1) -> torch.device:
    """This rank's device of the named kind, by default a GPU if there is one. It opens nothing, so launchers may ask.

    A Mac's GPU is used only if it is named: the CPU has faster paths for small models, and MPS has never been tested.
    """
    present = {"cuda": torch.cuda.is_available(), "cpu": True, "mps": torch.backends.mps.is_available()}
    available = [kind for kind, is_present in present.items() if is_present]
    name = name or os.environ.get(DEFAULT_DEVICE) or available[0]
    if name not in available:
        raise SettingsError(f"--device {name} is not available here. Choose one of: {', '.join(available)}.")
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_ranks))
    if name == "mps" and local_ranks > 1:
        raise SettingsError("Several ranks cannot share a Mac's GPU. Leave out --ranks, or use --device cpu.")
    if name != "cuda":
        return torch.device(name)
    index = int(os.environ.get("LOCAL_RANK", 0))
    gpus = torch.cuda.device_count()
    if max(local_ranks, index + 1) > gpus:
        raise SettingsError(
            f"There are more ranks on this machine than GPUs, of which it has {gpus}. "
            f"Use --ranks {gpus}, or run the ranks on the CPU with --device cpu."
        )
    return torch.device("cuda", index)


def choose(name: str | None = None, precision: str | None = None) -> torch.device:
    """The device that `find` gives, set up for use."""
    device = find(name)
    enter(device)
    if precision == "fp32" and card(device) is not None:
        turn_off_tf32()
    if device.type == "cpu":
        keep_freed_memory()
    return device


def enter(device: torch.device) -> None:
    """Make it this thread's device. A new thread would otherwise open a context on the first GPU, from every rank."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def compute_dtype(device: torch.device, precision: str | None = None) -> torch.dtype:
    """Without a `precision`, the half precision that a GPU's tensor cores have, and otherwise fp32."""
    if precision is not None:
        return DTYPES[precision]
    gpu = card(device)
    if gpu is None or gpu.generation < 7:
        return torch.float32
    return torch.float16 if gpu.generation == 7 else torch.bfloat16


def precision_of(dtype: torch.dtype) -> str:
    return next(name for name, named in DTYPES.items() if named == dtype)


def check_precision(device: torch.device, precision: str | None) -> None:
    gpu = card(device)
    if precision == "bf16" and gpu is not None and gpu.generation < 8:
        raise SettingsError("This GPU has no bf16 arithmetic. Leave out --precision, or choose fp16 or fp32.")


def turn_off_tf32() -> None:
    """For work in fp32. Some GPU images turn TF32 on, which keeps only three digits of a product's inputs."""
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        notice("TF32 was on in this process. It has been turned off, so that fp32 keeps all its digits.")
        torch.backends.cuda.matmul.allow_tf32 = False


def is_accelerator(device: torch.device) -> bool:
    """Accelerators want large microbatches of a fixed shape; a CPU wants small ones without padding."""
    return device.type != "cpu"


def pins_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def send(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy from the host without waiting for the work that the device has queued."""
    if pins_memory(device):
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def start_fetching(tensors: Sequence[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
    """Queue copies to the host. The result waits for just these, not for work that is queued later, and gives them."""
    device = tensors[0].device
    if not pins_memory(device):
        copies = [values.cpu() for values in tensors]
        return lambda: copies
    copies = [values.to("cpu", non_blocking=True) for values in tensors]  # PyTorch pins these
    arrived = torch.cuda.current_stream(device).record_event()

    def wait() -> list[torch.Tensor]:
        arrived.synchronize()
        return copies

    return wait


def keeps_attention_weights(device: torch.device) -> bool:
    """MPS has no fused attention to train with, so it stores each head's [T, T] weights for the backward pass."""
    return device.type == "mps"


class OutOfMemory(RunFailed):
    """The device's memory ran out. The message names the flags that help."""


@contextmanager
def explaining_memory(advice: str) -> Iterator[None]:
    """Turns the device's error for lack of memory into `OutOfMemory`, with this advice."""
    try:
        yield
    except RuntimeError as error:
        # MPS and NCCL raise no error of a kind of its own.
        if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
            raise
        raise OutOfMemory(f"The device ran out of memory. {advice}") from error


def collective_backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def synchronize(device: torch.device) -> None:
    if is_accelerator(device):
        torch.accelerator.synchronize()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{device.type} ({platform.machine()})"


def peak_flops(name: str) -> float | None:
    if "NVL" in name:
        return None
    for part, peak in PEAK_FLOPS.items():
        if part in name:
            return peak
    return None


def total_memory(device: torch.device, local_ranks: int = 1) -> int:
    """Bytes that a rank can count on. Never the free memory, which would make a run depend on its neighbours."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    return host_memory(local_ranks)


def peak_memory_mb(device: torch.device) -> float:
    """Allocated on a GPU, resident elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "linux":  # getrusage would report the peak of a larger parent process
        status = Path("/proc/self/status").read_text()
        kilobytes = int(status.partition("VmHWM:")[2].split()[0])
        return kilobytes / 2**10
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource  # Windows has no such module

    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mb


def forget_peak_memory(device: torch.device) -> None:
    """So that a run's peak is its own, in a process that has held others."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Linux's code for resetting the peak


@contextmanager
def seeded(device: torch.device, value: int) -> Iterator[None]:
    """Seed the global generator that dropout draws from, and give it back to the caller's program as it was."""
    accelerators = [] if device.type == "cpu" else [device.index or 0]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        # torch.manual_seed would visit every device, which takes as long as a small model's layer.
        torch.default_generator.manual_seed(value)
        if accelerators:
            torch.get_device_module(device).manual_seed(value)
        yield
