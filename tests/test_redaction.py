"""No secret of a URL reaches a file or a message, and other text stays as it is."""

import http.server
import json
import threading
import traceback

import numpy as np
import pytest

from treadle.data.read.sources import local_copy
from treadle.errors import InputError
from treadle.redaction import without_secrets

from support import attempt, job, refused, run, story, tiny_runs

FILES = {
    "/story.txt": story(100).encode(),
    "/a.bin": np.full(200, 7, "<u2").tobytes(),
    "/b.bin": np.full(200, 9, "<u2").tobytes(),
}


class Files(http.server.BaseHTTPRequestHandler):
    """Like nginx, it gives files of one size and age the same ETag."""

    def do_HEAD(self):
        content = FILES.get(self.path.partition("?")[0])
        self.send_response(403 if content is None else 200)
        self.send_header("Content-Length", str(len(content or b"")))
        self.send_header("ETag", '"same"')
        self.end_headers()
        return content or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("text", "blanked"),
    [
        ("http://me:pa@ss@host/a.txt", "http://***@host/a.txt"),
        ("Cannot read ftp://me:pa/ss@host/a.", "Cannot read ftp://***@host/a."),
        ("web=https://h/a?X-Amz-Credential=AK/s3&sig=x", "web=https://h/a?X-Amz-Credential=***&sig=***"),
        ("url='https://h/a?download=true&c2VjcmV0==')", "url='https://h/a?download=true&***')"),
        ("key hf_" + "a" * 34, "key ***"),
    ],
)
def test_secrets_are_blanked(text, blanked):
    assert without_secrets(text) == blanked == without_secrets(blanked)


@pytest.mark.parametrize(
    "text",
    [
        "Q&A=chats.jsonl",
        "/data/r&d=2024/a.txt",
        "https://host:8080/t.csv?download=true",
        "s3://bucket/part-?.jsonl",
        "hf://datasets/org/name@v2/train.jsonl",
        "abfs://container@account.dfs.core.windows.net/a",
    ],
)
def test_other_text_stays(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    "url",
    ["http://{}/story.txt?X-Amz-Credential=AK/s3/aws4&X-Amz-Signature=SEKRET", "http://me:pa@SEKRET@{}/story.txt"],
)
def test_no_secret_reaches_a_file_or_a_message(url, host, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    url = url.format(host)
    words = ["train", "dense-tiny", "--steps", "1", "--out", str(tmp_path / "run"), "--data"]
    monkeypatch.setattr("sys.argv", [*words, url])
    results = [run(*words, url), run("eval", tmp_path / "run", "--data", url, "--json")]
    results.append(run("plan", *words[1:], url, "--json"))
    results.append(run("sweep", "dense-tiny", "--steps", 1, "--out", tmp_path / "sweep", "--vary", f"data={url}"))
    results.append(attempt(*words, url.replace("story", "absent")))
    assert results[-1].status == 2 and "absent.txt" in results[-1].err
    assert [result for result in results if "sekret" in (result.out + result.err).lower()] == []
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert [file for file in files if b"sekret" in (bytes(file) + file.read_bytes()).lower()] == []


def test_files_with_one_etag_do_not_share_a_cache_entry(host):
    for name in ("/a.bin", "/b.bin"):
        assert local_copy(f"http://{host}{name}").read_bytes() == FILES[name]
        made = job("dense-tiny", data=f"http://{host}{name}", holdout=0, steps=1)
        assert made.stream.rows(0, 0, 1).tokens[0, 0] == FILES[name][0]


def test_a_name_with_an_ampersand_is_stored_and_compared_whole(tmp_path):
    data = tiny_runs.prepare(tmp_path / "r&d=2024")
    (data / "labels.csv").write_text((data / "labels.csv").read_text().replace("billing", "R&D"))
    words = ["train", *tiny_runs.words("classifier", data, 2), "--out", tmp_path / "run", "--class-weights"]
    run(*words, "R&D=5", "--stop-after", 1)
    assert '["R&D=5"] -> ["R&D=50"]' in refused(*words, "R&D=50")

    record = tmp_path / "run" / "record.json"
    record.write_text(record.read_text().replace("R&D=5", "R&***"))  # as 0.1 stored it
    assert "after step 1" in run("train", tmp_path / "run" / "config.toml").err
    assert json.loads(record.read_text())["definition"]["class_weights"] == ["R&D=5"]


def test_no_traceback_shows_a_secret(host):
    url = f"http://{host}/absent.txt?X-Amz-Signature=" + "SEKRET"
    with pytest.raises(InputError) as raised:
        job("dense-tiny", data=url)
    shown = "".join(traceback.format_exception(raised.value))
    assert "absent.txt" in shown and "403" in shown and "SEKRET" not in shown
