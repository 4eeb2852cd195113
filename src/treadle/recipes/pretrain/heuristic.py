"""From a compute budget and a width to the rest of a mixture-of-experts run, by Marin's fitted rules.

Each value is worked out only if it was not chosen, and from those before it, chosen or not.
"""

import math
from typing import Any

from treadle.errors import SettingsError
from treadle.models.moe.config import MoeModelSettings
from treadle.models.moe.model import body_flops
from treadle.recipes.pretrain.moe_settings import MoeSettings
from treadle.settings.values import flatten

HEAD_SIZE = 128
FITTED_WIDTHS = range(512, 1281)
FITTED_SEQ_LEN = 4096


def derive_shape(settings: MoeSettings) -> dict[str, int]:
    """The model's settings that follow from its width, by dotted key."""
    model = settings.model
    rules = settings.heuristic
    width = model.hidden_size
    head_size = model.head_dim or HEAD_SIZE
    if "model.num_attention_heads" in settings.given:
        heads = model.num_attention_heads
    elif width % head_size:
        below = width - width % head_size
        nearest = sorted({max(head_size, below), below + head_size})
        raise SettingsError(
            f"With --budget, model.hidden_size must be a multiple of the head size {head_size}, and it is {width}. "
            f"Choose {' or '.join(map(str, nearest))}, or set --model.num-attention-heads."
        )
    else:
        heads = width // head_size
    key_heads = [count for count in range(1, heads // 4 + 1) if heads % count == 0]
    width_per_layer = max(1, rules.depth_base + rules.depth_slope * math.log2(width))
    shape = {
        "model.head_dim": head_size,
        "model.num_attention_heads": heads,
        "model.num_key_value_heads": max(key_heads, default=1),
        "model.num_hidden_layers": max(1, round(width / width_per_layer)),
        "model.moe_intermediate_size": 128 * math.ceil(width / 256),
        "model.shared_expert_intermediate_size": width,
    }
    return {key: value for key, value in shape.items() if key not in settings.given}


def budget_tokens(budget: float, model: MoeModelSettings, seq_len: int) -> float:
    return budget / (3 * body_flops(model, seq_len).nominal)


def derive_run(settings: MoeSettings) -> dict[str, Any]:
    """Batch, length and optimizer for the settings' model, by dotted key. What a preset pins counts as chosen."""
    rules = settings.heuristic
    optim = settings.optim
    seq_len = settings.seq_len
    assert settings.budget is not None and seq_len is not None
    tokens = settings.tokens or budget_tokens(settings.budget, settings.model, seq_len)
    if tokens < 1:
        raise SettingsError(f"--budget {settings.budget:g} buys less than one token. Give FLOPs, such as 3.82e17.")
    least_rows = max(1, tokens / (rules.target_steps * seq_len))
    rows = settings.batch_rows or max(rules.min_rows, 2 ** math.ceil(math.log2(least_rows)))
    step_tokens = rows * seq_len
    fitted = rules.lr_scale * tokens**rules.lr_tokens_power * settings.model.hidden_size**rules.lr_width_power
    adam_lr = optim.adam_lr
    if adam_lr is None:
        adam_lr = min(rules.max_lr, fitted * math.sqrt(step_tokens))
    beta2 = rules.beta2_base ** (step_tokens / rules.beta2_tokens)
    run = {
        "optim.adam_lr": adam_lr,
        "optim.lr": min(rules.max_lr, rules.lr_ratio * adam_lr),
        "optim.beta1": rules.beta1,
        "optim.beta2": min(max(beta2, rules.beta2_range[0]), rules.beta2_range[1]),
        "optim.eps": rules.eps_scale * math.sqrt(tokens / step_tokens),
    }
    if optim.lr is not None and optim.adam_lr is None and adam_lr:  # as in every recipe, it scales with the main rate
        run["optim.adam_lr"] *= optim.lr / run["optim.lr"]
    if optim.name not in ("muonh", "adamh"):  # the rates were fitted for steps on a sphere
        del run["optim.lr"], run["optim.adam_lr"]
    if settings.batch_rows is None:
        run["batch_rows"] = rows
    if settings.steps is None and settings.epochs is None:
        if settings.batch_schedule:
            run["tokens"] = tokens
        else:
            run["steps"] = max(1, round(tokens / step_tokens))
    values = flatten(settings)
    return {key: value for key, value in run.items() if key not in settings.given or values[key] is None}


def outside_fit(settings: MoeSettings) -> str | None:
    """A sentence, if the rules are being stretched."""
    width = settings.model.hidden_size
    if width in FITTED_WIDTHS and settings.seq_len == FITTED_SEQ_LEN:
        return None
    return (
        f"The heuristic was fitted on widths {FITTED_WIDTHS[0]} to {FITTED_WIDTHS[-1]} at a sequence length of "
        f"{FITTED_SEQ_LEN}. This run, of width {width} and sequence length {settings.seq_len}, lies outside that."
    )
