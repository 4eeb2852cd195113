"""The one decision about kernels: which ones a run uses. Operators read it through `current()`."""

import functools
import importlib.util
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from treadle.errors import RunFailed
from treadle.ops import device as devices
from treadle.ops.twins import slow

COMPILING_PAYS_FLOPS = 5e15
"""A rank's share of a run. Less takes about a minute on a modern GPU, and compiling takes about as long."""
RECOMPILE_LIMIT = 64
"""PyTorch allows 8 graphs a function. An encoder has 3 kinds of block, each with 2 masks, in training and not."""
FLEX_MIN_LENGTH = 128
"""For fewer queries the compiler takes its decoding kernel, which cannot be built for most groupings of heads."""
FLEX_HEAD_SIZES = range(16, 257, 16)
FLEX_WIDE_HEAD_BYTES = 160 * 2**10
"""The shared memory that flex attention needs for heads above 128. Consumer cards have 99 KiB."""
GROUPED_GENERATIONS = (9, 10)
"""Hopper and Blackwell. On other cards PyTorch's grouped product waits for the device at each call."""
GROUPED_MAX_EXPERTS = 1023


@dataclass(frozen=True)
class Shapes:
    """What the choice of kernels needs to know of a model and its batches. 0 means unknown, or none."""

    seq_len: int = 0
    heads: int = 0
    key_heads: int = 0
    head_size: int = 0
    causal: bool = True
    experts: int = 0
    """Routed experts in a layer, on one rank."""
    width: int = 0
    expert_width: int = 0
    compilable: bool = True
    """False if the blocks see new shapes all the time, so that compiling would never end."""
    update_dtype: torch.dtype | None = None
    """The dtype of the directions that Muon, MuonH or AdamH finds, if one of them runs on the device."""


