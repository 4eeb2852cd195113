"""A checkpoint's tensors, against files that are cut by hand as ranks would cut them."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from treadle.errors import InputError
from treadle.run.checkpoint_tensors import load_shards, read_shards, write_shards

from support import assert_identical

WHOLE = torch.arange(24.0).view(4, 6)


def write_piece(folder, rank, row, column, values):
    places = json.dumps({"a": {"saved_offsets": [row, column]}})
    file = folder / f"shard-{rank:05d}-model-00001-of-00001.safetensors"
    save_file({"a": values.contiguous()}, file, {"DCP_SHARDING_INFO": places})


def test_tensors_of_any_kind_come_back(tmp_path, recwarn):
    state = {
        "scalar": torch.tensor(7),
        "mask": torch.tensor([True, False]),
        "half": torch.randn(3, 2).bfloat16(),
        "transposed": WHOLE.T,
        "empty": torch.ones(0, 2),
    }
    write_shards(tmp_path, state)
    loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    load_shards(tmp_path, loaded)
    assert_identical(loaded, state)
    assert_identical({name: read() for name, read in read_shards(tmp_path).items()}, state)
    assert not [warning for warning in recwarn if warning.category is UserWarning]


def test_pieces_are_joined_along_any_axis(tmp_path):
    write_piece(tmp_path, 1, 0, 0, WHOLE[:3, :2])
    write_piece(tmp_path, 2, 0, 2, WHOLE[:3, 2:])
    write_piece(tmp_path, 3, 3, 0, WHOLE[3:])
    loaded = {"a": torch.zeros(4, 6)}
    load_shards(tmp_path, loaded)
    assert torch.equal(loaded["a"], WHOLE)
    assert torch.equal(read_shards(tmp_path)["a"](), WHOLE)


def test_missing_rows_are_refused(tmp_path):
    write_piece(tmp_path, 2, 2, 0, WHOLE[2:])
    with pytest.raises(InputError, match="only part of a"):
        load_shards(tmp_path, {"a": torch.zeros(4, 6)})
    with pytest.raises(InputError, match="only part of a"):
        read_shards(tmp_path)["a"]()


@pytest.mark.parametrize(("name", "message"), [("a", r"has the shape \[4, 6\] for a"), ("b", "has no b")])
def test_a_checkpoint_of_another_model_is_refused(name, message, tmp_path):
    write_shards(tmp_path, {"a": WHOLE})
    with pytest.raises(InputError, match=message):
        load_shards(tmp_path, {name: torch.zeros(3, 6)})


@pytest.mark.slow
def test_reading_a_model_does_not_import_dcp(tmp_path):
    write_shards(tmp_path, {"model/a": WHOLE})
    program = """
import pathlib, sys
import treadle.api
from treadle.run.finding import checkpoint_weights
total = checkpoint_weights(pathlib.Path(sys.argv[1]))["a"]().sum().item()
print(total, "torch.distributed.checkpoint" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["276.0", "False"]
