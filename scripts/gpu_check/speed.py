"""Training steps at sizes that fill a card: the `dense` and `moe-d512` presets, and `dense`'s shape in transformers."""

import statistics
import time
from functools import partial
from pathlib import Path

import torch

from treadle.job import Job
from treadle.ops import device as devices
from treadle.ops import kernels
from treadle.step import Trainer

from support import job, write_ids

WARMUP_STEPS = 2
TIMED_STEPS = 3
SMALL = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2, "vocab_size": 512}
"""For a CPU, where only the check itself is being tested."""


def preset_job(name: str, device: str, folder: Path) -> Job:
    """The preset's own batch on a large card. A small card takes less of it, to end in time."""
    changes: dict = {"data": write_ids(folder / "ids.jsonl", [1500] * 400), "holdout": 0}
    if device == "cpu":
        return job(name, **changes, model=SMALL, seq_len=128, batch_rows=4, steps=100)
    if devices.total_memory(devices.choose(device)) < 40 * 2**30:
        changes["batch_rows"] = 8
    return job(name, **changes, compile=device == "cuda" and kernels.has_triton())


def figures(built: Job, device: torch.device, seconds: list[float]) -> dict:
    step_seconds = statistics.median(seconds[WARMUP_STEPS:])
    rate = built.settings.batch_rows * built.seq_len / step_seconds
    peak = devices.peak_flops(devices.describe(device))
    return {
        "tokens_per_s": rate,
        "mfu": None if peak is None else 3 * built.model.flops(built.seq_len).nominal * rate / peak,
        "step_seconds": step_seconds,
        "first_step_seconds": seconds[0],
        "batch": [built.settings.batch_rows, built.seq_len],
        "peak_memory_mb": devices.peak_memory_mb(device),
    }


def treadle_speed(name: str, device: str, folder: Path) -> dict:
    built = preset_job(name, device, folder)
    trainer = Trainer(built)
    seconds: list[float] = []
    while len(seconds) < WARMUP_STEPS + TIMED_STEPS:
        result = trainer.step(len(seconds))
        if not result.overflowed:  # such a step makes no update, and would look fast
            assert result.finite, "a step was not finite"
            seconds.append(result.seconds)
    layout = trainer.layout
    return figures(built, layout.device, seconds) | layout.execution.record(layout.micro)


def transformers_speed(device_name: str, folder: Path) -> dict:
    """GPT-2 of the same shape and batch, with SDPA, fused AdamW, and its blocks and loss compiled."""
    import transformers

    built = preset_job("dense", device_name, folder)
    device = devices.choose(device_name)
    shape = built.model.config
    config = transformers.GPT2Config(
        vocab_size=shape.vocab_size,
        n_positions=built.seq_len,
        n_embd=shape.hidden_size,
        n_layer=shape.num_hidden_layers,
        n_head=shape.num_attention_heads,
        activation_function=shape.activation,
        tie_word_embeddings=False,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        use_cache=False,
    )
    with device:
        model = transformers.GPT2LMHeadModel(config).train()
    # A block at a time, as compiling all 24 at once would take most of the time that the check has.
    backend = "inductor" if device.type == "cuda" and kernels.has_triton() else "eager"
    for block in model.transformer.h:
        block.compile(backend=backend)
    model.loss_function = torch.compile(model.loss_function, backend=backend)

    dtype = devices.compute_dtype(device, built.settings.precision)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**10, enabled=dtype == torch.float16)
    # It stores its logits, so a row takes about 2 GiB beside the weights and the optimizer's 6.
    rows_that_fit = max(1, (devices.total_memory(device) // 2**30 - 8) // 2)
    batch_rows = built.settings.batch_rows
    micro_rows = max(rows for rows in range(1, rows_that_fit + 1) if batch_rows % rows == 0)

    def timed_step() -> float:
        started = time.perf_counter()
        microbatches = torch.randint(shape.vocab_size, (batch_rows, built.seq_len), device=device).split(micro_rows)
        for tokens in microbatches:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(input_ids=tokens, labels=tokens).loss / len(microbatches)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        devices.synchronize(device)
        return time.perf_counter() - started

    seconds = [timed_step() for _ in range(WARMUP_STEPS + TIMED_STEPS)]
    return figures(built, device, seconds) | {"backend": backend, "micro_rows": micro_rows}


BENCHMARKS = {
    "bench-dense": partial(treadle_speed, "dense"),
    "bench-transformers": transformers_speed,
    "bench-moe": partial(treadle_speed, "moe-d512"),
}
