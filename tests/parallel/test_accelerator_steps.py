"""Whole steps and runs through an accelerator's branches, on a CPU that passes for one."""

import json
import threading
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from treadle import loop
from treadle.errors import SettingsError
from treadle.models.decoder.model import Decoder
from treadle.models.precision import StepCasts
from treadle.ops.kernels import CompileFailed, Kernels, compiled
from treadle.ops.twins import slow_twins
from treadle.optim import loss_scale
from treadle.parallel.microbatch import choose_microbatching
from treadle.step import Trainer

from support import assert_identical, attempt, families, job, logged, relative_error, weights
from support.accelerator import A100, H100, T4, as_accelerator


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.prepare(tmp_path_factory.mktemp("families"))


def first_step(family, folder, **changes):
    trainer = Trainer(families.tiny_job(family, folder, **changes))
    if trainer.loss_scale.enabled:
        trainer.loss_scale.value = 2.0**10  # a run finds such a scale within its first steps
    result = trainer.backward(0)
    return trainer, result.loss, {name: grad.clone() for name, grad in trainer.optimizer.gradients().items()}


@pytest.mark.parametrize("family", families.NAMES)
def test_each_card_takes_the_step_of_the_slow_twins(family, folder):
    with slow_twins():
        _, want_loss, want = first_step(family, folder, precision="fp32")
    for card, precision, limit in ((A100, "fp32", 1e-4), (H100, None, 1e-1), (T4, None, 2e-2)):
        with as_accelerator(card):
            _, loss, gradients = first_step(family, folder, precision=precision)
        assert loss == pytest.approx(want_loss, rel=limit / 10)
        assert relative_error(gradients, want) < limit
        assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}


def train(folder, out, *flags):
    common = ("--data", folder / "docs", "--tokenizer", "bytes", "--seq-len", 32, "--batch-rows", 8, "--log-every", 1)
    return attempt("train", "quick", *common, "--eval-rows", 4, "--out", out, *flags)


def execution(out):
    return json.loads((out / "record.json").read_text())["execution"]


def test_weights_are_cast_once_a_step_and_are_themselves_again_after_it(folder):
    with as_accelerator():
        trainer = Trainer(families.tiny_job("looped", folder, micro_rows=1))
        layer = trainer.job.model.blocks()[1].mlp.up_proj
        seen = []
        layer.register_forward_hook(lambda module, *_: seen.append(module.weight))
        trainer.step(0)
    assert len(seen) >= 2
    assert all(weight is seen[0] for weight in seen)
    assert seen[0].dtype == torch.bfloat16
    assert isinstance(layer.weight, torch.nn.Parameter) and layer.weight.grad.dtype == torch.float32


