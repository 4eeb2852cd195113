"""The dense recipe against worked values, and its independence of how a step is split."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from treadle import collectives
from treadle.batch import Batch
from treadle.data.stream import BatchSizes, ByEpoch, Epochs, Rows, Stream
from treadle.data.tokens.store import Tokens
from treadle.data.windows import EvalWindows, Span, Windows, hold_out
from treadle.errors import InputError
from treadle.models.parameters import specs
from treadle.step import Trainer

from support import assert_identical, job, logged, refused, relative_error, run, summary, weights, write_ids
from support.forking import Processes, join

EOS = 255


def flat(path, ids):
    np.asarray(ids, "<u2").tofile(path)
    return str(path)


def random_ids(count, seed=0):
    """With documents of very unequal length."""
    draw = np.random.default_rng(seed)
    ending = draw.random(count) < np.where(np.arange(count) // 32 % 2, 0.5, 0.02)
    return np.where(ending, EOS, draw.integers(EOS, size=count))


def span(ids, eos_id=None):
    return Span.whole(Tokens(ids=np.asarray(ids), eos_id=eos_id, place="", content="", key="", largest=(max(ids), "")))


def first_step(built):
    trainer = Trainer(built)
    return trainer.backward(0).loss, dict(trainer.optimizer.gradients())


def logits(model, batch):
    return model.head().logits(model(batch).hidden).detach()


@pytest.mark.parametrize(
    ("recipe", "count"),
    [("dense", 406_359_168), ("dense-small", 77_031_552), ("dense-smoke", 13_356_928), ("dense-tiny", 42_944)],
)
def test_parameter_counts(recipe, count):
    model = job(recipe).model
    assert model.parameter_count() == count
    assert all(parameter.is_meta for parameter in model.parameters())


def test_matrices_and_embeddings_decay_and_vectors_do_not():
    built = job("dense-tiny")
    sizes = {0.0: 0, 0.1: 0}
    for name, spec in specs(built.model).items():
        sizes[built.optimizer.rule(spec.role).decay] += built.model.get_parameter(name).numel()
    assert sizes == {0.1: 41_984, 0.0: 960}


@pytest.mark.parametrize("seed", range(3))
def test_the_first_loss_is_a_little_above_uniform(seed):
    loss, _ = first_step(job("dense-tiny", batch_rows=16, seed=seed))
    assert 0.05 < loss - math.log(256) < 0.3


def test_a_token_changes_no_earlier_logit():
    model = Trainer(job("dense-tiny")).job.model
    ids = list(range(32))
    for place in (1, 13, 31):
        before, after = logits(model, Batch.of_documents([ids, [*ids[:place], 200, *ids[place + 1 :]]]))
        assert torch.equal(before[:place], after[:place])
        assert not torch.equal(before[place], after[place])
    with pytest.raises(InputError, match="32 positions"):
        model(Batch.of_documents([range(33)]))


def test_windows_share_one_token():
    windows = Windows(span(range(1000)), 10)
    last = windows.take(np.array([98]))
    assert len(windows) == 99
    assert (last.tokens.tolist(), last.targets.tolist()) == ([list(range(980, 990))], [list(range(981, 991))])
    assert last.weights.all()
    assert len(Windows(span(range(1001)), 10)) == 100


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize("count", [2, 32, 33, 34, 500])
def test_evaluation_rows_cover_each_target_once(count, isolate):
    ids = np.where(random_ids(count) == EOS, EOS, 1000 + np.arange(count))
    rows = EvalWindows(span(ids, EOS), 32, isolate=isolate)
    batch = rows.take(np.arange(len(rows)))
    assert batch.targets[batch.weights > 0].tolist() == ids[1:][(ids[:-1] != EOS) | (not isolate)].tolist()


def test_the_held_out_part_is_measured_in_bytes_and_capped(monkeypatch):
    tokens, lengths = span([1] * 900 + [0] * 100).tokens, np.array([1, 11])
    assert len(hold_out(tokens, 0.0105, lengths)[1]) == 100
    assert len(hold_out(tokens, 0.1, None)[1]) == 99
    monkeypatch.setattr("treadle.data.windows.MAX_HELD_OUT", 64)
    assert [len(hold_out(tokens, share, None)[1]) for share in (0.02, 0.5)] == [19, 63]


def test_fault_26_an_epoch_over_three_ranks_yields_each_window_once_whatever_is_read_ahead(tmp_path):
    data = flat(tmp_path / "ids.bin", range(1000))
    built = job("dense-smoke", data=data, holdout=0, seq_len=10, batch_rows=9, epochs=2)

    def starts(steps):
        parts = {(s, a): built.stream.rows(s, a, a + 3).tokens[:, 0].tolist() for s in steps for a in (6, 0, 3)}
        return [start for key in sorted(parts) for start in parts[key]]

    order = starts(range(22))
    assert sorted(order[:99]) == sorted(order[99:]) == list(range(0, 990, 10))
    assert order[:99] != order[99:]
    assert starts(reversed(range(22))) == order


def test_the_default_schedule():
    optimizer = job("dense").optimizer
    rates = {0: 1.5e-7, 1999: 3e-4, 2000: 3e-4, 14_000: 2.604594e-4, 26_000: 1.65e-4, 50_000: 3e-5, 60_000: 3e-5}
    assert {step: optimizer.settings.lr * optimizer.factor(step) for step in rates} == pytest.approx(rates, rel=1e-6)


def test_five_steps_equal_a_plain_pytorch_loop():
    settings = {"batch_rows": 4, "steps": 5, "optim": {"lr": 0.01, "clip": 0.1}}
    trainer, plain = Trainer(job("dense-tiny", **settings)), Trainer(job("dense-tiny", **settings)).job
    parameters = list(plain.model.parameters())
    groups = [{"params": [p for p in parameters if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for step in range(5):
        batch = plain.stream.rows(step, 0, 4)
        scores = plain.model.head().logits(plain.model(batch).hidden)[batch.weights > 0]
        loss = torch.nn.functional.cross_entropy(scores, batch.targets[batch.weights > 0])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.1)
        for group in optimizer.param_groups:
            group["lr"] = 0.01 * plain.optimizer.factor(step)
        optimizer.step()
        done = trainer.step(step)
        assert (done.loss, done.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    assert relative_error(trainer.job.model.state_dict(), plain.model.state_dict()) < 1e-5


class Given(Rows, Stream):
    """One batch, as a data set and as every step's."""

    def __init__(self, batch):
        self.batch = batch

    def __len__(self):
        return len(self.batch)

    def take(self, indices):
        return self.batch[indices]

    def size(self, step):
        return len(self.batch)

    def rows(self, step, start, stop):
        return self.batch[start:stop]


