"""Generating from a training model's live weights, under each layout, against one process."""

import json

import pytest

from treadle import collectives
from treadle.errors import SettingsError
from treadle.generate.generator import Generator, Request
from treadle.settings.sampling import Sampling
from treadle.step import Trainer

from support import job, write_ids
from support.forking import Processes, join

LAYOUTS = [
    ("dense", {"shard": 2}),
    ("dense", {"pipeline": 2}),
    ("moe", {"expert": 2}),
    ("moe", {"pipeline": 2, "schedule": "dualpipe-v"}),
]


def trainer_of(kind, folder, **changes):
    shape = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    if kind == "dense":
        recipe, shape = "dense-tiny", shape | {"tie_word_embeddings": True, "head_bias": False}
    else:
        recipe, shape = "moe-laptop", shape | {"num_experts": 6, "moe_intermediate_size": 8, "gated_norm_rank": 1}
    run = {"data": folder / "ids.jsonl", "steps": 3, "seq_len": 12, "batch_rows": 8, "schedule.warmup_steps": 0}
    return Trainer(job(recipe, model=shape, optim={"lr": 0.02, "eps": 1e-4}, **run, **changes))


def figures(trainer, count=4):
    """Each step's loss, and what is drawn after it."""
    losses, logprobs = [], []
    for step in range(3):
        losses.append(trainer.step(step).loss)
        if count:
            with trainer.layout.inference() as model:
                generator = Generator(model, Sampling(max_tokens=3), memory=trainer.layout.inference_memory())
                requests = [Request([5, 6, 7, 8][: n + 1], (step, n)) for n in range(count)]
                logprobs.append([value for one in generator.complete(requests) for value in one.logprobs])
    return losses, logprobs


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    write_ids(folder / "ids.jsonl", [100] * 20, vocab_size=37)
    for kind in ("dense", "moe"):
        (folder / kind).write_text(json.dumps(figures(trainer_of(kind, folder))))
    return folder


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_generating_leaves_the_run_unchanged(kind, alone):
    losses, logprobs = json.loads((alone / kind).read_text())
    assert figures(trainer_of(kind, alone), count=0)[0] == losses
    assert logprobs[0] != logprobs[1]


def compare_layouts(folder):
    join()
    for kind, layout in LAYOUTS:
        wanted_losses, wanted_logprobs = json.loads((folder / kind).read_text())
        # The ranks have unequal amounts of work.
        trainer = trainer_of(kind, folder, layout=layout)
        losses, logprobs = figures(trainer, count=4 - collectives.rank())
        assert losses == pytest.approx(wanted_losses, rel=1e-5)
        for got, wanted in zip(logprobs, wanted_logprobs, strict=True):
            assert got == pytest.approx(wanted[: len(got)], abs=1e-4)
    trainer.layout._spare_bytes = 1000
    with pytest.raises(SettingsError, match="each rank holds the whole model"), trainer.layout.inference():
        pass


@pytest.mark.slow
def test_every_layout_draws_what_one_process_does(alone):
    processes = Processes(compare_layouts, alone, ranks=2)
    processes.wait_for(lambda: False)
    assert not any(processes.wait(30)), processes.output
