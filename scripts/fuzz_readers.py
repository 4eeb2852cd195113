"""Damages sample files at random and reads them. Anything but records or an InputError is a bug, and so is a hang.

python scripts/fuzz_readers.py --rounds 100000 --seed 1
"""

import contextlib
import faulthandler
import gzip
import io
import json
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import tyro

from treadle.data.read.kinds import NEEDS
from treadle.data.read.names import INNER_NAMES, MESSAGE_NAMES, NAMES
from treadle.data.read.records import ReadOptions, read_records
from treadle.data.tokens.token_files import is_token_file, open_token_file, write_bin, write_hdf5
from treadle.errors import InputError

INPUTS = Path(__file__).resolve().parents[1] / "tests" / "inputs"
SPLINTERS = [*b'" , ; { } [ ] : \\ > null NaN 1e999 \\ud800 \xff \x00 \xef\xbb\xbf'.split(), b"\n", b"\r", b"\t"]
VALUES = [None, True, 0, -1, 1.5, float("nan"), 10**30, "", " ", "[", "{}", "user", [], [[]], [1], [None], [{}], {}]
KEYS = ["data", "qas", "train"]
for table in (NAMES, MESSAGE_NAMES, INNER_NAMES):
    KEYS += [names[0] for names in table.values()]


def samples(folder: Path) -> dict[str, bytes]:
    write_bin(folder / "tokens.bin", np.arange(300))
    write_hdf5(folder / "tokens.h5", [np.arange(300)], "bytes", 0)
    files = [path for path in sorted(INPUTS.rglob("*_*.*")) if path.is_file()]
    paths = [*files, *INPUTS.glob("*/*.arrow"), folder / "tokens.bin", folder / "tokens.h5"]
    questions = [{"question": "Who?", "answers": [{"text": "Ann"}]}]
    return {path.name: path.read_bytes() for path in paths} | {
        "proteins.fasta": b">one\nMKVLA\nGG\n>two\nmkv*\n",
        "ids.jsonl": b'{"input_ids": [1, 2, 3]}\n',
        "contexts.jsonl": b'{"id": "r", "context": "C", "fields": [{"prompt": "P", "target": "T", "keep": true}]}\n',
        "squad.json": json.dumps({"data": [{"paragraphs": [{"context": "Ann ran.", "qas": questions}]}]}).encode(),
    }


def damage_bytes(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        span = rng.randint(1, 20)
        before, after = data[:at], data[at:]
        changes = [b"", after[span:], after[:span] * 3 + after, rng.choice(SPLINTERS) + after]
        one_wrong_byte = rng.randbytes(1) + after[1:]
        changes += [one_wrong_byte] * 3  # the likeliest to get past the first checks
        data = before + rng.choice(changes)
    return data


def damage_value(value: Any, rng: random.Random) -> Any:
    """Still JSON, but with a part of another type or name."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    keys = list(value) if isinstance(value, dict) else range(len(value))
    key = rng.choice(keys)
    if isinstance(value, dict) and rng.random() < 0.2:
        value[rng.choice(KEYS)] = value.pop(key) if rng.random() < 0.5 else rng.choice(VALUES)
    else:
        value[key] = damage_value(value[key], rng)
    return value


def damage(name: str, data: bytes, rng: random.Random) -> bytes:
    if name.endswith((".json", ".jsonl")) and rng.random() < 0.5:
        value = json.loads(data if name.endswith(".json") else data.splitlines()[0])
        return json.dumps(damage_value(value, rng)).encode()
    if rng.random() < 0.1:
        data = rng.choice([gzip.compress(data, mtime=0), pyarrow.compress(data, "zstd", asbytes=True)])
    return damage_bytes(data, rng)


def read(path: str, rng: random.Random) -> None:
    if is_token_file(path):
        tokens = open_token_file(path).tokens
        assert len(tokens[:1000]) == min(len(tokens), 1000)
        return
    kinds = () if rng.random() < 0.7 else (rng.choice(list(NEEDS)),)
    options = ReadOptions(kinds, skip_bad_records=rng.random() < 0.3, labels_optional=rng.random() < 0.2)
    for record in read_records([path], options):
        json.dumps(record.fields, ensure_ascii=False).encode()  # what is read can be printed and tokenized


def fuzz(folder: Path, rounds: int, seed: int, hang_seconds: float | None = None) -> Counter[str]:
    originals = list(samples(folder).items())
    outcomes = Counter[str]()
    for number in range(rounds):
        rng = random.Random(f"{seed}/{number}")
        name, data = rng.choice(originals)
        path = folder / f"{number}-{name}"
        path.write_bytes(damage(name, data, rng))
        if hang_seconds:
            faulthandler.dump_traceback_later(hang_seconds, exit=True)
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                read(str(path), rng)
            outcomes["read"] += 1
        except InputError as error:
            if str(path) in str(error):
                outcomes["refused"] += 1
            else:
                outcomes[f"{path}: not named in {error}"] += 1
        except Exception as error:
            outcomes[f"{path}: {error!r:.200}"] += 1
            continue
        path.unlink()
    return outcomes


def main(rounds: int = 20_000, seed: int = 0) -> None:
    folder = Path(tempfile.mkdtemp(prefix="treadle-fuzz-"))
    print(f"A file that fails or hangs stays in {folder}", flush=True)
    outcomes = fuzz(folder, rounds, seed, hang_seconds=20)
    faulthandler.cancel_dump_traceback_later()
    for outcome, count in outcomes.most_common():
        print(count, outcome)
    if outcomes.keys() - {"read", "refused"}:
        raise SystemExit(1)


if __name__ == "__main__":
    tyro.cli(main)