def examples(lengths):
    return Batch.of_documents([np.random.default_rng(n).integers(256, size=length) for n, length in enumerate(lengths)])


def splits(folder):
    """What this process, alone or as a rank, makes of each case."""
    join()
    unequal = examples([2, 3, 32, 2, 30, 31, 32, 9])
    masked = replace(unequal, weights=unequal.weights * (torch.arange(8) < 4)[:, None])
    found = {}
    for rows in (8, 2, 1):
        for isolate in (False, True):
            more = {"isolate_documents": True, "eos_id": EOS} if isolate else {}
            built = job("dense-tiny", data=str(folder / "ids.bin"), batch_rows=8, steps=5, micro_rows=rows, **more)
            found["isolated" if isolate else "windows", rows] = first_step(built)
        for name, batch in {"unequal": unequal, "masked": masked, "unmasked": unequal[:4]}.items():
            found[name, rows] = first_step(replace(job("dense-tiny", micro_rows=rows), stream=Given(batch)))
        layout = Trainer(job("dense-tiny", micro_rows=rows)).layout
        found["evaluation", rows] = layout.measure(Given(examples(2 + np.arange(101) % 30)))
    for count in (7, 1):
        data = Given(examples(2 + 2 ** np.arange(count) % 29))
        stream = ByEpoch(data, BatchSizes(5), Epochs(count, 0))
        trainer = Trainer(replace(job("dense-tiny"), stream=stream))
        found["epoch", count] = [trainer.step(step).sums for step in range(stream.steps_for(1))]
    if collectives.rank() == 0:
        torch.save(found, folder / f"{collectives.ranks()}.pt")


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """From a number of ranks to its results."""
    folder = tmp_path_factory.mktemp("splits")
    flat(folder / "ids.bin", random_ids(2000))

    def results(ranks):
        if not (folder / f"{ranks}.pt").exists():
            Processes(splits, folder, ranks=ranks).succeed() if ranks > 1 else splits(folder)
        return torch.load(folder / f"{ranks}.pt", weights_only=False)

    return results


def on(*counts):
    return pytest.mark.parametrize("ranks", [pytest.param(n, marks=[pytest.mark.slow] * (n > 1)) for n in counts])


def assert_same_step(got, want):
    assert got[0] == pytest.approx(want[0], rel=1e-5)
    assert relative_error(got[1], want[1]) < 1e-5


@on(1, 2)
@pytest.mark.parametrize("case", ["windows", "isolated", "unequal"])
def test_fault_01_microbatches_and_ranks_change_neither_loss_nor_gradients(case, ranks, split):
    for rows in (8, 2, 1):
        assert_same_step(split(ranks)[case, rows], split(1)[case, 8])


@on(1, 2)
def test_fault_02_a_microbatch_or_a_rank_without_targets_counts_for_nothing(ranks, split):
    for rows in (8, 2, 1):
        assert_same_step(split(ranks)["masked", rows], split(1)["unmasked", 8])


