"""Sharing a context is exact, and the reader cannot change."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from treadle.models.parameters import Role, Spec
from treadle.models.writer import model as writer
from treadle.models.writer import state as writer_state
from treadle.ops import divergence
from treadle.ops.loss import Head
from treadle.ops.twins import slow_twins
from treadle.recipes.writer.data import Field, Passage, as_batch
from treadle.step import Trainer

from support import assert_identical, job, relative_error, weights
from support.writer import defined_logits, saved, tiny, write_records

FAMILIES = {
    "llama": ("llama", {}),
    "qwen3_5": ("qwen3_5", {}),
    "windowed": ("mistral", {"sliding_window": 6}),
    "yarn": ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}),
}
OTHERS = {"gpt2": ("gpt2", {}), "qwen3": ("qwen3", {})}
both = pytest.mark.parametrize("family", ["llama", "qwen3_5"])


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """A function to a trainer, and to transformers' reader and base."""
    folder = tmp_path_factory.mktemp("writer")
    data, references = write_records(folder / "data.jsonl"), {}

    def make(family, moved=True, own_base=True, **changes):
        if family not in references:
            name, config = (FAMILIES | OTHERS)[family]
            references[family] = [tiny(name, seed, **config).requires_grad_(False) for seed in (0, 1)]
            for model, role in zip(references[family], ("reader", "base"), strict=True):
                saved(model, folder / family / role)
        base = str(folder / family / "base") if own_base else None
        settings = {"init": str(folder / family / "reader"), "base": base, "data": [str(data)], "writer_rank": 4}
        trainer = Trainer(job("writer", **settings | {"seq_len": 128, "device": "cpu", "recompute": "none"} | changes))
        torch.manual_seed(0)
        for parameter in trainer.optimizer.parameters.values() if moved else ():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return trainer, *references[family]

    return make


def passages():
    """One context is longer than the linear kernel's chunk, and one shorter than the convolution."""
    draw = random.Random(0)

    def ids(length):
        return tuple(draw.choices(range(256), k=length))

    shapes = {70: [(3, 5), (1, 1)], 9: [(6, 2), (2, 7)], 2: [(1, 4)]}
    return [Passage(ids(size), tuple(Field(ids(p), ids(t)) for p, t in rows)) for size, rows in shapes.items()]


def log_probabilities(model, batch):
    return model.head().logits(model(batch).hidden[batch.weights > 0]).log_softmax(-1)


def defined(reference, own):
    """Log-probabilities at every target of `passages`."""
    found = [
        defined_logits(reference, own, [*p.context, *f.prompt, *f.target[:-1]], len(p.context), 2)[-len(f.target) :]
        for p in passages()
        for f in p.fields
    ]
    return torch.cat(found).log_softmax(-1)


def gradients(loss, own):
    for parameter in own.values():
        parameter.grad = None
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in own.items()}


def errors(trainer, reader):
    """Against the definition: the largest in a log-probability, and the relative one of the gradient."""
    model, own, batch = trainer.job.model.train(), trainer.optimizer.parameters, as_batch(passages())
    targets = batch.targets[batch.weights > 0][:, None]
    got, want = log_probabilities(model, batch), defined(reader, own)
    slopes = [gradients(found.gather(1, targets).sum(), own) for found in (got, want)]
    return float((got - want).detach().abs().max()), relative_error(*slopes)


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("family", FAMILIES)
def test_shared_contexts_match_the_definition(build, family, recompute):
    trainer, reader, _ = build(family, recompute=recompute)
    calls = []
    trainer.job.model.blocks()[0].input_layernorm.register_forward_hook(lambda *_: calls.append(1))
    assert max(errors(trainer, reader)) < 1e-4
    assert len(calls) == 1 + (recompute == "all")


@both
def test_the_slow_twin_is_the_definition(build, family, monkeypatch):
    trainer, reader, _ = build(family)
    monkeypatch.setattr(writer, "read", None)
    with slow_twins():
        assert max(errors(trainer, reader)) < 1e-4


@pytest.mark.parametrize("family", OTHERS)
def test_other_native_families_match_the_slow_twin(build, family):
    model, batch = build(family)[0].job.model.train(), as_batch(passages())
    assert_close(model(batch).hidden[batch.real], model.whole(batch)[batch.real], atol=1e-4, rtol=0)


def test_padding_after_a_context_would_be_noticed(build, monkeypatch):
    def read_right_padded(model, contexts):
        padding_as_tokens = replace(contexts, documents=torch.zeros_like(contexts.documents))  # so it stays last
        hidden, state = writer_state.read(model, padding_as_tokens)
        return hidden, state._replace(real=contexts.real)

    monkeypatch.setattr(writer, "read", read_right_padded)
    assert min(errors(*build("qwen3_5")[:2])) > 0.05


