"""Microbatches side by side on a CPU's cores, against the same ones in turn."""

import threading
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from treadle.models.decoder.model import Decoder
from treadle.objectives.tokens import TokenObjective
from treadle.ops.twins import slow_twins
from treadle.parallel import microbatch
from treadle.step import Trainer

from support import families, job


@pytest.fixture
def cores(monkeypatch):
    """Sets their number. Even a tiny model then gets a worker for each."""
    monkeypatch.setattr(microbatch, "WORKER_VALUES", 1)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def stepped(name, folder, **changes):
    trainer = Trainer(families.tiny_job(name, folder, batch_rows=6, **changes))
    trainer.layout.micro = replace(trainer.layout.micro, rows=trainer.job.model.row_group or 1)
    generator = torch.Generator().manual_seed(0)
    threads = set()
    with torch.no_grad():
        for weight in trainer.layout.trained().values():  # many start at zero, and would hide what lies behind them
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
    trainer.job.model.register_forward_hook(lambda *_: threads.add(threading.get_ident()))
    sums = trainer.backward(1).sums
    return (sums.terms, sums.statistics, trainer.optimizer.gradients()), len(threads)


@pytest.mark.parametrize("name", ["dense", "moe", "looped", "encoder", "classifier"])
def test_workers_give_the_step_of_one_and_always_the_same_bits(name, cores, tmp_path):
    folder = families.prepare(tmp_path)
    cores(1)
    want, threads = stepped(name, folder)
    assert threads == 1
    cores(2)
    got, threads = stepped(name, folder)
    again, _ = stepped(name, folder)
    assert threads == torch.get_num_threads() == 2
    assert_close(got, want)
    assert_close(again, got, rtol=0, atol=0)


def test_workers_on_the_fast_products_give_the_step_of_the_slow_twins(cores, tmp_path):
    folder = families.prepare(tmp_path)
    large = {"model.depth": 4, "seq_len": 64}
    cores(1)
    with slow_twins():
        want, _ = stepped("dense", folder, **large)
    cores(2)
    got, threads = stepped("dense", folder, **large)
    assert threads == 2
    assert_close(got, want)


def test_dropout_takes_its_microbatches_in_turn(cores, tmp_path):
    folder = families.prepare(tmp_path)
    steps = []
    for count in (1, 2):
        cores(count)
        steps.append(stepped("dense", folder, **{"model.dropout": 0.3})[0])
    assert_close(*steps)


@pytest.mark.parametrize("part", ["model", "objective"])
@pytest.mark.parametrize(("members", "workers"), [({}, 1), ({"stateless": True}, 2)])
def test_a_subclass_gets_workers_only_if_it_asks_for_them(part, members, workers, cores, tmp_path):
    cores(2)
    built = families.tiny_job("dense", families.prepare(tmp_path))
    parent = {"model": Decoder, "objective": TokenObjective}[part]
    getattr(built, part).__class__ = type("Own", (parent,), members)
    assert Trainer(built).layout.micro.workers == workers


def test_a_workers_error_reaches_the_caller(cores, tmp_path):
    cores(2)
    trainer = Trainer(families.tiny_job("dense", families.prepare(tmp_path)))

    def fail_in_other_threads(*_):
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError

    trainer.job.model.register_forward_hook(fail_in_other_threads)
    with pytest.raises(ZeroDivisionError):
        trainer.backward(0)
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize(
    ("recipe", "changes", "cores", "workers"),
    [
        ("moe-laptop", {"batch_rows": 8, "seq_len": 512}, 2, 2),
        ("moe-laptop", {"batch_rows": 8, "seq_len": 512}, 1, 1),
        ("moe-laptop", {"batch_rows": 3, "seq_len": 512}, 2, 1),  # a core would idle for half of the step
        ("moe-laptop", {"batch_rows": 8, "seq_len": 512, "micro_rows": 2}, 2, 1),
        ("quick", {"model.depth": 8}, 2, 2),
        ("quick", {"model.depth": 8, "model.dropout": 0.1}, 2, 1),
        ("quick", {"model.depth": 2}, 2, 1),  # mostly Python, which only one can run at a time
        ("dense", {"batch_rows": 8}, 2, 1),  # a second copy of these gradients would be large
    ],
)
def test_workers_are_chosen_where_they_pay(recipe, changes, cores, workers):
    built = job(recipe, **changes)
    chosen = microbatch.choose_microbatching(built.model, built.settings, torch.device("cpu"), 2**36, 0, cores)
    assert chosen.workers == workers