class Products(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.overloadpacket.__name__ in ("mm", "addmm", "_grouped_mm")
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(("family", "saved"), [("dense", 3), ("looped", 4), ("encoder", 2), ("moe", 4)])
def test_projections_of_one_input_are_one_product(family, saved, folder, monkeypatch):
    """`saved` is the number of products that each pass through a block is spared, and its backward pass twice."""

    def products():
        trainer = Trainer(families.tiny_job(family, folder))
        passes = []
        for block in trainer.job.model.blocks():
            block.register_forward_hook(lambda block, *_: passes.append(block))
        with Products() as counter:
            trainer.backward(0)
        return counter.count, len(passes), trainer.optimizer.gradients()

    with as_accelerator():
        joined, passes, gradients = products()
        monkeypatch.setattr(StepCasts, "_join", lambda _: {})
        apart, _, want = products()
    assert apart - joined == 3 * saved * passes
    assert relative_error(gradients, want) < 2e-2


@pytest.mark.parametrize(("card", "dtype"), [(H100, torch.bfloat16), (T4, torch.float32)])
def test_the_residual_stream_is_in_bf16_but_never_in_fp16(card, dtype, folder):
    dtypes = set()
    for family in ("dense", "moe", "encoder", "lora"):
        with as_accelerator(card):
            trainer = Trainer(families.tiny_job(family, folder))
            trainer.job.model.blocks()[-1].register_forward_pre_hook(lambda _, inputs: dtypes.add(inputs[0].dtype))
            trainer.backward(0)
    assert dtypes == {dtype}


def test_a_writer_offloads_only_what_would_take_most_of_the_card(folder):
    def offloads(memory, **changes):
        with as_accelerator(memory=memory):
            trainer = Trainer(families.tiny_job("writer", folder, seq_len=128, **changes))
        recorded = trainer.layout.execution.record(trainer.layout.micro)["offload"]
        assert recorded == bool(trainer.optimizer.host_gradients)
        return recorded

    built = families.tiny_job("writer", folder)
    trained = sum(parameter.numel() for parameter in built.model.parameters() if parameter.requires_grad)
    assert not Trainer(built).optimizer.host_gradients  # a CPU has nowhere to offload to
    assert not offloads(2**33)
    assert offloads(2**33, **{"optim.offload": True})
    assert offloads(2 * 16 * trained)
    assert not offloads(2 * 16 * trained, **{"optim.offload": False})


def test_the_next_step_is_read_ahead_in_a_thread(folder):
    with as_accelerator():
        trainer = Trainer(families.tiny_job("dense", folder))
        threads = {}
        rows = trainer.job.stream.rows

        def noting(step, *span):
            threads[step] = threading.current_thread()
            return rows(step, *span)

        trainer.job.stream.rows = noting
        trainer.step(0)
        trainer.step(1)
    assert threads[0] is threading.current_thread() is not threads[1]


def test_microbatches_are_equal_and_blank_rows_change_nothing(folder):
    sizes = {"batch_rows": 7, "micro_rows": 5, "seq_len": 32, "precision": "fp32"}
    plain, want_loss, want = first_step("dense", folder, **sizes)
    with as_accelerator(backend="eager") as compiler:
        trainer, loss, gradients = first_step("dense", folder, compile=True, **sizes)
        graphs = compiler.frame_count
        assert [len(batch) for batch in trainer.read(0)] == [4, 4]
        evaluated = trainer.evaluate(0)["eval"]
    assert compiler.frame_count - graphs <= 2  # for whole rows and for packed rows
    assert loss == pytest.approx(want_loss, rel=1e-5)
    assert relative_error(gradients, want) < 1e-4
    assert evaluated["loss"] == pytest.approx(plain.evaluate(0)["eval"]["loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("card", [H100, T4])
def test_recomputed_experts_compile_whole_and_give_the_eager_step(card, folder):
    options = {"seq_len": 32, "model.num_hidden_layers": 1}
    with as_accelerator(card) as compiler:
        _, want_loss, want = first_step("moe", folder, **options)
        counters.clear()
        _, loss, gradients = first_step("moe", folder, compile=True, recompute="all", **options)
    assert compiler.frame_count and not counters["graph_break"]
    assert loss == pytest.approx(want_loss, rel=1e-3)
    assert relative_error(gradients, want) < 1e-2


@pytest.mark.slow
def test_an_encoder_with_a_growing_window_and_evaluations_compiles_a_few_times(folder, tmp_path):
    """It has the most kinds of block. `make gpu-check` counts the graphs of every family."""
    job = families.tiny_job(
        "encoder", folder, compile=True, attention="plain", batch_rows=5, micro_rows=3, eval_every=2
    )
    with as_accelerator(backend="eager") as compiler:
        loop.train(job, tmp_path)
    assert compiler.frame_count <= 3 * 2 + 2 + 6  # three kinds, training and evaluating; the loss; the optimizer


def test_only_some_blocks_are_recomputed(folder):
    _, _, want = first_step("dense", folder)
    trainer = Trainer(families.tiny_job("dense", folder, recompute_blocks=2, micro_rows=2))
    calls = Counter()
    for number, block in enumerate(trainer.job.model.blocks()):
        block.input_layernorm.register_forward_hook(lambda *_, number=number: calls.update([number]))
    trainer.backward(0)
    assert sorted(calls.values()) == [1, 2, 2]
    assert relative_error(trainer.optimizer.gradients(), want) < 1e-5
    with pytest.raises(SettingsError, match="the model has 3"):
        Trainer(families.tiny_job("dense", folder, recompute_blocks=4))


def test_an_accelerator_recomputes_as_few_blocks_as_fit_and_mps_counts_its_attention():
    built = job("dense", seq_len=2048, batch_rows=192)
    row = 2 * built.model.activation_size() * 2048

    def chosen(rows, device="cuda"):
        settings = replace(built.settings, precision="bf16")
        memory = (rows * row + 2 * built.model.parameter_count()) / 0.7  # with the step's cast of the weights
        return choose_microbatching(built.model, settings, torch.device(device), int(memory), 0)

    assert [round(chosen(rows).recomputed_share * 24) for rows in (1.01, 0.8, 0.5, 0.15)] == [0, 7, 15, 24]
    assert chosen(58.5).rows == 48
    assert chosen(58.5, "mps").rows <= 16


def test_overflows_skip_updates_and_the_scale_survives_a_resume(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(loss_scale, "FIRST", 2.0**21)
    monkeypatch.setattr(loss_scale, "GROWTH_STEPS", 3)
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    with as_accelerator(T4):
        result = train(folder, whole, "--steps", 12)
        train(folder, stopped, "--steps", 12, "--stop-after", 7)
        train(folder, stopped, "--steps", 12)
        never_updated = train(folder, tmp_path / "short", "--steps", 1)
    assert result.status == 0 and "overflowed fp16" in result.err
    scales = list(logged(whole, "loss_scale").values())
    ratios = [after / before for before, after in pairwise(scales)]
    assert {0.5, 1, 2} == set(ratios)
    assert [step for step, ratio in enumerate(ratios, 1) if ratio < 1] == [
        s for s in logged(whole, "skipped") if s < 12
    ]
    assert logged(whole)[12] < logged(whole)[1]
    assert_identical(weights(stopped), weights(whole))
    assert never_updated.status == 1 and "nothing was trained" in never_updated.err


def run_out_of_memory(monkeypatch, when):
    forward = Decoder.forward

    def limited(model, batch, *others):
        if model.training and when(model, batch):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return forward(model, batch, *others)

    monkeypatch.setattr(Decoder, "forward", limited)


def test_a_first_step_out_of_memory_halves_the_microbatch(folder, tmp_path, monkeypatch):
    with as_accelerator():
        train(folder, tmp_path / "given", "--steps", 3, "--micro-rows", 2)
        run_out_of_memory(monkeypatch, lambda _, batch: len(batch) > 2)
        result = train(folder, tmp_path / "halved", "--steps", 3)
        fixed = train(folder, tmp_path / "fixed", "--steps", 3, "--micro-rows", 4)
    assert "Kernels: bf16, SDPA attention, not compiled." in result.err
    assert "Trying again with --micro-rows 4" in result.err
    assert execution(tmp_path / "halved")["micro_rows"] == 2
    assert_identical(weights(tmp_path / "halved"), weights(tmp_path / "given"))
    assert fixed.status == 1 and "ran out of memory. Lower --micro-rows" in fixed.err


def test_one_row_out_of_memory_is_recomputed_and_then_given_up(folder, tmp_path, monkeypatch):
    run_out_of_memory(monkeypatch, lambda *_: True)
    with as_accelerator():
        result = train(folder, tmp_path, "--steps", 3)
    assert result.status == 1
    assert result.err.index("with --micro-rows 1") < result.err.index("with --recompute all")
    assert "--layout.shard" in result.err


@pytest.mark.parametrize("training", [True, False], ids=["in a step", "in an evaluation"])
def test_blocks_that_do_not_compile_run_eagerly(training, folder, tmp_path):
    def only_the_loss(graph, _):
        if "linear" in graph.code and torch.is_grad_enabled() == training:
            raise RuntimeError("no valid choices")
        return graph.forward

    with as_accelerator(backend=only_the_loss):
        result = train(folder, tmp_path, "--steps", 2, "--compile")
    assert result.status == 0
    assert "Compiling the blocks failed (RuntimeError: no valid choices)" in result.err
    assert execution(tmp_path)["compile"] is False


def test_an_assertion_inside_the_compiler_counts_as_a_failure_to_compile(monkeypatch):
    def fail(*_):
        raise AssertionError

    monkeypatch.setattr("torch._dynamo.side_effects.SideEffects.codegen_save_tempvars", fail)
    with as_accelerator(backend="eager"), pytest.raises(CompileFailed), Kernels(compile=True).active():
        compiled(lambda x: x + 1)(torch.ones(2))


def test_a_run_in_bf16_on_a_cpu_evaluates_in_fp32(folder):
    results = [Trainer(families.tiny_job("lora", folder, precision=name)).evaluate(0) for name in ("bf16", "fp32")]
    assert results[0]["eval"]["loss"] == pytest.approx(results[1]["eval"]["loss"], rel=1e-7)
