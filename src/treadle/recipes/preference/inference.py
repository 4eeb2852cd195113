"""Measuring a reward model on pairs."""

from pathlib import Path
from typing import Any

from treadle.data.chat.judged_rows import ReplyRows, open_replies
from treadle.data.read.datasets import sources_to_evaluate
from treadle.data.read.records import ReadOptions
from treadle.errors import InputError, notice
from treadle.inference.base import USUAL_LENGTH
from treadle.inference.reward_model import RewardModel
from treadle.recipes.preference.losses import bradley_terry
from treadle.recipes.preference.objective import PairObjective
from treadle.recipes.preference.settings import PreferenceSettings


class LoadedRewardModel(RewardModel):
    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        settings = self._settings(data, options, self.inference_defaults.get("seq_len") or USUAL_LENGTH)
        context = self.model.context_length
        sets = {}
        left_out = 0
        for source in sources_to_evaluate(settings):
            pairs = open_replies(source, self.template, ReadOptions.of(settings, "preference"))
            longest = pairs.lengths.max(1)
            fits = longest <= (context or longest.max())
            if not fits.any():
                raise InputError(f"{source.name}: no pair fits in the model's context of {context:,} tokens.")
            left_out += int((~fits).sum())
            sets[source.name] = ReplyRows(pairs[fits])
        objective = PairObjective(bradley_terry, PreferenceSettings(loss="reward").with_loss_defaults())
        figures = self._measure(objective, sets, settings, loops)
        if left_out:
            notice(f"Left out {left_out:,} pairs that are longer than the model's context of {context:,} tokens.")
            figures["left_out"] = left_out
        return figures
