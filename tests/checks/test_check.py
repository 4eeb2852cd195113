"""`treadle check` passes on every recipe, and each of its lines fails once the fault that it looks for is put in."""

import json
from dataclasses import asdict, replace

import pytest
import torch

import treadle
from treadle import loop
from treadle.checks.checked_job import CheckedJob
from treadle.checks.example import check_example
from treadle.checks.outputs import check_outputs
from treadle.checks.runs import check_layout, check_short_run
from treadle.checks.steps import check_gradients, check_optimizer
from treadle.cli.parsing import parse_recipe
from treadle.data.tokens.tokenizer import Tokenizer
from treadle.data.windows import Windows
from treadle.models.cache import Cache
from treadle.models.decoder import formats as decoder_formats
from treadle.models.decoder import model as decoder
from treadle.objectives.tokens import TokenObjective
from treadle.ops import loss
from treadle.optim import rules
from treadle.parallel import blocks, layout

from support import attempt, job, logged, run, spawn, tiny_runs
from support.forking import Processes

NO_DECODER = {"causality", "cache"}
NOT_IN_TRANSFORMERS = {"export", "tokenizer"}
SKIPPED = {"moe": NOT_IN_TRANSFORMERS, "writer": NOT_IN_TRANSFORMERS}
SKIPPED |= dict.fromkeys(("encoder", "classifier"), NO_DECODER | NOT_IN_TRANSFORMERS)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny_runs.prepare(tmp_path_factory.mktemp("data"))


def having(status, results):
    return {result["name"] for result in results if result["status"] == status}


def checked_job(words):
    settings, _ = parse_recipe("check", words)
    return CheckedJob(lambda: treadle.build(settings))


