"""First steps against TRL's, on recorded completions, however the step is cut."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from treadle.inference.rewards import Score
from treadle.recipes.rl.advantages import advantages
from treadle.recipes.rl.experience import Experience
from treadle.recipes.shared.rollouts import Rollout, Sampler
from treadle.step import Trainer

from support import job
from support.forking import Processes, join
from support.post import assert_first_step, case_of, each_set

PRESETS = {"rl_grpo": "grpo", "rl_dr_grpo": "dr-grpo", "rl_dapo": "dapo", "rl_gspo": "gspo", "rl_cispo": "cispo"}
NAMES = ["rl_default", "rl_unscored", "rl_kl_cool", *PRESETS]


@dataclass(frozen=True)
class RecordedSampler(Sampler):
    groups: list = ()

    def draw(self, layout, wanted):
        rollouts = []
        for (*_, number), prompt in wanted.items():
            group = self.groups[prompt]
            assert self.prompts[prompt].ids.tolist() == group["prompt_ids"]
            ids = group["completion_ids"][number]
            logprobs = np.array(group["old_logprobs"][number], np.float32)
            rollouts.append(Rollout(prompt, np.array(ids), logprobs, str(number), ids[-1] in self.stop_ids))
        return rollouts


@dataclass
class RecordedExperience(Experience):
    old_as_drawn: bool = False

    def score(self, rollouts, group_size):
        return [Score(self.sampler.groups[one.prompt]["rewards"][int(one.text)], {}) for one in rollouts]

    def step(self, layout, step, batches):
        prepared = super().step(layout, step, batches)
        if not self.old_as_drawn:
            return prepared
        batches = [replace(one, extras={**one.extras, "old": one.extras["drawn"]}) for one in prepared.batches]
        return prepared._replace(batches=batches)


def groups_of(folder, name):
    groups = [json.loads(line) for line in (folder / "rollouts.jsonl").read_text().splitlines()]
    unscored = case_of(folder, name)["settings"].get("unscored")
    if unscored:
        groups[unscored[0]]["rewards"][unscored[1]] = None
    return groups


def narrow(folder, name):
    """Settings that leave room for one or two completions in a microbatch."""
    longest = max(len(group["prompt_ids"]) for group in groups_of(folder, name))
    return {"seq_len": longest + case_of(folder, name)["settings"]["max_tokens"], "micro_rows": 1}


def assert_golden(folder, name, **changes):
    case = case_of(folder, name)
    groups = groups_of(folder, name)
    given = {key: value for key, value in case["settings"].items() if key not in ("old", "unscored")}
    given["surrogate"] = given.pop("loss")
    if name in PRESETS:  # the rest is the preset's to know
        given = {key: value for key, value in given.items() if key in ("max_tokens", "cap")}
    if case["frozen"]:
        given["reference"] = str(folder / case["frozen"])
    given |= {"init": str(folder / case["init"]), "data": [str(folder / case["data"])], "reward": ["regex:.*"]}
    given |= {"holdout": 0, "steps": 1, "refill": 0, "batch_rows": len(groups), "group_size": len(groups[0]["rewards"])}
    built = job(PRESETS.get(name, "rl"), **given, **changes)

    real = built.prepare
    sampler = RecordedSampler(**vars(real.sampler), groups=groups)
    old = "old" in case["settings"]
    recorded = RecordedExperience(real.settings, sampler, real.rewards, real.sources, real.reference, old_as_drawn=old)
    trainer = Trainer(replace(built, prepare=recorded))
    result = assert_first_step(folder, name, trainer)
    assert result.sums.reported["tokens"] == pytest.approx(case["figures"]["targets"])
    for figure in case["figures"].keys() & {"clipped", "kl"}:
        assert result.figures[figure] == pytest.approx(case["figures"][figure], abs=1e-4), (name, figure)
    return len(trainer.prepare(0, trainer.read(0)).batches)


@each_set
@pytest.mark.parametrize("name", NAMES)
def test_fault_36_golden_first_step_in_one_microbatch_and_in_many(folder, name):
    assert assert_golden(folder, name, seq_len=2048) == 1
    assert assert_golden(folder, name, **narrow(folder, name)) > 3


def golden_on_ranks(folder):
    join()
    folder = Path(folder)
    for name in NAMES:  # three groups, so the ranks part within one
        assert_golden(folder, name, **narrow(folder, name))
        assert_golden(folder, name, **narrow(folder, name), **{"layout.shard": 2})


@each_set
def test_fault_36_golden_first_steps_with_groups_split_over_two_ranks(folder):
    Processes(golden_on_ranks, folder, ranks=2).succeed()


@each_set
@pytest.mark.parametrize("name", NAMES)
def test_golden_advantages(folder, name):
    case = case_of(folder, name)
    got = advantages([group["rewards"] for group in groups_of(folder, name)], case["settings"]["scale"])
    assert [value for group in got for value in group] == pytest.approx(case["figures"]["advantages"], abs=1e-6)


def test_fault_50_an_unscored_completion_has_no_advantage_and_moves_no_other():
    assert advantages([[-1, -3, None]], "none") == [[1, -1, 0]]
    assert advantages([[0.1, 0.1, 0.1], [2, None], [None, None]], "step") == [[0, 0, 0], [0, 0], [0, 0]]
