"""How a rank runs the model's passes: in what precision, with which kernels, and with which blocks recomputed."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from treadle.models.base import Model
from treadle.models.precision import StepCasts, cast_down, cast_on_use, matrices
from treadle.models.shapes import kernel_shapes
from treadle.ops import device as devices
from treadle.ops.cpu import compiled, product
from treadle.ops.cpu.casts import casting_once
from treadle.ops.kernels import choose_kernels, suiting_also
from treadle.ops.trials import proven
from treadle.optim.rules import update_dtype
from treadle.parallel.blocks import wrap_blocks
from treadle.parallel.microbatch import Microbatching
from treadle.settings.run import ShapedSettings

MEMORY_ADVICE = (
    "Lower --micro-rows or --seq-len, or add --recompute all. If the weights themselves are too large, "
    "use --layout.shard, --optim.offload or an adapter (--adapter.rank)."
)


class Execution:
    def __init__(self, settings: ShapedSettings, model: Model, device: torch.device, ranks: int, trains: bool) -> None:
        devices.check_precision(device, settings.precision)
        self.settings = settings
        self.model = model
        self.device = device
        self.ranks = ranks
        self.on_accelerator = devices.is_accelerator(device)
        self.shapes = kernel_shapes(model, settings.seq_len, settings.layout.expert)
        if trains:
            self.shapes = replace(self.shapes, update_dtype=update_dtype(settings.optim, device))
        self.kernels = choose_kernels(
            device,
            devices.compute_dtype(device, settings.precision),
            self.shapes,
            attention=settings.attention,
            compile=settings.compile,
            flops=self._flops_to_compile(),
        )
        # A run on a CPU evaluates in fp32, as bf16 could round a short fine-tuning away.
        self._evaluates_in_fp32 = trains and not self.on_accelerator
        self._evaluating = False
        self._casts: StepCasts | None = None

    def _flops_to_compile(self) -> float:
        """This rank's share of the run's FLOPs, from which `choose_kernels` tells whether compiling pays."""
        settings = self.settings
        if settings.layout.schedule != "1f1b":  # the other schedules cannot run compiled blocks
            return 0.0
        tokens = (settings.steps or 0) * settings.batch_rows * settings.seq_len
        return 3 * self.model.flops(settings.seq_len).nominal * tokens / self.ranks

    def prove_kernels(self) -> None:
        """All ranks call this together, before the model takes the memory."""
        if self.on_accelerator:
            self.kernels = proven(self.kernels, self.shapes, self.device, all_ranks=self.ranks > 1)

    def admit(self, other: Model) -> None:
        """A teacher or a reference runs with the same kernels, so they must suit it too. All ranks call this."""
        shapes = kernel_shapes(other, self.settings.seq_len)
        if self.on_accelerator and shapes != kernel_shapes(self.model, self.settings.seq_len):
            suited = suiting_also(self.kernels, self.device, shapes)
            self.kernels = proven(suited, shapes, self.device, all_ranks=self.ranks > 1)

    @property
    def weights_dtype(self) -> torch.dtype:
        """Of the matrices as the model's layers get them. A CPU keeps them in fp32, in which it evaluates."""
        return self.kernels.dtype if self.on_accelerator else torch.float32

    def cast_down(self, parameters: Iterable[nn.Parameter]) -> None:
        """Hold the matrices among these in `weights_dtype`."""
        if self.on_accelerator:
            cast_down(set(parameters) & set(matrices(self.model)), self.kernels.dtype)

    def prepare(self, micro: Microbatching, shapes_vary: bool) -> None:
        """Once the model has its memory. With `shapes_vary`, each step may have microbatches of new shapes."""
        self._shapes_vary = shapes_vary
        self._forwards = [block.forward for block in self.model.blocks()]
        self.wrap_blocks(micro)

    def wrap_blocks(self, micro: Microbatching) -> None:
        """Set up casting, compiling and recomputing. It is called again if more blocks must be recomputed."""
        layout = self.settings.layout
        # FSDP casts as it gathers, and a schedule that splits the backward pass must see the weights themselves.
        may_cast = layout.shard == 1 and layout.schedule == "1f1b"
        if self.on_accelerator and may_cast and self.kernels.dtype != torch.float32:
            # With every block recomputed, memory is short, and a cast that is made on use is not stored either.
            left_out = cast_on_use(self.model.blocks()) if micro.recomputed_share == 1 else ()
            self._casts = StepCasts(self.model, self.kernels.dtype, left_out)
        wrap_blocks(
            self.model.blocks(),
            self._forwards,
            micro,
            compile=self.kernels.compile,
            expert_parallel=layout.expert > 1,
            shapes_vary=self._shapes_vary,
        )

    @contextmanager
    def passes(self, *, evaluating: bool = False, compile: bool = True) -> Iterator[None]:
        """Around all the passes of a step or an evaluation: the chosen kernels, and weights that are cast once."""
        kernels = self.kernels if compile else self.kernels.without_compiler()
        before = self._evaluating
        self._evaluating = evaluating
        try:
            with self.explaining_memory(), kernels.active(), self._casting():
                yield
        finally:
            self._evaluating = before

    def _casting(self) -> AbstractContextManager:
        if self._casts is not None:
            return self._casts.in_place()
        # A CPU's products join the weights as they cast them. Under FSDP the copies would add up to the whole model.
        if not self.on_accelerator and self.settings.layout.shard == 1:
            return casting_once()
        return nullcontext()

    def autocast(self) -> AbstractContextManager:
        """Around a forward pass."""
        if self._evaluating and self._evaluates_in_fp32:
            return nullcontext()
        return self.kernels.autocast(self.device)

    def dtype(self, evaluating: bool) -> torch.dtype:
        return torch.float32 if evaluating and self._evaluates_in_fp32 else self.kernels.dtype

    def explaining_memory(self) -> AbstractContextManager[None]:
        return devices.explaining_memory(MEMORY_ADVICE)

    def describe(self) -> str:
        if self.on_accelerator or self.kernels.compile:
            offloading = ", optimizer offloaded to the CPU" if self.settings.optim.offload else ""
            return self.kernels.describe(self.shapes) + offloading
        precision = devices.precision_of(self.kernels.dtype)
        operators = "treadle's CPU kernels" if compiled.available() else "PyTorch's operators"
        return f"{precision}, {operators}, matrix products by {product.describe(self.kernels.dtype)}"

    def record(self, micro: Microbatching) -> dict[str, Any]:
        """For record.json."""
        recomputed = round(micro.recomputed_share * len(self.model.blocks()))
        record = self.kernels.record(self.shapes) | {"micro_rows": micro.rows, "recomputed_blocks": recomputed}
        record["offload"] = bool(self.settings.optim.offload)
        if not self.on_accelerator:
            record |= {"cpu_kernels": compiled.available(), "products": product.describe(self.kernels.dtype)}
        return record