@pytest.mark.parametrize("name", tiny_runs.RUNS)
def test_every_recipe_passes_and_nothing_is_written(name, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--out", "run", "--checkpoints", "kept", "--tensorboard", "--json"]
    results = json.loads(run("check", *tiny_runs.words(name, data), *flags).out)
    assert having("skip", results) == SKIPPED.get(name, set()) | {"precision", "layout", "layout update"}
    assert all(result["difference"] <= result["limit"] for result in results if result["status"] != "skip")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flags", ["--ema 0.5 --eval-weights ema", "--best bpb", "--from parent"])
def test_flags_that_choose_other_weights_fail_no_check(flags, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = tiny_runs.words("dense", data)
    if "--from" in flags:
        run("train", *words, "--out", "parent", "--stop-after", 3)
    results = check_short_run(checked_job([*words, *flags.split()]), tmp_path)
    statuses = {result.name: result.status for result in results}
    assert statuses == dict.fromkeys(("reload", "export", "tokenizer", "resume"), "pass")


def test_steps_that_the_run_skips_are_checked_all_the_same(data, tmp_path):
    list(check_short_run(checked_job([*tiny_runs.words("dense", data), "--skip-steps", "1", "2"]), tmp_path))
    assert logged(tmp_path / "resumed", "grad_norm").keys() == {1, 2}
    assert not logged(tmp_path / "resumed", "skipped")


def test_the_table_shows_an_example_and_a_failure_exits_1(data, monkeypatch):
    documents_see_each_other(monkeypatch)
    # Shared beginnings rely on isolated documents, so with them this one fault would fail further lines.
    monkeypatch.setattr(decoder, "shared_prefix", lambda *_: None)
    result = attempt("check", *tiny_runs.words("chat", data))
    assert result.status == 1
    assert [line.split()[1] for line in result.out.splitlines() if line.startswith("FAIL")] == ["packing"]
    assert "assistant\\n[[It is " in result.out and ".<|im_end|>]]" in result.out


def after(monkeypatch, owner, name, change):
    """Pass the result of a function through `change`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **keywords: change(original(*arguments, **keywords)))


def documents_see_each_other(monkeypatch):
    mask = decoder.Mask
    monkeypatch.setattr(decoder, "Mask", lambda documents, **more: mask(torch.zeros_like(documents), **more))


def positions_run_on(monkeypatch):
    after(monkeypatch, Windows, "take", lambda b: replace(b, positions=torch.arange(48).expand_as(b.positions)))


def targets_shifted_twice(monkeypatch):
    after(monkeypatch, Windows, "take", lambda batch: replace(batch, targets=batch.targets.roll(-1, 1)))


def nothing_is_trained(monkeypatch):
    after(monkeypatch, Windows, "take", lambda batch: replace(batch, weights=0 * batch.weights))


def attention_sees_one_token_ahead(monkeypatch):
    attend = decoder.attend_shared
    monkeypatch.setattr(decoder, "attend_shared", lambda q, k, v, *a, **kw: attend(q, k, v.roll(-1, 1), *a, **kw))


def cache_forgets(monkeypatch):
    after(monkeypatch, Cache, "extend", lambda stored: stored if stored.shape[1] < 36 else stored[:, 1:])


def fused_loss_drops_a_gradient(monkeypatch):
    after(monkeypatch, loss._ChunkedLoss, "backward", lambda grads: (*grads[:2], None, *grads[3:]))


def loss_is_a_mean(monkeypatch):
    terms = TokenObjective.terms

    def means(objective, model, batch, output):
        return {name: term / batch.weights.sum() for name, term in terms(objective, model, batch, output).items()}

    monkeypatch.setattr(TokenObjective, "terms", means)
    after(monkeypatch, TokenObjective, "counts", lambda counts: dict.fromkeys(counts, 1.0))


def recomputing_cuts_the_gradient(monkeypatch):
    monkeypatch.setattr(blocks, "recomputed", lambda forward, _, x, *more: forward(x.detach(), *more))


def bf16_overflows(monkeypatch):
    after(monkeypatch, decoder.Decoder, "leave", lambda x: x * torch.inf if torch.is_autocast_enabled("cpu") else x)


def fused_adam_has_another_beta(monkeypatch):
    fused = torch._fused_adamw_
    monkeypatch.setattr(rules.torch, "_fused_adamw_", lambda *a, **kw: fused(*a, **kw | {"beta1": 0.5}))


def resume_forgets_the_optimizer(monkeypatch):
    restore = loop.Checkpoints.restore
    weights_only = lambda store, state: restore(store, {k: v for k, v in state.items() if k.startswith("model/")})  # noqa: E731
    monkeypatch.setattr(loop.Checkpoints, "restore", weights_only)


def export_drops_the_heads_bias(monkeypatch):
    fold = decoder_formats._fold_head
    monkeypatch.setattr(decoder_formats, "_fold_head", lambda *parts: fold(*parts[:3], 0 * parts[3]))


def both_directions_agree_on_a_wrong_name(monkeypatch):
    """Only transformers can tell."""
    swapped = {"input_layernorm": "ln_2", "post_attention_layernorm": "ln_1"}
    monkeypatch.setattr(decoder_formats, "_GPT2_NAMES", decoder_formats._GPT2_NAMES | swapped)


def export_loses_the_end_token(monkeypatch):
    save = Tokenizer.save
    monkeypatch.setattr(Tokenizer, "save", lambda t, to: save(Tokenizer(t.backend, {"eos_token": "e"}, ""), to))


def status_of(check, checked, scratch):
    """Runs only the checks that share their work with this one."""
    if check == "example":
        results = [check_example(checked)]
    elif check in ("packing", "causality", "cache"):
        results = check_outputs(checked)
    elif check in ("operators", "microbatches", "recomputation", "precision"):
        results = check_gradients(checked)
    elif check == "optimizer":
        results = [check_optimizer(checked)]
    else:
        results = check_short_run(checked, scratch)
    return next(result.status for result in results if result.name == check)


@pytest.mark.parametrize(
    ("name", "check", "fault"),
    [
        ("dense", "example", targets_shifted_twice),
        ("dense", "example", nothing_is_trained),
        ("dense", "packing", documents_see_each_other),
        ("lora", "packing", documents_see_each_other),
        ("dense", "packing", positions_run_on),
        ("quick", "causality", attention_sees_one_token_ahead),
        ("dense", "cache", cache_forgets),
        ("dense", "operators", fused_loss_drops_a_gradient),
        ("chat", "microbatches", loss_is_a_mean),
        ("quick", "recomputation", recomputing_cuts_the_gradient),
        ("dense", "precision", bf16_overflows),
        ("dense", "optimizer", fused_adam_has_another_beta),
        ("quick", "resume", resume_forgets_the_optimizer),
        ("dense", "reload", export_drops_the_heads_bias),
        ("dense", "export", both_directions_agree_on_a_wrong_name),
        ("dense", "tokenizer", export_loses_the_end_token),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_line_fails_with_its_fault_put_in(name, check, fault, data, tmp_path, monkeypatch):
    flags = ["--optim.lr", "0.01"]
    if check == "precision":
        flags += ["--precision", "bf16"]
    checked = checked_job([*tiny_runs.words(name, data), *flags])
    if check == "precision":  # every other check is seen to pass above
        assert status_of(check, checked, tmp_path) == "pass"
    fault(monkeypatch)
    assert status_of(check, checked, tmp_path) == "fail"


def test_a_large_model_on_a_cpu_gets_shorter_rows():
    checked = CheckedJob(lambda: job("dense"))
    assert (checked.rows, checked.seq_len, checked.batches()[0].tokens.shape) == (2, 128, (2, 128))


def only_the_layout(words, scratch, fault=None):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if fault is not None:
            fault(monkeypatch)
        checked = checked_job(words)
        results = check_layout(checked, scratch)
    if checked.is_first_rank:
        (scratch / "results.json").write_text(json.dumps([asdict(result) for result in results]))


def gradients_stay_on_their_rank(monkeypatch):
    monkeypatch.setattr(layout.GradientAllReduce, "add_up", lambda *_: None)


def muon_sees_only_its_shard(monkeypatch):
    each = lambda function, tensors, _: [function(rules.local(tensor)[None])[0] for tensor in tensors]  # noqa: E731
    monkeypatch.setattr(rules, "map_matrices", each)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "fault", "failing"),
    [
        ("writer", "", None, set()),
        ("quick", "--layout.shard 2", None, set()),
        ("quick", "--layout.pipeline 2", None, set()),
        ("moe", "--layout.expert 2", None, set()),
        ("dense", "", gradients_stay_on_their_rank, {"layout", "layout update"}),
        ("quick", "--layout.shard 2", muon_sees_only_its_shard, {"layout", "layout update"}),
    ],
)
def test_a_layout_is_compared_with_one_process(name, flags, fault, failing, data, tmp_path):
    words = [*tiny_runs.words(name, data), *flags.split()]
    Processes(only_the_layout, words, tmp_path, fault, ranks=2).succeed()
    results = json.loads((tmp_path / "results.json").read_text())
    assert (having("fail", results), having("skip", results)) == (failing, set()), results


@pytest.mark.slow
def test_ranks_are_launched_and_one_report_is_printed(data):
    result = spawn("check", *tiny_runs.words("classifier", data), "--ranks", 2, "--json")
    assert result.status == 0, result.err
    assert {"packing", "resume", "layout", "layout update"} <= having("pass", json.loads(result.out))
