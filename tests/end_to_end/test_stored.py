"""What each release stored opens as it did then, and what a later one stores is refused.

Nothing under tests/stored is ever edited. scripts/store_samples.py writes the folder of a new release.
"""

import json
import re
import shutil
from pathlib import Path

import pytest

import treadle
from treadle.run import exporting
from treadle.storage.outputs import WRITTEN_LIST, is_as_written

from support import TESTS, assert_identical, job, logged, refused, run, weights
from support.relocating import PLACEHOLDER, relocate

RELEASES = sorted(folder.name for folder in (TESTS / "stored").glob("*/"))
EMA_LOSS_OF_0_1 = 5.1577314
"""That release computed it, but left it out of its expected.json."""

every_release = pytest.mark.parametrize("release", RELEASES)
since_0_2 = pytest.mark.parametrize("release", RELEASES[1:])


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """Enters a copy of the release's samples."""
    monkeypatch.chdir(shutil.copytree(TESTS / "stored" / release, tmp_path / "sample"))
    return {"ema_loss": EMA_LOSS_OF_0_1} | json.loads(Path("expected.json").read_text())


def loss_of(model, data, **options):
    return treadle.load(model, **options).evaluate(data)["loss"]


def first_rows(data, **settings):
    return job("quick", data=data, seq_len=16, **settings).stream.rows(0, 0, 4)


@every_release
def test_stored_models_give_the_losses_that_they_gave(expected):
    for name, case in expected["models"].items():
        loss = loss_of(f"models/{name}", case["data"], trust_remote_code=name == "custom")
        assert loss == pytest.approx(case["loss"], rel=1e-5), name


@every_release
def test_a_stored_run_goes_on_as_it_did(expected):
    assert loss_of("run", "lines.jsonl", weights="ema") == pytest.approx(expected["ema_loss"], rel=1e-5)
    assert "after step 2" in run("train", "run/config.toml").err
    assert {str(step): loss for step, loss in logged("run").items()} == pytest.approx(expected["run"], rel=1e-5)


@every_release
def test_stored_tokens_are_those_of_their_text(expected):
    fresh = first_rows("lines.jsonl", tokenizer="bytes")
    names = [path.name for path in Path().glob("prepared*")]
    assert {"prepared", "prepared.h5"} <= set(names)
    for name in names:
        assert first_rows(name, tokenizer="bytes").tokens.tolist() == fresh.tokens.tolist(), name


@since_0_2
def test_stored_loss_masks_are_those_of_their_records(expected):
    stored, fresh = first_rows("masked"), first_rows("masked.jsonl")
    assert stored.tokens.tolist() == fresh.tokens.tolist()
    assert stored.weights.tolist() == fresh.weights.tolist()
    assert not stored.weights[stored.real].all()


@since_0_2
def test_stored_shards_have_the_texts_and_labels_of_their_table(expected):
    loss = loss_of("models/classifier", "shards")
    assert loss == pytest.approx(expected["models"]["classifier"]["loss"], rel=1e-5)


@since_0_2
def test_a_stored_export_is_replaced_and_a_file_of_the_users_in_it_is_kept(expected, monkeypatch):
    origin = json.loads(Path("export/treadle.json").read_text())["export_of"]
    monkeypatch.setattr(exporting, "origin_of", lambda source: origin)  # a hash of the path that the run had then
    assert loss_of("export", "lines.jsonl") == pytest.approx(expected["ema_loss"], rel=1e-5)
    Path("export/notes.txt").write_text("mine")
    run("export", "run", "--out", "export")
    assert_identical(weights("export"), weights("run"))
    assert Path("export/notes.txt").read_text() == "mine"


@since_0_2
def test_stored_lists_of_files_are_still_true(expected):
    folders = [file.parent for file in Path().rglob(WRITTEN_LIST)]
    assert Path("prepared") in folders
    assert [folder for folder in folders if not is_as_written(folder)] == []


