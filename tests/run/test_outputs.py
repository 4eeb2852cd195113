"""What a run shows and sends: its folder, the progress bar, the mirrors and the Hub. And what it must not."""

import base64
import hashlib
import io
import json
import re
import shutil
import sys
import threading
from contextlib import contextmanager, redirect_stderr
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from treadle.optim.optimizer import Optimizer
from treadle.run.metrics import read_metrics

from support import attempt, logged, run, story, summary
from support.forking import Processes, command


@pytest.fixture
def words(tmp_path):
    (tmp_path / "story.txt").write_text(story(), encoding="utf-8")
    flags = ["--steps", 6, "--batch-rows", 2, "--log-every", 1, "--eval-rows", 2]
    return ["train", "dense-tiny", "--data", tmp_path / "story.txt", *flags, "--out", tmp_path / "run"]


def test_the_run_folder_and_plain_progress(words):
    result, out = run(*words, "--log-every", 4), words[-1]
    names = {path.name for path in out.iterdir()} - {".lock"}
    assert names == {"config.toml", "record.json", "metrics.jsonl", "summary.json", "log.txt", "checkpoints", "model"}
    assert logged(out, "tokens") == {1: 64, 4: 256, 6: 384}
    assert {"step", "loss", "lr", "grad_norm", "tokens", "tokens_per_s", "time"} <= read_metrics(out)[0].keys()
    assert {"eval/loss", "eval/bpb", "eval/perplexity", "eval/train/loss"} <= read_metrics(out)[-1].keys()
    figures = summary(out)
    assert (figures["steps"], figures["tokens"], figures["parameters"]) == (6, 384, 42_944)
    assert min(figures["train_seconds"], figures["tokens_per_s"], figures["peak_memory_mb"], figures["eval"]["bpb"]) > 0
    record = json.loads((out / "record.json").read_text())
    assert {"format_version", "command", "versions", "source", "hardware", "fingerprints"} <= record.keys()
    assert "42,944 parameters" in result.err and "\x1b" not in result.err
    assert re.search(r"^step 4/6  loss [\d.]+  [\d,]+ tokens/s  \S+ left$", result.err, re.MULTILINE)
    assert "bits per byte" in result.out and "step 4" not in result.out


