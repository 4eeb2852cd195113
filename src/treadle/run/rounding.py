"""Exporting in fewer bits, and measuring what that does. A short fine-tuning can be smaller than the rounding."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from treadle.errors import SettingsError, notice
from treadle.models.base import Model
from treadle.models.finite import is_finite
from treadle.models.folder import ModelFiles
from treadle.ops import device as devices
from treadle.run.probing import change_in_words, probe


class Rounding:
    """Converts a model's weights as they are written, and keeps count of how far they moved."""

    def __init__(self, exact: ModelFiles, dtype: str) -> None:
        self.exact = exact
        self.dtype = dtype
        self._squared_errors: dict[str, float] = {}
        self._squared_norms: dict[str, float] = {}
        weights = dict(exact.weights)
        for name, _ in exact.model.named_parameters():  # buffers, such as a router's bias, stay exact
            if name in weights:
                weights[name] = partial(self._convert, name)
        self.rounded = replace(exact, weights=weights)

    def _convert(self, name: str) -> Tensor:
        exact = self.exact.weights[name]()
        rounded = exact.to(getattr(torch, self.dtype))
        if not is_finite(rounded):
            raise SettingsError(f"The weight {name} is too large for {self.dtype}. Use --dtype bfloat16 or float32.")
        self._squared_errors[name] = float((rounded.float() - exact).norm()) ** 2
        self._squared_norms[name] = float(exact.float().norm()) ** 2
        return rounded

    def report(self) -> None:
        """Call it after writing, as it gives the model its memory."""
        error = sum(self._squared_errors.values())
        if error == 0:
            return
        share = (error / sum(self._squared_norms.values())) ** 0.5
        text = f"Rounding to {self.dtype} moved the weights by {share:.2%}"
        if _can_probe(self.exact.model):
            text += f", and {change_in_words(probe(self.exact), probe(self.rounded))}"
        notice(f"{text}. That can undo a short fine-tuning: compare the two with `treadle eval`.")


def _can_probe(model: Model) -> bool:
    """A writer needs more than a text. And an export must stay possible for a model that does not fit in memory."""
    fits = 4 * model.parameter_count() < devices.total_memory(torch.device("cpu")) / 2
    return fits and model.task != "writer"