@dataclass(frozen=True)
class Kernels:
    """The defaults are the plain path, which needs no compiler."""

    dtype: torch.dtype = torch.float32
    compile: bool = False
    """The blocks and the loss."""
    attention: Literal["flex", "sdpa", "math"] = "sdpa"
    """For packed rows. Whole rows take SDPA, unless this is `math`."""
    flash: bool = False
    """SDPA has its flash kernel, which is the only fused one that takes grouped heads as they are."""
    experts: Literal["grouped", "sorted"] = "grouped"
    cpu_attention: bool = True
    """A CPU may take its own attention kernel, where it has that."""
    compiled_updates: bool = False
    """The optimizer's passes over the weights, in `ops/updates.py`."""

    def without_compiler(self) -> "Kernels":
        attention = "sdpa" if self.attention == "flex" else self.attention
        return replace(self, compile=False, attention=attention, compiled_updates=False)

    def record(self, shapes: Shapes) -> dict[str, Any]:
        record = {"precision": devices.precision_of(self.dtype), "compile": self.compile, "attention": self.attention}
        if shapes.experts:
            record["experts"] = self.experts
        if self.compiled_updates:
            record["compiled_updates"] = True
        return record

    def describe(self, shapes: Shapes) -> str:
        attention = {
            "flex": "flex attention for packed sequences and SDPA for the others",
            "sdpa": "SDPA attention",
            "math": "unfused attention",
        }
        parts = [devices.precision_of(self.dtype), attention[self.attention]]
        if shapes.experts:
            parts.append(f"{self.experts} experts")
        parts.append("compiled" if self.compile else "not compiled")
        if self.compiled_updates:
            parts.append("compiled optimizer")
        return ", ".join(parts)

    def autocast(self, device: torch.device) -> AbstractContextManager:
        """Around a forward pass, and never around a backward pass."""
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(device.type, self.dtype)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Operators use these kernels in this block. It must hold the backward pass too, which may recompute."""
        global _current
        before = _current
        _current = self  # not a context variable, which the threads of a backward pass would not see
        try:
            with _compiler_settings() if self.compile else nullcontext():
                yield
        finally:
            _current = before


_current = Kernels()


def current() -> Kernels:
    return _current


def choose_kernels(
    device: torch.device,
    dtype: torch.dtype,
    shapes: Shapes,
    *,
    attention: str = "auto",
    compile: bool | None = None,
    flops: float = 0.0,
) -> Kernels:
    """`attention` and `compile` are the user's settings, and `flops` is this rank's share of the run."""
    card = devices.card(device)
    if card is None:
        return Kernels(
            dtype,
            compile=bool(compile),
            experts="sorted" if devices.is_accelerator(device) else "grouped",
            cpu_attention=attention != "plain",
        )

    if compile is None:
        pays = flops >= COMPILING_PAYS_FLOPS and shapes.compilable
        compile = pays and attention != "plain" and card.generation >= 7 and has_triton()
    # Before Ampere, Triton uses no tensor cores. In fp32, flex attention overflows most cards' shared memory.
    modern = card.generation >= 8 and dtype != torch.float32
    flex = compile and attention != "plain" and modern and _flex_fits(card, shapes)
    has_grouped = card.generation in GROUPED_GENERATIONS and dtype == torch.bfloat16
    grouped = has_grouped and shapes.experts <= GROUPED_MAX_EXPERTS
    return Kernels(
        dtype,
        compile=compile,
        attention="flex" if flex else "sdpa",
        flash=modern and _flash_fits(card, shapes),
        experts="grouped" if grouped else "sorted",
        compiled_updates=compile and shapes.update_dtype is not None,
    )


def suiting_also(kernels: Kernels, device: torch.device, shapes: Shapes) -> Kernels:
    """These kernels, without any that a second model with these shapes could not use."""
    its_own = choose_kernels(device, kernels.dtype, shapes, compile=kernels.compile)
    if kernels.attention == "flex":
        kernels = replace(kernels, attention=its_own.attention)
    if kernels.experts == "grouped":
        kernels = replace(kernels, experts=its_own.experts)
    return replace(kernels, flash=kernels.flash and its_own.flash)


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _flex_fits(card: devices.Card, shapes: Shapes) -> bool:
    if shapes.seq_len < FLEX_MIN_LENGTH or shapes.head_size not in FLEX_HEAD_SIZES:
        return False
    return shapes.head_size <= 128 or card.shared_memory >= FLEX_WIDE_HEAD_BYTES


def _flash_fits(card: devices.Card, shapes: Shapes) -> bool:
    largest_head = 256 if card.shared_memory >= FLEX_WIDE_HEAD_BYTES else 192  # its backward pass has this limit
    return card.has_flash and 0 < shapes.head_size <= largest_head


def compiled(function: Callable, **options: Any) -> Callable:
    """`function`, compiled whenever the current kernels say so. `options` are those of `torch.compile`."""

    @functools.cache
    def fast() -> Callable:
        return torch.compile(function, **options)

    def call(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or not _current.compile or slow():
            return function(*arguments, **keywords)
        return fast()(*arguments, **keywords)

    return call


@functools.cache
def compiled_operator(function: Callable, **options: Any) -> Callable:
    """`compiled`, once in a process. It is for plain functions: the cache would keep a model's method alive."""
    return compiled(function, **options)


def axes_vary(tensor: torch.Tensor, *axes: int) -> None:
    """Have the compiler make one graph for any length of these axes."""
    if _current.compile:
        for axis in axes:
            torch._dynamo.maybe_mark_dynamic(tensor, axis)


def rows_vary(*tensors: torch.Tensor) -> None:
    for tensor in tensors:
        axes_vary(tensor, 0)


class CompileFailed(RunFailed):
    def __init__(self, error: Exception) -> None:
        self.cause = short_cause(error)
        super().__init__(f"Compiling failed ({self.cause}). Run the same command with --no-compile.")


def short_cause(error: Exception) -> str:
    """One line on the error, or on the one that the compiler has wrapped in it."""
    cause = getattr(error, "inner_exception", error)
    text = str(cause).strip().partition("\n")[0]
    return f"{type(cause).__name__}: {text[:200]}"


@contextmanager
def _compiler_settings() -> Iterator[None]:
    """Configures the compiler for this block, and turns its errors into `CompileFailed`."""
    import torch._dynamo  # slow to import
    import torch._functorch.config

    with (
        torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT),
        # Otherwise a compiled backward pass runs under autocast, and gives an fp32 router bf16 gradients.
        torch._functorch.config.patch(backward_pass_autocast="off"),
    ):
        try:
            yield
        except Exception as error:
            # The compiler's own assertions come through as they are, and only their traceback gives them away.
            frames = traceback.extract_tb(error.__traceback__)
            while_compiling = any(frame.filename == torch._dynamo.convert_frame.__file__ for frame in frames)
            if while_compiling or isinstance(error, torch._dynamo.exc.TorchDynamoException):
                raise CompileFailed(error) from error
            raise
