"""Building and calling the kernels in c/. That takes Linux, AVX2 and a C compiler; other machines do without them."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.errors import notice
from treadle.ops.cpu import processor
from treadle.storage.cache import kernels_folder

SOURCES = Path(__file__).parent / "c"
FLAGS = ("-O3", "-std=gnu11", "-shared", "-fPIC", "-fopenmp", "-fno-math-errno", "-fno-trapping-math")
AVX2_FLAGS = ("-mavx2", "-mfma", "-DLANES=8")
AVX512_FLAGS = (
    "-mavx512f",
    "-mavx512bw",
    "-mavx512dq",
    "-mavx512vl",
    "-mfma",
    "-mprefer-vector-width=512",
    "-DLANES=16",
)
BF16_FLAGS = ("-mavx512bf16",)
AMX_FLAGS = (*BF16_FLAGS, "-mamx-tile", "-mamx-bf16")
DTYPE_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBF16",)}

_building = threading.Lock()


class Operand(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("row_stride", ctypes.c_long),
        ("column_stride", ctypes.c_long),
        ("value_size", ctypes.c_long),
    )


def available(dtype: torch.dtype = torch.float32) -> bool:
    return library(dtype) is not None


def multiplies(dtype: torch.dtype) -> bool:
    """The kernels for bf16 have a matrix product only if they were built with instructions for it."""
    return hasattr(library(dtype), "product")


def uses_amx() -> bool:
    return hasattr(library(torch.bfloat16), "request_amx")


def call(name: str, dtype: torch.dtype, *arguments: Any) -> int:
    """Run a kernel on this thread's share of the cores. The caller answers for its tensors' shapes and dtypes."""
    kernel = getattr(library(dtype), name)
    return kernel(ctypes.c_long(torch.get_num_threads()), *map(_to_c, arguments))


def _to_c(argument: Any) -> Any:
    if isinstance(argument, int):
        return ctypes.c_long(argument)
    if isinstance(argument, float):
        return ctypes.c_float(argument)
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    return argument


def first_order(backward: Callable) -> Callable:
    """For a backward pass that autograd cannot see into. A second derivative would otherwise be zero in silence."""

    @functools.wraps(backward)
    def checked(*arguments: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "The CPU's fast operators have no second derivative. Run a forward pass that needs create_graph=True "
                "within `treadle.ops.twins.slow_twins()`."
            )
        return backward(*arguments)

    return checked


@functools.cache
def library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """The kernels for values of this dtype, or None."""
    cpu = processor.current()
    if sys.platform != "linux" or not cpu.avx2 or dtype not in DTYPE_FLAGS:
        return None
    if dtype != torch.float32 and not available(torch.float32):  # which has given the notice
        return None
    flags = (*(AVX512_FLAGS if cpu.avx512 else AVX2_FLAGS), *DTYPE_FLAGS[dtype])
    if dtype == torch.bfloat16 and cpu.avx512 and cpu.bf16:
        with suppress(OSError, subprocess.CalledProcessError):  # a compiler too old to know these instructions
            return _build_with_bf16_products(flags, cpu.amx)
    try:
        return build(*flags)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", None) or str(error)
        notice(
            f"The CPU kernels could not be built ({cause.strip().splitlines()[-1]}), so PyTorch's slower operators "
            "are used. To get them, install gcc or name a C compiler with OpenMP in $CC."
        )
        return None


def _build_with_bf16_products(flags: tuple[str, ...], has_amx: bool) -> ctypes.CDLL:
    if has_amx:
        kernels = build(*flags, *AMX_FLAGS)
        if kernels.request_amx() == 0:
            return kernels
    return build(*flags, *BF16_FLAGS)


def build(*flags: str) -> ctypes.CDLL:
    """It takes about two seconds, once on a machine."""
    command = [*shlex.split(os.environ.get("CC", "cc")), *FLAGS, *flags]
    digest = hashlib.sha256(repr((command, platform.libc_ver())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    kept = kernels_folder() / f"{digest.hexdigest()[:24]}.so"
    with _building:
        try:
            return ctypes.CDLL(str(kept))
        except OSError:  # absent or damaged
            return _compile(command, kept)


def _compile(command: list[str], kept: Path) -> ctypes.CDLL:
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=kept.parent)
    except OSError:  # the home folder is read-only, so each process builds its own
        folder = tempfile.TemporaryDirectory()
        kept = Path(folder.name) / kept.name
    with folder:
        built = Path(folder.name) / "new.so"
        sources = sorted(map(str, SOURCES.glob("*.c")))
        subprocess.run([*command, *sources, "-lm", "-o", str(built)], check=True, capture_output=True, text=True)
        loaded = ctypes.CDLL(str(built))  # first, as `treadle cache clear` may remove the kept one
        built.replace(kept)  # at once, as other ranks may be looking for it
        return loaded
