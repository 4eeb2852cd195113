"""The layout in which a rank holds a part of each layer: some of its experts, some rows of its weights, or both.

FSDP sums gradients over the shards. `all_reduce.py` sums them over whatever replicas there are, once a step.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from treadle import collectives
from treadle.batch import Batch
from treadle.data.stream import Rows
from treadle.errors import SettingsError, notice
from treadle.models.base import Model
from treadle.models.moe.model import Experts
from treadle.models.parameters import specs
from treadle.models.placing import starting_values, swap_values
from treadle.models.weights import LazyStateDict, model_tensors
from treadle.ops.cpu.allocator import return_freed_memory
from treadle.parallel.experts import Dispatch
from treadle.parallel.gathering import gathered, without_weights
from treadle.parallel.grid import AXES
from treadle.parallel.layout import Layout
from treadle.parallel.microbatch import Read

T = TypeVar("T")
Roots = Sequence[tuple[nn.Module, Sequence[nn.Module]]]


class Sharded(Layout):
    def roots(self) -> Roots:
        """The modules that this rank calls, each with its blocks."""
        return [(self.model_with_loss, self.model.blocks())]

    def form_groups(self) -> None:
        self.mesh = init_device_mesh(self.device.type, self.grid.shape, mesh_dim_names=AXES)
        self.peers = self._group_along("replica", "shard", "expert") or self.mesh.get_group("replica")
        self._other_stages = self._group_along("pipeline")
        copies = self._group_along("replica", "expert")
        expert_copies = self._group_along("replica")
        collectives.set_groups(collectives.ProcessGroups(self._other_stages, copies, expert_copies))

    def allocate(self, weights: LazyStateDict) -> None:
        """A block at a time is filled and at once cut down to this rank's part, so the whole model never exists."""
        self._unsharded = without_weights(self.model, self.execution.weights_dtype)
        self._allocate(self.model, weights, self.roots(), divide_experts=self.settings.layout.expert > 1)

    def allocate_frozen(self, model: Model, weights: LazyStateDict) -> None:
        """It is a root of its own, whose embedding and head stay gathered after a forward pass."""
        self._allocate(model, weights, [(model, model.blocks())], divide_experts=False)

    def _allocate(self, model: Model, weights: LazyStateDict, roots: Roots, divide_experts: bool) -> None:
        layout = self.settings.layout
        parameter_specs = specs(model)
        whole = replace(self.grid, model=model).never_sharded()
        if layout.shard > 1:
            return_freed_memory()
            _warn_of_old_fsdp()
        unfilled = {tensor: name for name, tensor in model_tensors(model).items()}

        def starting_rows(tensor: Tensor, rows: slice = slice(None)) -> Tensor:
            """These rows of the tensor's starting values, on the device. The tensor then counts as filled."""
            name = unfilled.pop(tensor)
            born_with_values = not tensor.is_meta and name not in weights
            source = {name: tensor.detach} if born_with_values else weights
            values = starting_values(name, tensor.shape, parameter_specs.get(name), source, self.settings.seed, rows)
            return values.to(self.device, tensor.dtype, copy=True, memory_format=torch.contiguous_format)

        def fill(tensors: Iterable[Tensor]) -> None:
            for tensor in tensors:
                if tensor in unfilled:
                    swap_values(tensor, starting_rows(tensor))

        fill(model.buffers())  # of all layers: they are small, and `after_step` may then treat all ranks alike
        for root, blocks in roots:
            for unit in (*blocks, root):
                if divide_experts and unit is not root:
                    for module in unit.modules():
                        if isinstance(module, Experts):
                            self._divide_experts(module, starting_rows)
                fill(unit.parameters())
                if layout.shard > 1:
                    self._shard(unit, whole)
        for tensor in unfilled:  # other stages' layers
            swap_values(tensor, torch.empty_like(tensor, device="meta"))
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):  # those that are not stored
                setattr(module, name, buffer.to(self.device))

    def _group_along(self, *axes: str) -> collectives.Group:
        """The ranks that differ from this one only along these axes; None if there are no others."""
        chosen = [AXES.index(axis) for axis in axes]
        size = math.prod(self.grid.shape[axis] for axis in chosen)
        if size == 1:
            return None
        if size == self.ranks:
            return dist.group.WORLD
        ranks = torch.arange(self.ranks).view(self.grid.shape)
        last_axes = list(range(-len(axes), 0))
        members = ranks.movedim(chosen, last_axes).reshape(-1, size)  # a row for each group
        own_group, _ = dist.new_subgroups_by_enumeration(members.tolist())
        return own_group

    def _divide_experts(self, experts: Experts, starting_rows: Callable[[Tensor, slice], Tensor]) -> None:
        """Give this rank only its own experts, and have tokens sent to the ranks that hold theirs."""
        mesh = self.mesh["expert"]
        dispatch = Dispatch(experts, mesh.get_group(), self.settings.layout.transport)
        own = slice(dispatch.first, dispatch.first + dispatch.count)
        for module in experts.modules():
            for name, stack in list(module.named_parameters(recurse=False)):
                part = DTensor.from_local(starting_rows(stack, own), mesh, [Shard(0)], run_check=False)
                module.register_parameter(name, nn.Parameter(part, stack.requires_grad))
        experts.forward = dispatch  # type: ignore[method-assign]

    def _shard(self, unit: nn.Module, whole: set[nn.Parameter]) -> None:
        # A pipeline would gather a layer again for each microbatch, so it keeps its stages whole for the step.
        reshard = False if self.settings.layout.pipeline > 1 else None
        policy = MixedPrecisionPolicy()
        dtype = self.execution.weights_dtype
        if dtype != torch.float32:
            # Gathered in the compute dtype, a weight needs no cast, which autograd would store and FSDP could not free.
            # Inputs are left as they are, or rotary angles would be rounded.
            policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        mesh = self.mesh["shard"]
        sharded = fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, mp_policy=policy, ignored_params=whole)
        sharded.set_gradient_divide_factor(1.0)  # each term is already divided by its global count
        sharded.set_force_sum_reduction_for_comms(True)
        if hasattr(sharded, "set_reduce_scatter_unused_params"):
            sharded.set_reduce_scatter_unused_params(True)

    def cut(self, read: Read, size: int, indivisible: bool) -> Iterable[Batch]:
        """Peers gather weights and trade tokens in each pass, so all run as many as the busiest."""
        _, most_rows = self.grid.rows(size, 0)
        count = most_rows if indivisible else math.ceil(most_rows / self.micro.rows)
        own = self.micro.cut(read, *self.grid.rows(size, self.rank), indivisible)
        blanks = (self.blank(read, size, indivisible) for _ in range(count))
        return itertools.islice(itertools.chain(own, blanks), count)

    def in_step_with_peers(self, batches: list[Batch]) -> list[Batch]:
        most = max(collectives.gather(len(batches), self.peers))
        return batches + [batches[-1].blank()] * (most - len(batches))

    def apply(self, function: Callable[[Batch], T], batches: Iterable[Batch], evaluating: bool = False) -> list[T]:
        results = super().apply(function, batches, evaluating)
        self.reshard()
        return results

    def measure(self, rows: Rows, adjust: Callable[[Batch], Batch] = lambda batch: batch) -> dict[str, Tensor]:
        sums = super().measure(rows, adjust)
        self.reshard()
        return sums

    def whole_model(self) -> AbstractContextManager[Model]:
        self.inference_memory()  # refuses a model that does not fit
        self.reshard()
        return gathered(self._unsharded, self.tensors(), self._other_stages, self.device)

    def inference_memory(self) -> int:
        whole = sum(parameter.nbytes for parameter in self._unsharded.parameters())
        spare = super().inference_memory()
        if whole > spare:
            raise SettingsError(
                f"To generate, each rank holds the whole model, which takes {whole / 2**30:.1f} GiB, and training "
                f"leaves {spare / 2**30:.1f} GiB. Use more ranks or --optim.offload, or evaluate the saved checkpoints."
            )
        return spare - whole

    def reshard(self) -> None:
        """Weights that stay gathered after a forward pass would go stale when the shards change, as under an EMA."""
        for root, blocks in self.roots():
            for unit in (*blocks, root):
                if isinstance(unit, FSDPModule):
                    unit.reshard()


def _warn_of_old_fsdp() -> None:
    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        notice(
            f"Under torch {torch.__version__}, sharding needs every rank to use the same parameters in each "
            "microbatch. treadle's own models do. If yours does not, upgrade to torch 2.13."
        )
