"""From a packed batch to each reply's sums, and from those to the loss and the figures. N replies."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle.batch import Batch
from treadle.data.chat.judged_rows import last_slots, sums_by_document
from treadle.inference.reward_model import scores_at_ends
from treadle.models.base import Model, Output
from treadle.objectives.base import Objective
from treadle.objectives.totals import reported
from treadle.ops.logprobs import token_logprobs
from treadle.recipes.preference.losses import PairLoss, Reply, kto
from treadle.recipes.preference.settings import PreferenceSettings

ROUNDING = 2e-6
"""Sums of log-probabilities that differ by less than this share are equal. So a model ties with itself."""

Sums = dict[str, Tensor]


def reply_logprobs(model: Model, batch: Batch, hidden: Tensor) -> Tensor:
    """[N] the log-probability of each whole reply."""
    return sums_by_document(token_logprobs(hidden, model.head(), batch.targets, batch.weights), batch)


def read_replies(model: Model, batch: Batch, output: Output) -> Reply:
    """From the model's output for each token to the values for each reply."""
    ends = last_slots(batch)
    length = sums_by_document(batch.weights, batch)
    logp = score = reference_logp = torch.zeros_like(length)
    if model.task == "reward":
        score = scores_at_ends(model, batch, output.hidden)
    else:
        logp = reply_logprobs(model, batch, output.hidden)
    if "reference" in batch.extras:
        reference_logp = batch.extras["reference"][ends]
    return Reply(logp, reference_logp, length, score, batch.extras["margin"][ends])


class ReplyObjective(Objective):
    """What pairs and KTO share: the implicit reward, and figures that are global sums over global counts."""

    targets_are_tokens = True
    unit: str
    """What the accuracy is a share of."""

    def __init__(self, settings: PreferenceSettings) -> None:
        self.settings = settings

    def losses(self, batch: Batch, replies: Reply) -> tuple[Sums, Sums]:
        """The terms, and the sums for `describe`."""
        raise NotImplementedError

    def terms(self, model: Model, batch: Batch, output: Output) -> Sums:
        terms, sums = self.losses(batch, read_replies(model, batch, output))
        return terms | reported(sums)

    def measure(self, model: Model, batch: Batch, output: Output) -> Sums:
        terms, sums = self.losses(batch, read_replies(model, batch, output))
        for name, count in self.counts(batch).items():
            sums[f"term {name}"] = terms[name]
            sums[f"count {name}"] = torch.tensor(count)
        return sums

    def rewards(self, replies: Reply) -> tuple[Tensor, Tensor]:
        """Each reply's reward, as the metrics show it, and the rounding error below which two rewards tie."""
        if self.settings.trains_reward_model:
            return replies.score, torch.zeros_like(replies.score)
        assert self.settings.beta is not None
        if not self.settings.uses_reference:
            return self.settings.beta * replies.mean_logp, torch.zeros_like(replies.logp)
        return self.settings.beta * replies.log_ratio, self.settings.beta * ROUNDING * replies.logp.abs()

    def sums_by_side(self, replies: Reply, is_chosen: Tensor) -> Sums:
        rewards, _ = self.rewards(replies)
        figures = {"replies": torch.ones_like(rewards), "reward": rewards, "length": replies.length}
        if not self.settings.trains_reward_model:
            figures["logp"] = replies.logp
        sums = {}
        for name, values in figures.items():
            sums[f"{name}_chosen"] = (values * is_chosen).sum()
            sums[f"{name}_rejected"] = (values * ~is_chosen).sum()
        return sums

    def describe(self, reported: Mapping[str, float]) -> dict[str, Any]:
        figures = {"accuracy": _mean(reported["right"], reported[self.unit])}
        for name in ("reward", "logp", "length"):
            for side in ("chosen", "rejected"):
                if f"{name}_{side}" in reported:
                    figures[f"{name}_{side}"] = _mean(reported[f"{name}_{side}"], reported[f"replies_{side}"])
        chosen, rejected = figures["reward_chosen"], figures["reward_rejected"]
        figures["margin"] = None if chosen is None or rejected is None else chosen - rejected
        return figures

    def summarize(self, sums: Mapping[str, Tensor]) -> dict[str, Any]:
        totals = {name: float(value) for name, value in sums.items()}
        count = round(totals[self.unit])
        names = [key.removeprefix("term ") for key in totals if key.startswith("term ")]
        figures: dict[str, Any] = {"loss": sum(totals[f"term {name}"] / totals[f"count {name}"] for name in names)}
        figures |= self.describe(totals)
        figures["accuracy_stderr"] = math.sqrt(figures["accuracy"] * (1 - figures["accuracy"]) / count)
        if "shorter" in totals:
            figures["accuracy_shorter"] = _mean(totals["right_shorter"], totals["shorter"])
            figures["pairs_shorter"] = round(totals["shorter"])
        figures[self.unit] = count
        figures["tokens"] = round(totals["length_chosen"] + totals["length_rejected"])
        return figures