def test_fault_02_a_whole_step_without_targets_changes_nothing():
    trainer = Trainer(replace(job("dense-tiny"), stream=Given(examples([5, 9]).blank())))
    before = {name: tensor.clone() for name, tensor in trainer.state().items()}
    assert trainer.step(0).finite
    assert_identical(trainer.state(), before)


@on(1, 2, 4)
@pytest.mark.parametrize("count", [7, 1])
def test_fault_25_rows_that_do_not_divide_by_the_ranks_are_each_used_once(count, ranks, split):
    got, want = split(ranks)["epoch", count], split(1)["epoch", count]
    assert sum(step.tokens for step in got) == sum(2 + 2 ** np.arange(count) % 29)
    assert [step.terms for step in got] == [pytest.approx(step.terms, rel=1e-5) for step in want]


@on(1, 2, 3)
def test_fault_27_evaluation_is_the_same_on_any_ranks_and_batch_size(ranks, split):
    for rows in (8, 2, 1):
        sums = split(ranks)["evaluation", rows]
        assert sums["weight"] == sum(1 + np.arange(101) % 30)
        assert relative_error(sums["loss"], split(1)["evaluation", 8]["loss"]) < 1e-6


def test_evaluating_changes_no_weight_and_gives_the_same_figures_again(tmp_path):
    words = ["train", "dense-tiny", "--data", flat(tmp_path / "a.bin", random_ids(900)), "--steps", 6]
    words += ["--eval-data", flat(tmp_path / "b.bin", random_ids(300, seed=1)), "--batch-rows", 4]
    for every in (0, 2):
        run(*words, "--eval-every", every, "--model.residual-dropout", 0.1, "--out", tmp_path / str(every))
    assert_identical(weights(tmp_path / "2"), weights(tmp_path / "0"))
    assert list(logged(tmp_path / "2", "eval/loss")) == list(logged(tmp_path / "2", "eval/train/loss")) == [2, 4, 6]
    first, second = (json.loads(run("eval", tmp_path / "2", "--data", tmp_path / "b.bin", "--json").out) for _ in "12")
    assert first == second
    assert (first["tokens"], first["bpb"]) == (299, None)
    assert first["loss"] == pytest.approx(summary(tmp_path / "2")["eval"]["loss"], rel=1e-6)


def test_the_rows_that_are_evaluated_do_not_depend_on_the_seed(tmp_path):
    data = write_ids(tmp_path / "ids.jsonl", [50] * 200)
    sets = [job("dense-tiny", data=data, seed=seed, eval_rows=3).evaluations[0].sets["ids"] for seed in (1, 2)]
    assert len(sets[0]) == 3
    assert torch.equal(*(rows.take(np.arange(3)).tokens for rows in sets))


def test_it_learns_a_cycle(tmp_path):
    data, out = flat(tmp_path / "cycle.bin", np.arange(8193) % 251), tmp_path / "run"
    flags = ["--batch-rows", 8, "--steps", 150, "--schedule.warmup-steps", 10, "--optim.lr", 1e-2, "--holdout", 0]
    run("train", "dense-tiny", "--data", data, "--out", out, *flags)
    assert logged(out)[150] < 0.1
    assert run("sample", out, "--prompt", "7 8", "--max-tokens", 40, "--temperature", 0).out.split() == [
        str(n) for n in range(9, 49)
    ]


def test_editing_an_isolated_document_changes_no_other():
    model = Trainer(job("dense-tiny")).job.model
    ids = [1, 2, 3, EOS, 4, 5, 6, 7, EOS, 8, 9]
    edited = [*ids[:5], 99, *ids[6:]]
    others = torch.tensor([1, 1, 1, 1, 0, 0, 0, 0, 0, 1]).bool()
    for isolate in (True, False):
        rows = [Windows(span(these, EOS), 10, isolate=isolate).take(np.array([0])) for these in (ids, edited)]
        assert torch.equal(*(logits(model, row)[0, others] for row in rows)) == isolate
    row = Windows(span(ids, EOS), 10, isolate=True).take(np.array([0]))
    assert row.positions.tolist() == [[0, 1, 2, 3, 0, 1, 2, 3, 4, 0]]
    assert row.weights.tolist() == [[1, 1, 1, 0, 1, 1, 1, 1, 0, 1]]


def test_eval_isolates_the_documents_of_a_flat_file_as_training_did(tmp_path):
    data, out = flat(tmp_path / "a.bin", random_ids(300)), tmp_path / "run"
    other = flat(tmp_path / "b.bin", random_ids(300, seed=1))
    words = ["train", "dense-tiny", "--data", other, "--eval-data", data, "--steps", 1, "--batch-rows", 2, "--out", out]
    assert "--eos-id would have no effect" in refused(*words, "--eos-id", EOS)
    run(*words, "--isolate-documents", "--eos-id", EOS)
    again = json.loads(run("eval", out, "--data", data, "--json").out)
    assert again["tokens"] == summary(out)["eval"]["tokens"] == sum(random_ids(300)[:-1] != EOS)