@both
def test_each_context_is_read_once_and_its_state_never_changes(build, family, monkeypatch):
    model, reads, states = build(family, own_base=False, kl_base=0.5, recompute="all")[0].job.model.train(), [], []

    def read(reader, contexts):
        hidden, state = writer_state.read(reader, contexts)
        reads.append(len(contexts))
        states.extend([state, copy.deepcopy(state)])
        return hidden, state

    monkeypatch.setattr(writer, "read", read)
    batch = as_batch(passages() + passages()[:1])
    output = model(batch)
    (output.hidden.sum() + output.penalty).backward()
    assert reads == [3]
    for after, before in zip(states[0].layers, states[1].layers, strict=True):
        assert len(before) == 2 and not any(tensor.requires_grad for tensor in after.values())
        assert_identical(after, before)

    tokens = batch.tokens.clone()
    tokens[0] = 7
    moved = (model(replace(batch, tokens=tokens)).hidden - output.hidden).abs().amax((1, 2))
    assert moved[0] > 0.1 and moved[1:].max() <= 1e-6


@both
def test_training_touches_only_the_writer(build, family):
    trainer, reader, _ = build(family, moved=False, kl_base=0.5, optim={"lr": 1e-2, "offload": False})
    model, text = trainer.job.model, as_batch(passages()).prefix[:1]
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    read_alone = torch.no_grad()(lambda: model.head().logits(model.reader(text).hidden))
    logits = read_alone()
    assert_close(logits, reader(text.tokens).logits, atol=1e-5, rtol=0)
    for step in range(3):
        trainer.step(step)
    own = {name for name, _ in model.named_parameters() if ".mlp." in name or ".lora_" in name}
    own = {name for name in own if name.startswith("writer.")}
    assert {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])} == own
    assert {name for name, parameter in model.named_parameters() if parameter.grad is not None} == own
    assert {name.split("/")[1] for name in trainer.state()} == own
    assert torch.equal(read_alone(), logits)
    assert torch.equal(model.head().logits(writer_state.read(model.reader, text)[0]), logits)
    assert not any(module.training for module in model.train().modules() if module is not model)


@both
def test_the_writer_starts_as_the_base(build, family):
    trainer, reader, _ = build(family, moved=False)
    own, model = trainer.optimizer.parameters, trainer.job.model
    mlps = {name[name.index("model.layers") :]: p for name, p in own.items() if ".mlp." in name}
    assert_identical(mlps, {name: p for name, p in weights(trainer.job.settings.base).items() if ".mlp." in name})
    assert not any(torch.equal(p, reader.get_parameter(name)) for name, p in mlps.items())
    assert model.base is None

    adapted = {name.split(".")[-4] for name in own if ".lora_" in name}
    linear = {"in_proj_qkv", "in_proj_z", "out_proj"} if family == "qwen3_5" else set()
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj"} | linear
    for name in (name for name in own if "lora_A" in name):
        assert 0.8 < own[name].abs().max() * own[name].shape[1] ** 0.5 <= 1
        assert not own[name.replace("lora_A", "lora_B")].any()

    same, batch = build(family, moved=False, own_base=False, kl_base=1.0)[0].job.model.train(), as_batch(passages())
    assert_close(log_probabilities(same, batch), unadapted(reader), atol=1e-5, rtol=0)
    assert abs(same(batch).penalty.item()) < 1e-6


def unadapted(reference):
    items = [([*p.context, *f.prompt, *f.target[:-1]], len(f.target)) for p in passages() for f in p.fields]
    return torch.cat([reference(torch.tensor([ids])).logits[0, -count:] for ids, count in items]).log_softmax(-1)


@both
def test_the_loss_is_nll_and_kl_from_a_base_that_reads_for_itself(build, family):
    trainer, reader, base = build(family, kl_base=0.5)
    model, own, batch = trainer.job.model.train(), trainer.optimizer.parameters, as_batch(passages())
    ours, theirs = defined(reader, own), unadapted(base)
    kl = torch.nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True)
    want = 0.5 * kl - ours.gather(1, batch.targets[batch.weights > 0][:, None]).sum()
    output = model(batch)
    got = sum(trainer.job.objective.terms(model, batch, output).values())
    assert trainer.job.objective.counts(batch) == {"nll": 19, "kl_loss": 19}
    assert_close(got, want)
    assert relative_error(gradients(got, own), gradients(want, own)) < 1e-4
    assert model.after_step(output.statistics)["kl"] == pytest.approx(kl.item() / 19, rel=1e-5)
    with slow_twins():
        assert_close(model(batch).penalty, kl)


