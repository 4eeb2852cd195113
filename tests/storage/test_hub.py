"""What a user is told when a model cannot be fetched, with the real client and a stand-in for the Hub."""

import functools
import http.server
import socket
import threading

import huggingface_hub
import pytest

from support import TESTS, refused


class StandIn(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(403 if "gated" in self.path else 404)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """A function from a port and a model's name to the refusal."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client waits between tries
    downloads = {function: getattr(huggingface_hub, function) for function in ("snapshot_download", "hf_hub_download")}

    def ask(port, name):
        options = {"cache_dir": tmp_path, "token": False, "endpoint": f"http://127.0.0.1:{port}"}
        for function, download in downloads.items():
            monkeypatch.setattr(huggingface_hub, function, functools.partial(download, **options))
        return refused("train", "chat", "--init", name, "--data", TESTS / "inputs" / "pairs_alpaca.json", "--no-save")

    return ask


def test_gated_and_unknown_names_say_what_to_do(fetch):
    with http.server.HTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        gated, unknown = (fetch(server.server_port, name) for name in ("someone/gated", "someone/unknown"))
        server.shutdown()
    assert "someone/gated is gated" in gated and "hf auth login" in gated
    assert "someone/unknown is neither a local path nor a model" in unknown


def test_no_network_says_what_to_do(fetch):
    with socket.socket() as deaf:  # bound, so the port is ours, but never listening
        deaf.bind(("127.0.0.1", 0))
        assert "download it elsewhere" in fetch(deaf.getsockname()[1], "someone/model")
