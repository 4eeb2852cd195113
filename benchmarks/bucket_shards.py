"""A run on token shards in a local stand-in for S3, beside the same run on local files. It needs the dev extra.

python benchmarks/bucket_shards.py

Each request takes 30 ms. In the last run one request in 25 gets a 503, and one in 400 no answer until it times out.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from common import show, train

from treadle.data.tokens.token_files import write_bin

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import assert_identical, logged, weights
from support.bucket import s3_server

SHARDS = 64
SHARD_TOKENS = 2**20
END_OF_TEXT = 256
RUN = ["dense-tiny", "--tokenizer", "bytes", "--model.vocab-size", 384, "--seq-len", 1024, "--batch-rows", 8]
RUN += ["--steps", 60, "--eval-rows", 32, "--log-every", 1]


def fault(request: int) -> str | None:
    if request % 400 == 199:
        return "timeout"
    return {0: "SlowDown", 25: "ServiceUnavailable"}.get(request % 50)


def median_speed(folder: Path) -> float:
    return statistics.median(logged(folder / "run", "tokens_per_s").values())


def main() -> None:
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch, s3_server(patch) as server:
        folder = Path(name)
        draw = np.random.default_rng(0)
        for number in range(SHARDS):
            ids = draw.integers(0, END_OF_TEXT, SHARD_TOKENS)
            ids[draw.random(SHARD_TOKENS) < 1 / 700] = END_OF_TEXT  # documents about as long as those of the web
            shard = folder / "shards" / f"{number:03}.bin"
            write_bin(shard, ids)
            server.store.put_file(str(shard), f"loom/shards/{shard.name}")
        size = sum(shard.stat().st_size for shard in (folder / "shards").iterdir())
        local = train(folder / "local", *RUN, "--data", folder / "shards")
        show(data="local", megabytes=size / 1e6, seconds=local["wall_seconds"])

        server.latency_seconds = 0.03
        server.stall_seconds = 16  # s3fs waits for 15
        for case in ("bucket", "bucket with faults"):
            if case == "bucket with faults":
                server.fault = fault
            server.reset()
            remote = train(folder / case, *RUN, "--data", "s3://loom/shards")
            assert_identical(weights(folder / case / "run"), weights(folder / "local" / "run"))
            assert remote["eval"] == local["eval"]
            show(
                data=case,
                seconds=remote["wall_seconds"],
                share_transferred=server.bytes_sent / size,
                requests=server.requests.total(),
                faults=dict(server.faults),
                speed_ratio=median_speed(folder / case) / median_speed(folder / "local"),
            )


if __name__ == "__main__":
    main()