@since_0_2
def test_a_stored_sweep_is_finished_and_compares_as_it_did(expected):
    metrics = {file: file.read_bytes() for file in Path("sweep").rglob("metrics.jsonl")}
    comparison = json.loads(run(*expected["sweep"]["command"].split(), "--json").out)
    assert {group["runs"][0]: group["score"] for group in comparison["groups"]} == expected["sweep"]["scores"]
    assert all(file.read_bytes() == before for file, before in metrics.items())


@since_0_2
def test_the_status_of_a_stored_run_has_the_notices_of_its_log(expected):
    status = json.loads(run("status", "run", "--json").out)
    assert (status["status"], status["step"], status["steps"], status["saved_step"]) == ("stopped", 2, 4, 2)
    assert any(notice.startswith("Kernels: fp32") for notice in status["notices"])


def raise_version(file):
    """By one, so a format whose version has risen since the newest sample is not refused, and needs a new sample."""
    before = file.read_text()
    version = int(re.search(r'format_version"?\s*[:=] (\d+)', before)[1]) + 1
    file.write_text(re.sub(r'(format_version"?\s*[:=] )\d+', rf"\g<1>{version}", before, count=1))
    return version


RESUME = "train run/config.toml"
FINISHED = "sweep/optim.beta1=0.5"
PREPARE = "data prepare lines.jsonl --tokenizer bytes"


@pytest.mark.parametrize("release", RELEASES[-1:])
@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/config.toml", RESUME),
        ("run/config.toml", "train dense-tiny --out run"),
        ("run/record.json", RESUME),
        ("run/record.json", "train dense-tiny --from run --out branch"),
        ("run/record.json", "status run"),
        ("run/record.json", "sample run --prompt a"),
        ("run/record.json", "export run --out new"),
        ("run/summary.json", RESUME),
        ("run/summary.json", "report run"),
        ("run/summary.json", "sample run --prompt a"),
        (f"{FINISHED}/summary.json", f"train {FINISHED}/config.toml"),
        ("run/checkpoints/step-2/manifest.json", RESUME),
        ("run/checkpoints/step-2/manifest.json", "sample run/checkpoints/step-2 --prompt a"),
        ("models/dense/treadle.json", "sample models/dense --prompt a"),
        ("models/reward/treadle.json", "eval models/reward --data pairs.jsonl"),
        ("models/moe/config.json", "sample models/moe --prompt a"),
        ("models/encoder/config.json", "eval models/encoder --data lines.jsonl"),
        ("models/custom/config.json", "sample models/custom --prompt a --trust-remote-code"),
        ("models/nf4/adapter_base.json", "sample models/nf4 --prompt a"),
        ("models/writer/writer.json", "eval models/writer --data questions.json"),
        (f"export/{WRITTEN_LIST}", "export run --out export"),
        (f"prepared/{WRITTEN_LIST}", f"{PREPARE} --out prepared"),
        ("prepared-parts/part-0002-of-0002/prepared.json", "plan quick --data prepared-parts"),
        ("shards/labels.json", "eval models/classifier --data shards"),
    ],
)
def test_a_later_format_is_refused_and_left_as_it_is(file, command, expected):
    version = raise_version(Path(file))
    later = Path(file).read_bytes()
    assert f"has format version {version}" in refused(*command.split())
    assert Path(file).read_bytes() == later


def test_checkpoints_that_a_later_release_keeps_elsewhere_are_refused(tmp_path, monkeypatch):
    stopped = TESTS / "release" / RELEASES[-1] / "stopped"
    monkeypatch.chdir(shutil.copytree(stopped, tmp_path / "stopped"))
    relocate(Path(), PLACEHOLDER, str(Path.cwd()))
    version = raise_version(Path("branch-checkpoints/run.json"))
    for command in ("train branch/config.toml", "sample branch-checkpoints --prompt a"):
        assert f"has format version {version}" in refused(*command.split())
