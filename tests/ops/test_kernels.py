"""The choice of kernels, their trial, and the accelerator's side of each operator."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from treadle.batch import Batch, host_copy
from treadle.errors import SettingsError
from treadle.ops import attention, device, kernels, loss, trials, updates
from treadle.ops.kernels import Kernels, Shapes, choose_kernels

from support.accelerator import A100, H100, RTX_4090, T4, as_accelerator

CPU = torch.device("cpu")
META = torch.device("meta")
LLAMA = Shapes(seq_len=2048, heads=8, key_heads=2, head_size=128)
SMALL = Shapes(seq_len=32, heads=4, key_heads=2, head_size=16, experts=4, width=32, expert_width=16)
LONG_RUN = 1e18


@pytest.mark.parametrize(
    ("card", "shapes", "options", "want"),
    [
        (H100, {}, {}, "bf16 compiled flex grouped"),
        (A100, {"head_size": 256}, {}, "bf16 compiled flex sorted"),
        (RTX_4090, {}, {}, "bf16 compiled flex sorted"),
        (RTX_4090, {"head_size": 256}, {}, "bf16 compiled sdpa sorted"),
        (RTX_4090, {}, {"precision": "fp32"}, "fp32 compiled sdpa sorted"),
        (T4, {}, {}, "fp16 compiled sdpa sorted"),
        (device.Card(6, 49_152), {}, {}, "fp32 eager sdpa sorted"),
        (H100, {"seq_len": 100}, {}, "bf16 compiled sdpa grouped"),
        (H100, {"experts": 1024}, {}, "bf16 compiled flex sorted"),
        (H100, {"compilable": False}, {}, "bf16 eager sdpa grouped"),
        (H100, {}, {"flops": 1e12}, "bf16 eager sdpa grouped"),
        (H100, {}, {"compile": False}, "bf16 eager sdpa grouped"),
        (H100, {}, {"attention": "plain"}, "bf16 eager sdpa grouped"),
        (H100, {}, {"attention": "plain", "compile": True}, "bf16 compiled sdpa grouped"),
        (H100, {}, {"triton": False}, "bf16 eager sdpa grouped"),
    ],
)
def test_the_choice(card, shapes, options, want):
    options = {"flops": LONG_RUN, "triton": True, "precision": None} | options
    with as_accelerator(card), mock.patch.object(kernels, "has_triton", return_value=options.pop("triton")):
        dtype = device.compute_dtype(CPU, options.pop("precision"))
        chosen = choose_kernels(CPU, dtype, replace(LLAMA, **shapes), **options)
    mode = "compiled" if chosen.compile else "eager"
    assert f"{chosen.record(LLAMA)['precision']} {mode} {chosen.attention} {chosen.experts}" == want


def test_a_mac_takes_its_cpu_and_ranks_need_a_gpu_each(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.delenv(device.DEFAULT_DEVICE, raising=False)
    assert device.find(None, 2) == CPU
    assert device.find("mps").type == "mps"
    with pytest.raises(SettingsError, match="--device cpu"):
        device.find("mps", 2)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert device.find() == torch.device("cuda", 0)
    with pytest.raises(SettingsError, match=r"--ranks 1.*--device cpu"):
        device.find(None, 2)
    monkeypatch.setenv(device.DEFAULT_DEVICE, "cpu")
    assert device.find(None, 2) == CPU


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sound_kernels_pass_their_trial(dtype, capsys):
    chosen = Kernels(dtype, compile=True, flash=True, compiled_updates=dtype == torch.bfloat16)
    with as_accelerator(backend="eager"):
        assert trials.proven(chosen, replace(SMALL, update_dtype=dtype), CPU) == chosen
    assert capsys.readouterr().err == ""


def broken(*_, **__):
    raise RuntimeError("out of resources: shared memory")


def with_wrong_gradient(function):
    def wrong(*arguments, **options):
        result = function(*arguments, **options)
        return 2 * result - result.detach()

    return wrong


@pytest.mark.parametrize(
    ("owner", "name", "fault", "becomes", "said"),
    [
        (attention, "flex", lambda _: broken, {"attention": "sdpa"}, "Flex attention failed"),
        (F, "scaled_dot_product_attention", with_wrong_gradient, {"attention": "math"}, "SDPA failed"),
        (F, "grouped_mm", lambda real: lambda *a, **k: real(*a, **k) * torch.nan, {"experts": "sorted"}, "grouped"),
        (torch, "compile", lambda _: broken, {"compile": False, "attention": "sdpa"}, "nothing is compiled"),
    ],
)
def test_a_kernel_that_fails_or_disagrees_gives_way(owner, name, fault, becomes, said, capsys):
    chosen = Kernels(torch.bfloat16, compile=True, attention="flex" if name in ("flex", "compile") else "sdpa")
    with as_accelerator(backend="eager"), mock.patch.object(owner, name, fault(getattr(owner, name))):
        proven = trials.proven(chosen, replace(SMALL, seq_len=128), CPU)
    assert proven == replace(chosen, **becomes)
    assert said in capsys.readouterr().err


@pytest.mark.parametrize("fault", [broken, lambda *_: None], ids=["fails", "does not move"])
def test_a_compiled_optimizer_that_fails_or_disagrees_gives_way(fault, monkeypatch, capsys):
    monkeypatch.setattr(updates, "_move_on_sphere", fault)
    chosen = Kernels(torch.bfloat16, compiled_updates=True)
    with as_accelerator():
        proven = trials.proven(chosen, Shapes(update_dtype=torch.bfloat16), CPU)
    assert proven == replace(chosen, compiled_updates=False)
    assert "the optimizer runs uncompiled" in capsys.readouterr().err


def test_fp32_on_a_gpu_turns_off_tf32_that_an_image_has_turned_on(request, capsys):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    torch.backends.cuda.matmul.allow_tf32 = True
    with as_accelerator():
        device.choose("cpu", "bf16")
        assert torch.backends.cuda.matmul.allow_tf32
        device.choose("cpu", "fp32")
    assert not torch.backends.cuda.matmul.allow_tf32
    assert "TF32" in capsys.readouterr().err


def test_a_failure_on_another_rank_decides_for_this_one(monkeypatch):
    monkeypatch.setattr(trials.collectives, "gather", lambda problem: [problem, "no driver"])
    with as_accelerator():
        proven = trials.proven(Kernels(torch.bfloat16), SMALL, CPU, all_ranks=True)
    assert (proven.attention, proven.experts) == ("math", "sorted")


@pytest.mark.parametrize("flash", [False, True])
def test_sdpa_gets_only_what_a_fused_kernel_takes(flash):
    """One document needs no mask, and grouped heads go only to the flash kernel."""
    q, k = torch.randn(1, 8, 4, 16), torch.randn(1, 8, 2, 16)
    calls = []
    spy = mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention)
    with as_accelerator(), Kernels(flash=flash).active(), spy as sdpa:
        for documents in ([0] * 8, [0] * 5 + [1] * 3):
            attention.attend(q, k, k, attention.Mask(torch.tensor([documents])))
            (_, keys, _, mask, _), options = sdpa.call_args
            calls.append((keys.shape[1], mask is None, options["is_causal"]))
    assert calls == [(2 if flash else 4, True, True), (4, False, False)]


def test_targets_are_found_on_the_host():
    """A meta tensor has no values, so any look at the device's copy would raise."""
    batch = Batch.of_documents([range(300), range(300)])
    batch.weights[:, 100:] = 0
    moved = batch.to(META)
    weights, targets = loss.at_targets(moved.weights, moved.targets)
    assert weights.shape == targets.shape == (256,)  # 200, rounded up
    assert host_copy(moved.weights) is batch.weights
    moved.weights.fill_(1)
    assert loss.at_targets(moved.weights)[0].shape == (600,)