@both
def test_the_gradient_does_not_depend_on_the_groups(build, family):
    found = []
    for seq_len, groups in ((4096, 1), (100, 4), (1, 9)):
        trainer = build(family, seq_len=seq_len, max_item_tokens=64, batch_rows=9, kl_base=0.5)[0]
        assert trainer.job.stream.size(0) == groups
        trainer.backward(0)
        found.append(trainer.optimizer.gradients())
    assert max(relative_error(other, found[0]) for other in found[1:]) < 1e-5


def test_a_rank_without_rows_adds_nothing(build):
    trainer = build("qwen3_5", kl_base=0.5)[0]
    model, batch = trainer.job.model.train(), as_batch(passages()).blank()
    loss = sum(trainer.job.objective.terms(model, batch, model(batch)).values())
    assert loss == 0 and not any(g.any() for g in gradients(loss, trainer.optimizer.parameters).values())


@both
def test_bf16_stays_near_the_definition_in_bf16(build, family):
    shared, whole = (build(family, moved=False, kl_base=0.5, precision="bf16")[0] for _ in range(2))
    assert shared.layout.execution.kernels.dtype == torch.bfloat16
    with slow_twins():
        loss = whole.backward(0).loss
    assert shared.backward(0).loss == pytest.approx(loss, rel=5e-3)
    assert relative_error(shared.optimizer.gradients(), whole.optimizer.gradients()) < 0.1


def test_kl_runs_from_the_base_to_the_model():
    base, model = torch.tensor([[[0.5, 0.5]]]).log(), torch.tensor([[[0.9, 0.1]]]).log()
    head = Head(torch.eye(2))
    assert divergence.divergence(base, head, model, head, torch.ones(1, 1)) == pytest.approx(0.5108, abs=5e-5)


def test_chunked_kl_matches_its_twin_and_keeps_no_logits():
    torch.manual_seed(0)
    theirs, ours = torch.randn(3, 300, 8).double(), torch.randn(3, 300, 8).double().requires_grad_()
    counted = (torch.rand(3, 300) < 0.7).float()
    heads, kept = [Head(torch.randn(50, 8).double(), torch.randn(50).double()) for _ in range(2)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.shape[-1:]) or t, lambda t: t):
        fast = divergence.divergence(theirs, heads[0], ours, heads[1], counted)
    with slow_twins():
        plain = divergence.divergence(theirs, heads[0], ours, heads[1], counted)
    assert (50,) not in kept
    assert_close((fast, torch.autograd.grad(fast, ours)), (plain, torch.autograd.grad(plain, ours)))


def test_offloaded_steps_match_torch_adamw(build):
    rates = {"lr": 1e-3, "adapter_lr": 2e-3}
    ours, twin = (build("llama", moved=False, steps=10, optim=rates | {"offload": on})[0] for on in (True, False))
    own = twin.optimizer.parameters
    groups = [{"params": [p for n, p in own.items() if (".lora_" in n) == lora]} for lora in (False, True)]
    plain = torch.optim.AdamW(groups, betas=(0.9, 0.999), eps=1e-8, weight_decay=0)
    for step in range(10):
        ours.step(step)
        twin.backward(step)
        assert torch.nn.utils.clip_grad_norm_(own.values(), 1.0) > 1
        for group, rate in zip(plain.param_groups, rates.values(), strict=True):
            group["lr"] = rate * ours.optimizer.factor(step)
        plain.step()
    assert relative_error(ours.optimizer.masters, {name: p.detach() for name, p in own.items()}) < 1e-6


def test_masters_gather_steps_too_small_for_bf16(build):
    flat = {"warmup_steps": 0, "floor": 1.0}
    made = build("llama", steps=1000, schedule=flat, optim={"offload": True})[0]
    optimizer, weight = made.optimizer, torch.nn.Parameter(torch.ones(2, 2, dtype=torch.bfloat16))
    optimizer.bind({"w": weight}, {"w": Spec(Role.MATRIX, None)})
    for step in range(1000):
        optimizer.clear_gradients()
        weight.grad = torch.full_like(weight, 0.25)
        optimizer.clip_gradients(optimizer.gradient_norm())
        optimizer.update(step)
    assert_close(optimizer.masters["w"], torch.full((2, 2), 0.99), atol=1e-4, rtol=0)
    assert weight.dtype == torch.bfloat16 and (weight < 1).all()


def test_the_default_schedule_and_rates(build):
    optimizer = build("llama", steps=100)[0].optimizer
    assert [optimizer.factor(step) for step in (0, 19, 20, 60)] == pytest.approx([0.05, 1, 1, 0.55])
    assert optimizer.describe(20) == pytest.approx({"lr": 1e-5, "lr/adapter": 2e-4})
