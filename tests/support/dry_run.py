"""One rank of many, through the real sharded layout, on tensors that have no memory and a group that sends nothing.

In tests/, python -m support.dry_run prints the comparison for a model of 6.7 billion parameters.
"""

from unittest import mock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from treadle.analysis.hardware import Hardware
from treadle.analysis.layouts import place
from treadle.collectives import local
from treadle.models.parameters import specs
from treadle.ops import attention, loss
from treadle.parallel.choose import make_layout
from treadle.step import accumulate_gradients

from support import job

MEMORY = 2**40
LLAMA = {"gated_mlp": True, "activation": "silu", "norm": "rms", "positions": "rotary", "vocab_size": 32000}


def planned_over_tracked(width, layers, recompute, ranks=64):
    shape = LLAMA | {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": width // 128}
    shape["intermediate_size"] = 43 * width // 16
    settings = {"seq_len": 2048, "batch_rows": ranks, "micro_rows": 1, "recompute": recompute, "layout.shard": ranks}
    settings |= {"precision": "fp32"} | {f"model.{key}": value for key, value in shape.items()}
    built = job("dense", ranks=ranks, **settings)
    # As many CPUs, because the tracker sees the tensors of the CPU's kernels.
    hardware = Hardware("cpu", ranks, torch.device("cpu"), MEMORY, None, here=False)
    planned = place(built, hardware, built.settings).peak_bytes / 2**20
    tracked = tracked_peak(built) / 2**20
    print(f"{width} x {layers}, recompute {recompute}: planned {planned:,.0f} MiB, tracked {tracked:,.0f} MiB")
    return planned / tracked


def tracked_peak(job):
    dist.init_process_group("fake", rank=0, world_size=job.settings.ranks, store=FakeStore())
    batch = job.stream.rows(0, 0, 1)
    roles = specs(job.model)
    with mock.patch("treadle.ops.device.total_memory", return_value=MEMORY):
        layout = make_layout(job)
    layout.connect()
    layout.place({})  # this rank's shards are real, and small
    with (
        # These two look at values, which fake tensors lack.
        mock.patch.object(attention.Mask, "whole_rows", True),
        mock.patch.object(loss, "at_targets", lambda *parts: [part.flatten(0, 1) for part in parts]),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        job.model.to_empty(device="cpu")
        job.optimizer.bind(dict(job.model.named_parameters()), roles)
        tracker = FSDPMemTracker(layout.model_with_loss)
        with tracker:
            accumulate_gradients(layout, job.optimizer, [batch], {"cross_entropy": 1.0})
    dist.destroy_process_group()
    state = sum(4 * local(slot).numel() for slot in job.optimizer.slots.values())
    return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"] + state


if __name__ == "__main__":
    for recompute in ("none", "all"):
        planned_over_tracked(4096, 32, recompute)
