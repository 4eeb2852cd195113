"""An S3 server on this machine, which counts what it sends and can be made to fail."""

import logging
import os
import threading
import time
from collections import Counter
from contextlib import contextmanager

BUCKET = "loom"


class Server:
    """moto's S3, behind a WSGI layer. `fault` is given each request's number, and may name what goes wrong with it."""

    def __init__(self):
        from moto.s3.models import s3_backends
        from moto.server import create_backend_app

        s3_backends.reset()  # moto keeps its buckets in the process, and not in the server
        self.moto = create_backend_app("s3")
        self.store = None
        self.lock = threading.Lock()
        self.fault = lambda number: None
        self.stall_seconds = 0
        self.latency_seconds = 0
        self.reset()

    def reset(self):
        self.requests = Counter()
        self.faults = Counter()
        self.bytes_sent = 0

    def __call__(self, environ, start_response):
        with self.lock:
            fault = self.fault(self.requests.total())
            self.requests[environ["REQUEST_METHOD"]] += 1
            if fault:
                self.faults[fault] += 1
        time.sleep(self.stall_seconds if fault == "timeout" else self.latency_seconds)
        if fault in ("SlowDown", "ServiceUnavailable"):
            start_response("503 Service Unavailable", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{fault}</Code><Message>Try again.</Message></Error>".encode()]
        with self.lock:  # moto reads an object through one file handle
            body = b"".join(self.moto(environ, start_response))
            self.bytes_sent += len(body)
        return [body]


@contextmanager
def s3_server(monkeypatch):
    """With an empty bucket, and made-up credentials in the environment, so that nothing is looked up anywhere else."""
    import s3fs
    from werkzeug.serving import make_server

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    values = {"ACCESS_KEY_ID": "made-up", "SECRET_ACCESS_KEY": "made-up", "DEFAULT_REGION": "us-east-1"}
    values |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}
    for name, value in values.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server()
    http = make_server("127.0.0.1", 0, server, threaded=True)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{http.port}")
    threading.Thread(target=http.serve_forever, args=(0.02,), daemon=True).start()
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        server.store = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True)
        server.store.mkdir(BUCKET)
        yield server
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        http.shutdown()
        http.server_close()
