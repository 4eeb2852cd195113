"""What the recipes share when they go on from trained weights."""

from treadle.errors import SettingsError
from treadle.models.base import Model
from treadle.models.folder import ModelFiles
from treadle.models.hf.balancing import configured_weight
from treadle.models.hf.causal import HFCausalLM
from treadle.models.token_rows import vocabulary_layers
from treadle.recipes.shared.rates import Rates

USUAL_ENTRY_SIZE = 0.02


def tuning_rate(model: Model) -> float:
    """AdamW's learning rate. Adam moves each entry by about the rate, so its effect grows with the width."""
    width = model.head().weight.shape[1]
    return min(1e-3, 0.06 / width)


def rates_like(adamw_rate: float) -> Rates:
    """For each optimizer, the learning rates that move a trained model about as fast as this one of AdamW."""
    rate = float(f"{adamw_rate:.1e}")  # two significant digits
    # Muon's steps have a spectral norm near 1, and the H rules' are relative: both need larger rates.
    return {
        "adamw": {"lr": rate},
        "muon": {"lr": 10 * rate, "adam_lr": rate},
        "muonh": {"lr": 5 * rate, "adam_lr": rate},
        "adamh": {"lr": 5 * rate, "adam_lr": rate},
    }


def vocabulary_rates(init: ModelFiles, adamw_rate: float) -> dict[str, float]:
    """Learning rates for the embedding and the head that grow with the size of their entries.

    Under `quick`'s own rates these grow far beyond the usual size, and the usual rate would hardly move them.
    """
    rates = {}
    for key, layer in zip(("embed_lr", "head_lr"), vocabulary_layers(init.model), strict=False):
        size = float(init.weights[f"{layer}.weight"]().float().std())
        rates[key] = float(f"{adamw_rate * max(1, size / USUAL_ENTRY_SIZE):.1e}")
    return rates


def balance_experts(model: Model, weight: float | None, pretraining: bool) -> float:
    """Turn on the load-balancing loss of a mixture of experts from transformers, and return its weight.

    `weight` is the user's. By default it is the configuration's, in pretraining or if that has output_router_logits.
    """
    if not isinstance(model, HFCausalLM) or configured_weight(model.inner) is None:
        if weight:
            raise SettingsError("--balance-weight would have no effect: this model has no load-balancing loss.")
        return 0.0
    if weight is None:
        asked_for = getattr(model.inner.config.get_text_config(), "output_router_logits", False)
        weight = configured_weight(model.inner) if pretraining or asked_for else None
    model.balances_experts = bool(weight)
    return weight or 0.0
