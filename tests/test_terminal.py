"""Users' text stays text on a terminal, and stays exact in a pipe."""

import io
import json
import os
import sys

import pytest

from treadle.inference.decoder import LoadedDecoder
from treadle.inference.progress import with_progress
from treadle.terminal import escaped, show

import support
from support import attempt, chat, run, story, write_jsonl

CODES = "\x1b]0;title\x07\x9b2J"
SPELLED = r"\x1b]0;title\x07\x9b2J"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def on_terminal(monkeypatch):
    """`support.run` then gives each command a terminal."""
    monkeypatch.setattr(support, "io", type("io", (), {"StringIO": Terminal}))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return chat.write_decoder(tmp_path_factory.mktemp("terminal") / "model")


def assert_spelled(text):
    assert SPELLED in text
    assert "\x1b]" not in text and "\x07" not in text and "\x9b" not in text


def test_only_control_characters_and_undecoded_bytes_are_spelled_out():
    assert escaped("a\tb\nZoë 雨 \\x1b") == "a\tb\nZoë 雨 \\x1b"
    assert escaped("\r\x08\x7f" + os.fsdecode(b"caf\xe9") + "\ud83d") == r"\r\x08\x7fcaf\xe9\ud83d"


def test_a_name_or_an_id_in_a_message_is_spelled_out_wherever_stderr_goes(model, tmp_path):
    assert_spelled(attempt("eval", model, "--data", tmp_path / f"{CODES}.txt").err)
    records = [{"id": CODES, "messages": chat.turns("Hello", "Hi")}]
    template = tmp_path / "refusing.jinja"
    template.write_text("{{ raise_exception('No') }}")
    data = write_jsonl(tmp_path / "chats.jsonl", records)
    assert_spelled(attempt("data", "show", data, "--init", model, "--template", template).err)


def test_a_run_and_what_is_printed_of_it(on_terminal, tmp_path):
    data = tmp_path / f"{CODES}.jsonl"
    write_jsonl(data, ({"text": story(3, seed), CODES: 1} for seed in range(40)))
    (tmp_path / "other.txt").write_text(story(30), encoding="utf-8")
    out = tmp_path / f"run{CODES}"
    trained = run("train", "dense-tiny", "--data", data, "--steps", 1, "--tokenizer", "bytes", "--out", out)
    assert_spelled(trained.out)
    assert_spelled(trained.err)
    assert_spelled((out / "log.txt").read_text(encoding="utf-8"))
    assert_spelled(run("eval", out, "--data", data, tmp_path / "other.txt").out)
    assert_spelled(run("status", out).out)
    assert_spelled(run("data", "show", data, "--init", out / "model").out)


@pytest.mark.parametrize("command", ["sample", "chat"])
def test_what_a_model_writes(command, model, monkeypatch, request):
    monkeypatch.setattr(LoadedDecoder, "stream", lambda *_, **__: iter(CODES))
    monkeypatch.setattr("treadle.inference.chat.Conversation.reply", lambda *_, **__: iter(CODES))
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    assert run(command, model).out == CODES + "\n"
    request.getfixturevalue("on_terminal")
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    assert run(command, model).out == SPELLED + "\n"


def test_beside_a_progress_bar(monkeypatch):
    terminal = Terminal()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    for item in with_progress([CODES], f"records of [/b]{{0}}{CODES}"):
        show(item)
    assert_spelled(terminal.getvalue())


def test_no_json_output_holds_nan(model, tmp_path, monkeypatch):
    def strict(text):
        return json.loads(text, parse_constant=pytest.fail)

    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "Any wool?", "score": float("nan")}])
    assert strict(run("sample", model, "--data", data, "--max-tokens", 1).out)["score"] is None
    # Weights that are finite can still overflow.
    monkeypatch.setattr("treadle.ops.loss.Head.logits", lambda head, x: x @ head.weight.T * float("nan"))
    monkeypatch.setattr("treadle.objectives.tokens.log_probabilities", lambda x, *_: x[:, 0] * float("nan"))
    assert set(strict(run("score", model, "--data", data).out)["logprobs"]) == {None}
    assert strict(run("eval", model, "--data", data, "--json").out)["loss"] is None
    run("score", model, "--data", data, "--out", tmp_path / "out.jsonl")
    assert strict((tmp_path / "out.jsonl").read_text())["logprob"] is None
