"""A golden case of the mixture of experts as a job, and the checks on its steps, for use under any layout."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file

from treadle.batch import Batch
from treadle.models.weights import lazy_state_dict
from treadle.recipes import building
from treadle.recipes.load_settings import load_settings

from support import TESTS

CASES = sorted(folder for folder in (TESTS / "golden" / "moe").iterdir() if folder.is_dir())
FORWARD, GRADIENTS, ONE_STEP, THREE_STEPS = 1e-4, 5e-5, 5e-5, 2e-4
TERMS = ("cross_entropy", "z_loss", "router_z_loss")


def config(case):
    return json.loads((Path(case) / "config.json").read_text())


def tensors(case, name):
    return load_file(Path(case) / f"{name}.safetensors")


def batch(case, name):
    stored = tensors(case, "batches")
    tokens = stored[f"{name}.tokens"].long()
    return Batch(
        tokens=tokens,
        targets=tokens.roll(-1, 1),
        weights=stored[f"{name}.loss_weight"].float(),
        documents=stored[f"{name}.segment_ids"].long(),
        positions=torch.arange(tokens.shape[1]).expand_as(tokens),
    )


def make_job(case, variant=None, **changes):
    """The recipe's job on the case's batches and weights. `changes` are settings: layout={"shard": 2}, say."""
    stored = config(case)
    optim, data, chosen = stored["optimizer"], stored["data"], stored["variants"].get(variant, {})
    names = {"name": "recipe", "clip": "max_grad_norm"}
    same = ("lr", "adam_lr", "momentum", "nesterov", "ns_steps", "ns_eps", "ns_dtype", "beta1", "beta2", "eps")
    if changes.get("optim", {}).get("name") == "adamh":  # which refuses Muon's settings
        same = ("lr", "adam_lr", "beta1", "beta2", "eps")
    settings = load_settings(
        "moe",
        {
            "model": stored["model"] | chosen.get("model", {}),
            "optim": {ours: optim[theirs] for ours, theirs in (names | {key: key for key in same}).items()},
            "schedule": {"decay": optim["schedule"], "warmup_steps": optim["warmup_steps"]},
            "schedule.floor": optim["min_lr_ratio"],
            **{"steps": optim["total_steps"], "batch_rows": data["rows"], "seq_len": data["seq_len"], "device": "cpu"},
        },
    )
    job = building.build(load_settings(settings, changes))
    batches = [batch(case, name) for name in ([chosen["batch"]] if variant else ["step1", "step2", "step3"])]
    job.stream.rows = lambda step, start, stop: batches[step % len(batches)][start:stop]
    return replace(job, weights=lazy_state_dict(tensors(case, "weights")))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def assert_near(got, want, limit, name):
    difference = float((torch.as_tensor(got).double() - want.double()).abs().max())
    assert difference <= limit, f"{name} is off by {difference:.3g}"


def check_tensors(got, want, limit):
    """Those that this rank holds: under a pipeline, some of them."""
    assert got and got.keys() <= want.keys()
    for name, tensor in got.items():
        assert_near(whole(tensor), want[name], limit, name)


def by_layer(trainer, done, name):
    layers = range(trainer.job.settings.model.num_hidden_layers)
    return torch.stack([done.sums.statistics[f"router/{layer}/{name}"] for layer in layers])


def check_step(trainer, done, expected, key):
    """Whatever the case records of one finished step: losses, gradient norm, counts and the new bias."""
    for name, got in {"loss": done.loss, **{term: done.sums.terms.get(term, 0.0) for term in TERMS}}.items():
        if f"{key}.{name}" in expected:
            assert_near(got, expected[f"{key}.{name}"], FORWARD, f"{key}.{name}")
    if (norm := expected.get(f"{key}.grad_norm")) is not None:
        assert_near(done.grad_norm, norm, 1e-3 * float(norm), f"{key}.grad_norm")
    if f"{key}.router_counts" in expected:
        assert_near(by_layer(trainer, done, "counts"), expected[f"{key}.router_counts"], 0, f"{key}.router_counts")
    biases = {f"model.layers.{n}.mlp.router.bias": bias for n, bias in enumerate(expected[f"{key}.next_bias"])}
    check_tensors({name: t for name, t in trainer.layout.tensors().items() if name in biases}, biases, FORWARD)


def check_three_steps(trainer, case):
    """Of a fresh trainer of `make_job(case)`. Every rank calls it."""
    expected = tensors(case, "expected")
    trainer.backward(0)
    check_tensors(trainer.optimizer.gradients(), tensors(case, "grads_step1"), GRADIENTS)
    for step, limit in enumerate((ONE_STEP, None, THREE_STEPS)):
        done = trainer.step(step)
        check_step(trainer, done, expected, f"step{step + 1}")
        if limit:
            check_tensors(trainer.layout.tensors(), tensors(case, f"weights_step{step + 1}"), limit)


def check_variant(trainer, case, variant):
    """Of a fresh trainer of `make_job(case, variant)`."""
    check_step(trainer, trainer.step(0), tensors(case, "expected"), variant)
