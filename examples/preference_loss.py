"""`dpo` with another loss for each pair: the hinge of SLiC (Zhao et al. 2023), which ignores a pair once it is won.

treadle train examples/preference_loss.py --init runs/chat --data pairs.jsonl
"""

from dataclasses import replace

import torch

import treadle

RECIPE = "dpo"


def hinge(chosen: treadle.Reply, rejected: treadle.Reply, settings: treadle.PreferenceSettings) -> torch.Tensor:
    """A loss for each pair. treadle takes their mean over the whole step, however that is split."""
    return torch.relu(1 - settings.beta * (chosen.log_ratio - rejected.log_ratio))


def build(settings: treadle.PreferenceSettings) -> treadle.Job:
    job = treadle.build(settings)
    return replace(job, objective=treadle.PairObjective(hinge, job.settings))
