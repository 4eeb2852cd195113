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
    """This rank's device of the named kind, or of the fastest kind present, set up for use."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [kind for kind, is_present in present.items() if is_present]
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
    """Without a `precision`, bf16 where the hardware has it."""
    if precision is None:
        use_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        use_bf16 = precision == "bf16"
    return torch.bfloat16 if use_bf16 else torch.float32


def autocast(device: torch.device, precision: str | None = None) -> AbstractContextManager:
    dtype = compute_dtype(device, precision)
    if dtype == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype)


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
    total = psutil.virtual_memory().total
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists():
        limit = container.read_text().strip()
        if limit.isdigit():  # "max" if there is none
            total = min(total, int(limit))
    return total // local_ranks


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


def seed(device: torch.device, value: int) -> None:
    """Seed the global generator that dropout draws from."""
    if is_accelerator(device):
        torch.manual_seed(value)
    else:
        # torch.manual_seed also visits every other kind of device, which takes as long as a small model's layer.
        torch.default_generator.manual_seed(value)
