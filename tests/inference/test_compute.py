"""--precision, --attention and --compile in the commands that use a model."""

import json

import pytest
import torch

import treadle
from treadle import loop
from treadle.inference import base
from treadle.models.precision import matrices

from support import families, refused, run, summary
from support.accelerator import H100, T4, as_accelerator


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return families.prepare(tmp_path_factory.mktemp("families"))


def trained(family, folder):
    out = folder / "runs" / family
    if not out.exists():
        loop.train(families.tiny_job(family, folder, steps=1, out=out, eval_rows=2), out)
    return out


def use(family, loaded):
    """Numbers from each way of running the family's model."""
    if family == "encoder":
        assert loaded.generate("The [MASK] mends")
        return loaded.embed(["The weaver", "mends the wool"])
    if family == "classifier":
        return torch.tensor([result["probability"] for result in loaded.classify(["The weaver", "mends"])])
    if family == "writer":
        reading = loaded.read("The weaver mends.")
        reading.write("Who?", max_tokens=3)
        return torch.cat([torch.tensor(reading.logprobs("Who?", "She")), reading.logits(), reading.query("A")[0]])
    loaded.generate_ids([5, 6, 7], max_tokens=3)
    return torch.tensor(loaded.logprobs([5, 6, 7, 8, 9]))


@pytest.mark.parametrize("family", families.NAMES)
def test_an_accelerator_loads_a_model_in_its_compute_dtype(family, folder):
    model = trained(family, folder)
    want = use(family, treadle.load(model))
    for card, dtype in ((H100, torch.bfloat16), (T4, torch.float16)):
        with as_accelerator(card):
            loaded = treadle.load(model)
            got = use(family, loaded)
        assert {weight.dtype for weight in matrices(loaded.model)} == {dtype}
        assert got.dtype == torch.float32
        assert 0 < (got - want).norm() < 0.03 * want.norm()


def test_the_commands_take_the_flags(folder):
    model = trained("dense", folder)
    for data in ([], ["--data", folder / "story.txt"]):
        exact = json.loads(run("eval", model, *data, "--json", "--no-compile", "--attention", "plain").out)["loss"]
        rounded = json.loads(run("eval", model, *data, "--json", "--precision", "bf16").out)["loss"]
        assert 0 < abs(rounded - exact) < 0.01
    with pytest.raises(treadle.SettingsError, match="precision"):
        treadle.load(model, precision="bf17")
    with as_accelerator(T4):
        assert "no bf16" in refused("sample", model, "--precision", "bf16")


@pytest.mark.slow
def test_evaluation_is_compiled_on_request_and_generation_never(folder):
    model = trained("dense", folder)
    with as_accelerator() as compiler:
        eager = treadle.load(model, precision="fp32")
        loaded = treadle.load(model, precision="fp32", compile=True)
        after_trials = compiler.frame_count
        assert loaded.generate("The weaver", max_tokens=9) == eager.generate("The weaver", max_tokens=9)
        assert compiler.frame_count == after_trials
        loss = loaded.evaluate(folder / "docs")["loss"]
        assert compiler.frame_count > after_trials
        assert loss == pytest.approx(eager.evaluate(folder / "docs")["loss"], rel=1e-5)


def test_a_model_too_large_for_the_samples_leaves_the_run_done(folder, tmp_path, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(base, "place", too_large)
    flags = ("--steps", 1, "--tokenizer", "bytes", "--sample-tokens", 5, "--out", tmp_path)
    result = run("train", "quick", "--data", folder / "docs", *flags)
    assert "has no samples" in result.err
    assert summary(tmp_path)["status"] == "done"