class PairObjective(ReplyObjective):
    """The mean of `pair_loss` over the step's pairs, plus --nll-weight times the chosen replies' loss per token."""

    stateless = True
    unit = "pairs"

    def __init__(self, pair_loss: PairLoss, settings: PreferenceSettings) -> None:
        super().__init__(settings)
        self.pair_loss = pair_loss

    def counts(self, batch: Batch) -> dict[str, float]:
        counts = {"preference_loss": int(last_slots(batch).sum()) / 2}
        if self.settings.nll_weight:
            counts["nll"] = float(batch.weights[batch.extras["good"]].sum())
        return counts

    def losses(self, batch: Batch, replies: Reply) -> tuple[Sums, Sums]:
        chosen = replies.every_other(0)
        rejected = replies.every_other(1)
        terms = {"preference_loss": self.pair_loss(chosen, rejected, self.settings).sum()}
        if self.settings.nll_weight:
            terms["nll"] = -self.settings.nll_weight * chosen.logp.sum()

        chosen_rewards, chosen_rounding = self.rewards(chosen)
        rejected_rewards, rejected_rounding = self.rewards(rejected)
        right = _share_right(chosen_rewards - rejected_rewards, chosen_rounding + rejected_rounding)
        # People often prefer the longer reply. The other pairs show whether more than length was learned.
        is_shorter = chosen.length < rejected.length
        sums = {
            "pairs": torch.ones_like(right).sum(),
            "right": right.sum(),
            "shorter": is_shorter.sum(),
            "right_shorter": (right * is_shorter).sum(),
        }
        return terms, sums | self.sums_by_side(replies, batch.extras["good"][last_slots(batch)])


class KtoObjective(ReplyObjective):
    """Its batches bring `z`, that of their step or of their evaluation set."""

    stateless = True
    unit = "records"

    def counts(self, batch: Batch) -> dict[str, float]:
        return {"preference_loss": float(last_slots(batch).sum())}

    def losses(self, batch: Batch, replies: Reply) -> tuple[Sums, Sums]:
        ends = last_slots(batch)
        is_good = batch.extras["good"][ends]
        z = batch.extras["z"][ends]
        terms = {"preference_loss": kto(replies, is_good, z, self.settings).sum()}

        rewards, rounding = self.rewards(replies)
        right = _share_right(torch.where(is_good, rewards, -rewards), rounding)
        sums = {"records": torch.ones_like(right).sum(), "right": right.sum(), "z": z.sum()}
        return terms, sums | self.sums_by_side(replies, is_good)

    def describe(self, reported: Mapping[str, float]) -> dict[str, Any]:
        return super().describe(reported) | {"z": _mean(reported["z"], reported["records"])}


def _share_right(lead: Tensor, rounding: Tensor) -> Tensor:
    """1 for a lead, 0 for a deficit, and a half for a tie."""
    return torch.where(lead.abs() <= rounding, 0.5, (lead > 0).float())


def _mean(total: float, count: float) -> float | None:
    return total / count if count else None
