"""Mixed precision and compiling under sharding and expert parallelism, on two ranks that pass for GPUs."""

from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from treadle import collectives
from treadle.ops.kernels import Kernels
from treadle.step import Trainer

from support import families, relative_error
from support.accelerator import H100, T4, as_accelerator
from support.forking import Processes, join

pytestmark = pytest.mark.slow
SHAPE = {"seq_len": 24, "batch_rows": 4, "micro_rows": 1, "model.num_hidden_layers": 2}
SHAPE["model.shared_expert_intermediate_size"] = 40  # a size that nothing else has


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def first_step(folder, **changes):
    trainer = Trainer(families.tiny_job("moe", folder, **SHAPE, **changes))
    trainer.loss_scale.value = min(trainer.loss_scale.value, 2.0**10)
    loss = trainer.backward(0).loss
    return trainer, loss, {name: whole(grad) for name, grad in trainer.optimizer.gradients().items()}


class Traffic(TorchDispatchMode):
    """The bytes of each collective's first argument, which for these is the output."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d" and torch.is_tensor(args[0]):
            self.bytes[operator.overloadpacket.__name__] += args[0].nbytes
        return operator(*args, **(kwargs or {}))


def check_sharding(folder):
    traffic = {}
    for precision in ("fp32", "bf16"):
        trainer, _, _ = first_step(folder, precision=precision, layout={"shard": 2})
        with Traffic() as counted:
            trainer.backward(0)
        traffic[precision] = counted.bytes
    assert traffic["bf16"]["_allgather_base_"] * 2 == traffic["fp32"]["_allgather_base_"] > 0
    assert traffic["bf16"]["_reduce_scatter_base_"] == traffic["fp32"]["_reduce_scatter_base_"] > 0

    # What the forward pass stores of a block's weights must have been freed by its end.
    layer = trainer.job.model.blocks()[0]
    used, saved = {}, []
    layer.mlp.register_forward_hook(lambda *_: used.update(dict(layer.named_parameters())))
    saving = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same)
    with saving, trainer.layout.execution.passes(), trainer.layout.execution.autocast():
        trainer.layout.model_with_loss(trainer.read(0)[0])
    assert used["mlp.router.weight"].dtype == used["input_layernorm.weight"].dtype == torch.float32
    stack = used["mlp.experts.up_proj.weight"]
    assert stack.dtype == torch.bfloat16
    like_weights = [tensor for tensor in saved if tensor.shape in (stack.shape, (40, 32), (32, 40))]
    assert {tensor.ndim for tensor in like_weights} == {2, 3}
    assert sum(tensor.untyped_storage().nbytes() for tensor in like_weights) == 0


def check_sharding_on_a_cpu(folder):
    """It trains in bf16 as without shards, evaluates in fp32, and keeps no cast of a weight."""
    in_fp32 = Trainer(families.tiny_job("moe", folder, **SHAPE, precision="fp32")).evaluate(0)["eval"]["loss"]
    _, _, want = first_step(folder, precision="bf16")
    trainer, _, gradients = first_step(folder, precision="bf16", layout={"shard": 2})
    assert trainer.evaluate(0)["eval"]["loss"] == pytest.approx(in_fp32, rel=1e-7)
    assert relative_error(gradients, want) < 1e-6

    saved = []
    saving = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same)
    trainer.layout.set_training(True)
    with saving, trainer.layout.execution.passes(), trainer.layout.execution.autocast():
        trainer.layout.model_with_loss(trainer.read(0)[0])
    assert saved and not [tensor for tensor in saved if tensor.shape in ((80, 32), (32, 40))]


def check_compiled_updates(folder):
    """The compiler is left out. Under FSDP, matrices of one shape share one all-reduce, where each took three."""

    def update(compiled, **changes):
        trainer, _, _ = first_step(folder, precision="fp32", **{"optim.ns_dtype": "float32"}, **changes)
        before = {name: whole(weight).clone() for name, weight in trainer.optimizer.masters.items()}
        spy = mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)
        with Kernels(compiled_updates=compiled).active(), spy as all_reduce:
            trainer.optimizer.update(3)
        moves = {name: whole(weight) - before[name] for name, weight in trainer.optimizer.masters.items()}
        return moves, all_reduce.call_count

    want, plain_count = update(False, layout={"shard": 2})
    for layout in ({}, {"expert": 2}, {"shard": 2}):
        moves, count = update(True, layout=layout)
        assert relative_error(moves, want) < 1e-3
    assert 0 < count < plain_count / 6


def on_each_rank(folder):
    join()
    check_sharding_on_a_cpu(folder)
    check_compiled_updates(folder)
    with as_accelerator():
        _, want_loss, want = first_step(folder, precision="fp32")
        check_sharding(folder)
    cases = [
        (H100, {"layout": {"shard": 2}}),
        (T4, {"layout": {"shard": 2}}),
        (H100, {"layout": {"expert": 2}, "recompute": "keep-dispatch", "compile": True}),
    ]
    for card, changes in cases:
        with as_accelerator(card, backend="eager") as compiler:
            _, loss, gradients = first_step(folder, **changes)
        assert loss == pytest.approx(want_loss, rel=1e-3)
        assert relative_error(gradients, want) < 0.03
    code = "".join(graph.print_readable(print_output=False) for graph in compiler.graphs)
    assert "grouped_mm" in code and "scaled_dot_product_attention" in code

    with as_accelerator(T4):
        trainer = Trainer(families.tiny_job("moe", folder, **SHAPE, layout={"pipeline": 2}))
        trainer.loss_scale.value = 2.0**40
        assert trainer.step(0).overflowed
        trainer.loss_scale.value = 2.0**10
        assert trainer.step(0).loss == pytest.approx(want_loss, rel=1e-3)
        assert trainer.optimizer.updates == 1

    # Muon's directions are computed in bf16, so they lose nothing by travelling in it.
    with as_accelerator(), mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
        trainer = Trainer(families.tiny_job("moe", folder, **SHAPE))
        trainer.step(0)
    assert {call.args[1].dtype for call in all_gather.call_args_list} == {torch.bfloat16}
    weight = trainer.job.model.blocks()[0].mlp.experts.up_proj.weight.detach()
    assert torch.equal(*collectives.gather(weight))


def test_two_ranks_in_half_precision_take_the_step_of_fp32(tmp_path):
    Processes(on_each_rank, families.prepare(tmp_path), ranks=2).succeed()