def test_only_pinned_memory_is_copied_without_waiting(monkeypatch):
    asked = set()
    monkeypatch.setattr(torch.Tensor, "to", lambda values, _, non_blocking: asked.add(non_blocking) or values)
    Batch.of_documents([[1, 2]]).to(META)
    assert asked == {False}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_after_its_trial_the_loss_is_compiled_once_and_for_the_models_own_vocabulary(dtype, monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda *_: 100)
    chosen = Kernels(dtype, compile=True)
    head = loss.Head(torch.ones(48, 8, dtype=dtype, requires_grad=True))
    with as_accelerator(backend="eager") as compiler:
        trials.try_loss(chosen, SMALL, CPU)
        trial_graphs = len(compiler.graphs)
        for tokens in (128, 384, 640):
            batch = Batch.of_documents([[1] * tokens])
            hidden = torch.ones(1, tokens, 8, dtype=dtype, requires_grad=True)
            with chosen.active(), chosen.autocast(CPU):
                loss.cross_entropy(hidden, head, batch.targets, batch.weights)
    (graph,) = compiler.graphs[trial_graphs:]
    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    matrices = [value for value in inputs if torch.is_tensor(value) and value.ndim == 2]
    assert matrices and all(type(matrix.shape[1]) is int for matrix in matrices)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_fused_loss_is_exact_over_several_chunks_from_one_graph(cap, monkeypatch):
    monkeypatch.setattr(loss, "chunk_size", lambda *_: 50)
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(*shape).double().requires_grad_() for shape in [(2, 150, 8), (33, 8), (33,)])
    targets = torch.randint(33, (2, 150))
    weights = torch.rand(2, 150).double() * (torch.rand(2, 150) < 0.6)
    head = loss.Head(weight, bias, cap)
    logits = head.logits(hidden)
    want = weights * (F.cross_entropy(logits.mT, targets, reduction="none") + 0.1 * logits.logsumexp(-1) ** 2)
    with as_accelerator() as compiler, Kernels(compile=True).active():
        got = sum(loss.cross_entropy(hidden, head, targets, weights, z_weight=0.1))
    assert compiler.frame_count == 1
    inputs = (hidden, weight, bias)
    torch.testing.assert_close(got, want.sum())
    torch.testing.assert_close(torch.autograd.grad(got, inputs), torch.autograd.grad(want.sum(), inputs))
