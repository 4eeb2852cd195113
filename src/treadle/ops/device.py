"""What depends on the kind of device, apart from kernels."""

import ctypes
import gc
import os
import platform
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import psutil
import torch

from treadle.errors import SettingsError
from treadle.ops.cpu.heap import keep_freed_memory

PEAK_FLOPS = {"H100 80GB HBM3": 989.5e12, "H100 SXM": 989.5e12, "H200": 989.5e12, "A100": 312e12}
"""Dense bf16 peaks by a part of the device's name. The PCIe and NVL cards are slower, so they are unknown."""


def choose(name: str | None = None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [kind for kind, found in present.items() if found]
    name = name or available[0]
    if name not in available:
        raise SettingsError(f"--device {name} is not available here. Choose one of: {', '.join(available)}.")
    if name == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0))
        if index >= torch.cuda.device_count():
            raise SettingsError(f"There are more local ranks than GPUs. Use --ranks {torch.cuda.device_count()}.")
        torch.cuda.set_device(index)
        return torch.device("cuda", index)
    if name == "cpu":
        keep_freed_memory()
    return torch.device(name)


def compute_dtype(device: torch.device, precision: str | None = None) -> torch.dtype:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if precision == "bf16" or (precision is None and native) else torch.float32


def autocast(device: torch.device, precision: str | None = None) -> AbstractContextManager:
    dtype = compute_dtype(device, precision)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def is_accelerator(device: torch.device) -> bool:
    """Accelerators want large microbatches of a fixed shape; a CPU wants small ones without padding."""
    return device.type != "cpu"


def compiling_pays(device: torch.device) -> bool:
    return device.type == "cuda"


def pins_memory(device: torch.device) -> bool:
    return device.type == "cuda"


def collective_backend(device: torch.device) -> str:
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def synchronize(device: torch.device) -> None:
    if is_accelerator(device):
        torch.accelerator.synchronize()


def describe(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device.type} ({platform.machine()})"


def peak_flops(name: str) -> float | None:
    return next((peak for part, peak in PEAK_FLOPS.items() if part in name and "NVL" not in name), None)


def total_memory(device: torch.device, local_ranks: int = 1) -> int:
    """Bytes that a rank can count on. Never the free memory, which would make a run depend on its neighbours."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdigit():
        total = min(total, int(limit))
    return total // local_ranks


def peak_memory_mb(device: torch.device) -> float:
    """Allocated on a GPU, resident elsewhere."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    if sys.platform == "linux":  # getrusage would report the peak of a larger parent process
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def forget_peak_memory(device: torch.device) -> None:
    """So that a run's peak is its own, in a process that has held others."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def seed(device: torch.device, value: int) -> None:
    # torch.manual_seed also visits every other kind of device, which takes as long as a small model's layer.
    (torch.manual_seed if is_accelerator(device) else torch.default_generator.manual_seed)(value)
