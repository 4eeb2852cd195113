"""The help of `rl`."""

from treadle.recipes.shared.guide import EXAMPLE_MODEL, Guide, tuning_defaults

RL_GUIDE = Guide(
    title="Reinforcement learning from rewards, with GRPO or a variant.",
    details="The model samples several completions for each prompt, and learns from those that score best.",
    example={"init": EXAMPLE_MODEL, "data": "problems.jsonl", "reward": "number"},
    flags=(
        *("init", "data", "reward", "group_size", "max_tokens", "temperature", "kl_weight"),
        *("optim.lr", "adapter.rank", "epochs", "batch_rows"),
    ),
    defaults=lambda settings: tuning_defaults(reduced=True),
    presets={
        "grpo": "GRPO as first published, with a KL penalty",
        "dr-grpo": "Dr. GRPO, which does not normalise by length or by the spread of the rewards",
        "dapo": "DAPO, with dynamic sampling and no loss on truncated completions",
        "gspo": "GSPO, which clips the probability ratio of whole completions",
        "cispo": "CISPO, which caps the probability ratio and uses it as a weight",
    },
)
