"""The accelerator path: what can be proved without one, and then its comparison with the CPU on a real GPU."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from treadle.models.parameters import specs
from treadle.objectives.model_with_loss import ModelWithLoss
from treadle.ops import attention
from treadle.ops.kernels import Kernels
from treadle.ops.twins import slow_twins
from treadle.step import Trainer

from support import families, relative_error
from support.accelerator import as_accelerator
from support.ops import draw, packed

META = torch.device("meta")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.prepare(tmp_path_factory.mktemp("families"))


def backward_on_meta(job, step):
    terms, _ = ModelWithLoss(job.model, job.objective).train()(job.stream.rows(step, 0, 1).to(META))
    sum(terms.values()).backward()


@pytest.mark.slow
@pytest.mark.parametrize("family", families.NAMES)
def test_a_step_never_waits_for_the_device(family, folder):
    """A meta tensor has no values, so reading one on the host, or a shape that depends on one, raises."""
    job = families.tiny_job(family, folder, **{"optim.offload": False})
    job.model.to(torch.bfloat16)
    trained = {name: parameter for name, parameter in job.model.named_parameters() if parameter.requires_grad}
    job.optimizer.bind(trained, specs(job.model))
    backward_on_meta(job, 0)
    assert [name for name, parameter in trained.items() if parameter.grad is None] == []
    job.optimizer.clip_gradients(2.0)
    job.optimizer.update(0)


def compile_blocks(model):
    torch.compiler.reset()
    counter = CompileCounter()
    for block in model.blocks():
        block.compile(backend=counter, fullgraph=True)  # a graph break raises
    return counter


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kinds_of_block"), [("dense", 1), ("moe", 2), ("looped", 2), ("encoder", 3)])
def test_blocks_compile_whole_and_once(family, kinds_of_block, folder):
    """The steps differ in their documents, and so in expert loads, and in their loop counts and windows."""
    job = families.tiny_job(family, folder)
    counter = compile_blocks(job.model.to(torch.bfloat16))
    for step in range(job.steps):
        backward_on_meta(job, step)
    assert 1 <= counter.frame_count <= kinds_of_block


@pytest.mark.slow
def test_flex_attention_compiles_once_as_the_window_grows(folder):
    job = families.tiny_job("encoder", folder)
    Trainer(job)
    counts = []
    batches = [job.stream.rows(step, 0, 1) for step in range(3)]
    with as_accelerator() as counter, Kernels(attention="flex").active():
        for block in job.model.blocks():
            block.forward = torch.compile(block.forward, fullgraph=True)
        for batch in batches:
            with torch.no_grad():  # on a CPU it has no backward pass
                job.model(batch)
            counts.append(counter.frame_count)
    assert len({batch.window for batch in batches}) == 3
    assert counts[0] == counts[-1] > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 70), (False, 70)])
def test_flex_attention_on_a_gpu(causal, window):
    documents = packed([[200, 3, 181], [384]]).cuda()

    def run():
        shapes = [(2, 384, heads, 64) for heads in (4, 2, 2)]
        inputs = [x.cuda().requires_grad_() for x in draw(*shapes, dtype=torch.float32)]
        result = attention.attend(*inputs, attention.Mask(documents, causal=causal, window=window))
        return result, *torch.autograd.grad(result.square().sum(), inputs)

    got = run()
    with slow_twins():
        assert max(relative_error(a.detach(), b.detach()) for a, b in zip(got, run(), strict=True)) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-3), ("bf16", 1e-1)])
@pytest.mark.parametrize("family", families.NAMES)
def test_a_gpu_step_equals_the_slow_twins_on_a_cpu(family, precision, limit, folder):
    """bf16 is compiled, as by default. Its 8 bits can also flip an expert choice, hence the wider limit."""

    def first_step(**where):
        trainer = Trainer(families.tiny_job(family, folder, **where))
        loss = trainer.backward(0).loss
        gradients = {name: grad.to("cpu", copy=True) for name, grad in trainer.optimizer.gradients().items()}
        assert trainer.step(0).finite
        return loss, gradients

    torch.compiler.reset()
    on_gpu = {"device": "cuda", "precision": precision}
    if precision == "fp32":
        on_gpu["compile"] = False
    loss, gradients = first_step(**on_gpu)
    with slow_twins():
        want_loss, want = first_step(device="cpu")
    assert loss == pytest.approx(want_loss, rel=limit / 10)
    assert relative_error(gradients, want) < limit