def test_a_terminal_gets_a_bar(words, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    with redirect_stderr(Terminal()) as screen:
        command(*words)
    shown = screen.getvalue()
    assert re.search(r"━.*6/6.*loss [\d.]+  [\d,]+ tokens/s  0:00:00 left", shown)
    assert "step 3/6" not in shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l"), "the cursor stays hidden"


def lose_the_last_steps(words):
    """As a kill after step 4 would, with a checkpoint of step 2."""
    run(*words, "--save-every", 2, "--stop-after", 4)
    shutil.rmtree(words[-1] / "checkpoints/step-4")


def test_tensorboard_has_one_chart_across_a_resume(words):
    from tensorboard.backend.event_processing import event_accumulator as events

    lose_the_last_steps([*words[:2], "--tensorboard", *words[2:]])
    run(*words, "--tensorboard")
    chart = events.EventAccumulator(str(words[-1] / "tensorboard")).Reload().Scalars("loss")
    assert [point.step for point in chart] == [1, 2, 3, 4, 5, 6]
    assert [point.value for point in chart] == pytest.approx(list(logged(words[-1]).values()))


@pytest.fixture
def wandb(monkeypatch):
    fake = SimpleNamespace(started=[], lines=[], ended=[], define_metric=lambda *_, **__: None, Settings=dict)
    fake.finish = lambda exit_code=None: fake.ended.append(exit_code)
    fake.init = lambda **options: fake.started.append(options) or fake
    fake.log = fake.lines.append
    monkeypatch.setitem(sys.modules, "wandb", fake)
    return fake


def test_wandb_has_one_run_across_a_resume_and_another_for_a_new_folder(words, wandb):
    flags = ["--wandb.project", "p", "--wandb.entity", "e", "--wandb.group", "g", "--wandb.tags", "a", "b"]
    run(*words, *flags, "--stop-after", 3)
    run(*words, *flags)
    assert {line["step"]: line["loss"] for line in wandb.lines if "loss" in line} == logged(words[-1])
    shutil.rmtree(words[-1])
    run(*words, *flags, "--stop-after", 1)
    first, resumed, anew = wandb.started
    assert [first[key] for key in ("project", "entity", "group", "tags")] == ["p", "e", "g", ["a", "b"]]
    assert first["id"] == resumed["id"] != anew["id"]


def test_wandb_gets_a_run_of_its_own_and_a_bounded_wait_that_holds_up_no_file(words, wandb):
    written = []
    wandb.finish = lambda **_: written.extend(path.name for path in words[-1].iterdir())
    run(*words, "--wandb.project", "p")
    assert {"model", "summary.json"} <= set(written)
    assert wandb.started[0]["reinit"] == "create_new" and wandb.started[0]["settings"]["finish_timeout"] > 0


def test_wandb_is_told_how_the_run_ended(words, wandb, monkeypatch):
    run(*words, "--wandb.project", "p", "--stop-after", 1)
    monkeypatch.setattr(Optimizer, "gradient_norm", lambda _: float("nan"))
    attempt(*words, "--wandb.project", "p")
    assert wandb.ended == [0, 1]


@pytest.mark.parametrize("failing", ["init", "log", "finish"])
def test_a_failing_mirror_does_not_stop_training(failing, words, wandb):
    setattr(wandb, failing, lambda *_, **__: 1 / 0)
    assert run(*words, "--wandb.project", "p").err.count("mirror failed") == 1
    assert summary(words[-1])["status"] == "done"


@pytest.mark.slow
def test_the_real_wandb_client_takes_the_calls(words, tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    assert "mirror failed" not in Processes(command, *words, "--wandb.project", "p").succeed()
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"grad_norm" in log.read_bytes()


@contextmanager
def serving(answer):
    """A server on this machine. `answer` maps (method, path, headers, body) to (status, bytes or JSON)."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, reply = answer(self.command, self.path, self.headers, body)
            reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            if status == 404:
                self.send_header("X-Error-Code", "EntryNotFound")  # as the Hub says that a file is absent
            self.end_headers()
            self.wfile.write(reply * (self.command != "HEAD"))

        do_GET = do_HEAD = do_POST = do_PUT = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


TOKEN = "hf_" + "MadeUpForThisTest" * 2


@pytest.fixture
def stand_in_hub(monkeypatch):
    hub = SimpleNamespace(created=[], commits=[], blobs={}, token=TOKEN)

    def answer(method, path, headers, body):
        if method == "PUT":
            hub.blobs[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if headers.get("Authorization") != f"Bearer {hub.token}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/repos/create":
            hub.created.append(json.loads(body))
            return 200, {"url": f"{address}/zoe/loom"}
        if path == "/api/validate-yaml":
            return 200, {"errors": [], "warnings": []}
        if "/tree/" in path:
            return 200, []
        if "/preupload/" in path:
            files = [(f["path"], f["path"].endswith(".safetensors")) for f in json.loads(body)["files"]]
            modes = [{"path": name, "uploadMode": "lfs" if big else "regular"} for name, big in files]
            return 200, {"files": [mode | {"shouldIgnore": False} for mode in modes]}
        if path.endswith("/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{address}/blob"}}}
            return 200, {"transfer": "basic", "objects": [item | upload for item in json.loads(body)["objects"]]}
        if "/commit/" in path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] != "header"]
            hub.commits.append(
                {f["path"]: hub.blobs.get(f.get("oid")) or base64.b64decode(f["content"]) for f in files}
            )
            return 200, {"commitUrl": f"{address}/zoe/loom/commit/{'0' * 40}", "commitOid": "0" * 40}
        return 404, {"error": path}

    with serving(answer) as address:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        # The address of a single file was formed on import, and would still be the real Hub's.
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def model_in(folder):
    return {name: content for name, content in files_in(folder).items() if not name.startswith(".")}


def test_export_and_train_push_the_model_folder_to_a_private_repository(words, stand_in_hub, tmp_path):
    run(*words, "--push-to", "zoe/loom", "--save-every", 3)  # a save is no push
    run("export", words[-1], "--out", tmp_path / "exported", "--push-to", "zoe/loom", "--dtype", "bfloat16")
    assert b"Held-out figures" in stand_in_hub.commits[0].pop("README.md")
    assert stand_in_hub.commits == [model_in(words[-1] / "model"), model_in(tmp_path / "exported")]
    assert all(made.get("private") or made.get("visibility") == "private" for made in stand_in_hub.created)
    assert not [name for name, content in files_in(words[-1]).items() if TOKEN.encode() in content]


def test_a_refused_push_exits_1_after_training_and_the_same_command_then_pushes(words, stand_in_hub, tmp_path):
    stand_in_hub.token = "another"
    result = attempt(*words, "--push-to", "zoe/loom", "--push-every", 3)
    assert result.status == 1 and "Training goes on" in result.err and summary(words[-1])["status"] == "done"
    result = attempt("export", words[-1], "--out", tmp_path / "exported", "--push-to", "zoe/loom")
    assert result.status == 1 and "hf auth login" in result.err and TOKEN not in result.err
    assert (tmp_path / "exported/model.safetensors").exists()

    stand_in_hub.token = TOKEN
    assert "already finished" in run(*words, "--push-to", "zoe/loom").err
    assert b"Held-out figures" in stand_in_hub.commits[0].pop("README.md")
    assert stand_in_hub.commits == [model_in(words[-1] / "model")]


@pytest.mark.parametrize("form", ["http://zoe:SECRET@{}/a.txt", "http://SECRET@{}/a.txt", "http://{}/a.txt?sig=SECRET"])
def test_no_key_reaches_the_run_folder(form, words, monkeypatch):
    for name in ("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "SECRET")
    with serving(lambda *_: (200, story().encode())) as address:
        words = [*words, "--data", form.format(address.removeprefix("http://"))]
        monkeypatch.setattr(sys, "argv", ["treadle", *map(str, words), '?a=b"'])
        run(*words, "--stop-after", 2)
        run(*words)
    assert not [name for name, content in files_in(words[-3]).items() if b"SECRET" in content]
