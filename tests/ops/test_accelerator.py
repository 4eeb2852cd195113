"""What meta tensors show of the accelerator path: no waiting for the device, and no new graphs."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from treadle.models.parameters import specs
from treadle.objectives.model_with_loss import ModelWithLoss
from treadle.ops.kernels import Kernels
from treadle.step import Trainer

from support import families
from support.accelerator import as_accelerator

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
