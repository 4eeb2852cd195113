"""Data behind a URL: a plain web server, a bucket, and the Hub's real client against a stand-in."""

import functools
import http.server
import json
import socket
import threading
from contextlib import contextmanager
from urllib.parse import unquote, urlsplit

import fsspec
import pytest

from treadle.data.read.sources import absolute, find_sources

from support import TESTS, refused, run

DATASET = TESTS / "inputs" / "hub_dataset"


@contextmanager
def serving(handler, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def shown(*words):
    return [json.loads(line) for line in run("data", "show", *words, "--json").out.splitlines()]


def test_a_server_without_ranges_is_asked_once_and_a_query_hides_no_format(tmp_path, monkeypatch):
    (tmp_path / "t.csv").write_text("text,label\n" + f"{'word ' * 20_000},x\n" * 80)
    downloads = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            downloads.append(self.path)
            super().do_GET()

        def log_message(self, *_):
            pass

    with serving(functools.partial(Files, directory=tmp_path), monkeypatch) as address:
        url = f"{address}/t.csv?download=true"
        assert [record["label"] for record in shown(url)] == ["x"] * 80
        assert find_sources([url])[0].name == "t"
    assert len(downloads) == 1


def test_a_bucket_lists_as_a_disk_does():
    store = fsspec.filesystem("memory")
    store.pipe({"/lists/corpus/a/one.txt": b"one", "/lists/corpus/b/two.txt": b"two"})
    try:
        assert shown("memory://lists/corpus/*") == shown("memory://lists/corpus") == [{"text": "one"}, {"text": "two"}]
        store.pipe("/lists/prepared/prepared.json", b"{}")
        assert "Copy it to a disk" in refused("train", "quick", "--data", "memory://lists/prepared", "--no-save")
    finally:
        store.rm("/lists", recursive=True)


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves the sample dataset, with a loading script, as house/reports."""

    files = {path.relative_to(DATASET).as_posix(): path.read_bytes() for path in DATASET.rglob("*.*")}  # noqa: RUF012
    files["reports.py"] = b"import datasets"

    def entries(self):
        listed = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in self.files.items()]
        return [{"type": "directory", "path": "data", "oid": "data"}, *listed]

    def do_GET(self):
        url = urlsplit(self.path)
        path = unquote(url.path)
        if "/house/reports" not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/resolve/main/" in path:
            data = self.files[path.partition("/resolve/main/")[2]]
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            self.reply(206, data[int(first) : int(last or len(data)) + 1])
        elif "/tree/main" in path:
            folder = path.partition("/tree/main")[2].strip("/")
            is_recursive = "recursive=true" in url.query.lower()
            below = [entry for entry in self.entries() if not folder or entry["path"].startswith(f"{folder}/")]
            listed = [entry for entry in below if is_recursive or entry["path"].rpartition("/")[0] == folder]
            self.reply(200, json.dumps(listed).encode())
        else:
            self.reply(200, json.dumps({"id": "house/reports", "sha": "0" * 40}).encode())

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.reply(200, json.dumps([entry for entry in self.entries() if f"={entry['path']}&" in f"{asked}&"]).encode())

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def stand_in_hub(monkeypatch):
    with serving(Hub, monkeypatch) as address:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": address, "token": False})
        look_up = socket.getaddrinfo

        def only_the_stand_in(host, port, *arguments, **options):
            assert f"http://{host}:{port}" == address, "the client must reach nothing else"
            return look_up(host, port, *arguments, **options)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
        yield


def test_a_dataset_on_the_hub_reads_as_its_folder_does(stand_in_hub):
    assert shown("house/reports") == shown(absolute("house/reports")) == shown(DATASET)
    assert len(shown("hf://datasets/house/reports", "--data-split", "validation")) == 16
    assert find_sources(["house/reports"])[0].name == find_sources([absolute("house/reports")])[0].name == "reports"
    assert "could not be read as a dataset on the Hub" in refused("data", "show", "house/rumours")
    assert "Hub" not in refused("data", "show", "house/reports.jsonl")
