"""The help of `preference` and `reward`."""

from treadle.recipes.preference.settings import DEFAULTS, PreferenceSettings
from treadle.recipes.shared.guide import EXAMPLE_MODEL, Guide, tuning_defaults


def _defaults(settings: PreferenceSettings) -> dict[str, str]:
    of_loss = {key: f"{value:g}" for key, value in DEFAULTS[settings.loss].items() if value is not None}
    return tuning_defaults(reduced=not settings.trains_reward_model) | of_loss


_EXAMPLE = {"init": EXAMPLE_MODEL, "data": "pairs.jsonl"}

PREFERENCE_GUIDE = Guide(
    title="Preference tuning with DPO, KTO, ORPO, SimPO or IPO.",
    details="Each record has a prompt, a chosen reply and a rejected one. Start from a model that can already chat.",
    example=_EXAMPLE,
    flags=("init", "data", "loss", "beta", "optim.lr", "adapter.rank", "quantize", "epochs", "batch_rows"),
    defaults=_defaults,
    presets={
        "dpo": "direct preference optimization (DPO)",
        "kto": "KTO, which also takes single replies that are labelled good or bad",
        "orpo": "ORPO, which includes the SFT loss and needs no reference model",
        "simpo": "SimPO, which normalises by length and needs no reference model",
    },
)
REWARD_GUIDE = Guide(
    title="Train a reward model on pairs of chosen and rejected replies.",
    details="The model gets a head that gives a score. Use the run with `treadle score`, or as the --reward of rl.",
    example=_EXAMPLE,
    flags=("init", "data", "optim.lr", "adapter.rank", "quantize", "epochs", "batch_rows", "max_example_len", "centre"),
    defaults=_defaults,
)
