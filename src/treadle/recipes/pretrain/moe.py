"""`moe`: next-token pretraining of a mixture of experts, on rows of documents that do not see each other."""

from dataclasses import replace
from typing import Any

from treadle.data.tokens.choose import learned_for_size
from treadle.errors import SettingsError, notice
from treadle.job import Job
from treadle.models.decoder.config import check_divides
from treadle.models.moe.config import LLAMA3_VOCABULARY
from treadle.models.moe.model import Moe
from treadle.recipes.pretrain import heuristic
from treadle.recipes.pretrain.corpus import LARGEST_BYTE_VOCABULARY, load_corpus, text_job
from treadle.recipes.pretrain.moe_settings import LLAMA3_TOKENIZER, HeuristicSettings, MoeSettings
from treadle.recipes.shared.init_model import open_init
from treadle.recipes.shared.rates import Rates
from treadle.settings.run import shaped
from treadle.settings.values import changed

RATES: dict[str, Rates] = {
    "large-model": {
        "muonh": {"lr": 6e-4, "adam_lr": 6e-4},
        "adamh": {"lr": 6e-4, "adam_lr": 6e-4},
        "adamw": {"lr": 6e-4, "adam_lr": 6e-4},
    },
    "small-model": {
        "muonh": {"lr": 0.025, "adam_lr": 0.04},
        "adamh": {"lr": 0.025, "adam_lr": 0.04},
        "adamw": {"lr": 3e-3},
    },
}
"""By --lr-defaults."""
ROWS_WITHOUT_BUDGET = 32
STEPS_WITHOUT_BUDGET = 10_000
FEWEST_TOKENS = 8
"""With a smaller share of a group, an expert's quantile is close to a maximum, and as noisy."""


def build(settings: MoeSettings) -> Job:
    init = open_init(settings)
    if init is not None:
        if not isinstance(init.model, Moe):
            raise SettingsError(f"--init {settings.init} is not a mixture of experts. Train it with the dense recipe.")
        settings = replace(settings, model=init.model.config)
    settings, derived = _resolve(settings, shape_is_fixed=init is not None)
    _check(settings)
    vocab_size = settings.model.vocab_size

    def tokenizer_for_size(size: int) -> str:
        if vocab_size >= LLAMA3_VOCABULARY:
            return LLAMA3_TOKENIZER
        if vocab_size <= LARGEST_BYTE_VOCABULARY:
            return "bytes"
        return learned_for_size(size, vocab_size)

    corpus = load_corpus(settings, init, tokenizer_for_size, vocab_size)
    if init is None:
        settings = changed(settings, {"model.vocab_size": corpus.vocab_size(settings, vocab_size)})
    job = text_job(
        settings,
        corpus,
        init.model if init else Moe(settings.model),
        init,
        RATES[settings.lr_defaults],
        z_weight=settings.model.z_loss_weight,
        penalty_weight=settings.model.router_z_loss_weight,
        self_contained=True,
        limit_length=settings.budget is None,
    )
    if settings.budget is None:
        return job
    warning = heuristic.outside_fit(settings)
    if warning:
        notice(warning)
    return replace(job, facts={**job.facts, "heuristic": {"derived": sorted(derived), "warning": warning}})


def _resolve(settings: MoeSettings, shape_is_fixed: bool) -> tuple[MoeSettings, dict[str, Any]]:
    """The settings with batch and length filled in, and what the heuristic chose."""
    if settings.seq_len is None:
        raise SettingsError("--seq-len cannot be None in this recipe. Give a number, such as 8192.")
    if settings.optim.name == "adamh" and "optim.clip" not in settings.given:
        settings = changed(settings, {"optim.clip": 1.0})
    if settings.budget is None:
        if settings.heuristic != HeuristicSettings():
            raise SettingsError("--heuristic.* would have no effect: there is no --budget. Add one, or leave it out.")
        steps = settings.steps
        if steps is None and settings.tokens is None and settings.epochs is None:
            steps = STEPS_WITHOUT_BUDGET
        return replace(settings, batch_rows=settings.batch_rows or ROWS_WITHOUT_BUDGET, steps=steps), {}
    shape = {} if shape_is_fixed else heuristic.derive_shape(settings)
    settings = changed(settings, shape)
    run = heuristic.derive_run(settings)
    return changed(settings, run), shape | run


def _check(settings: MoeSettings) -> None:
    model = settings.model
    model.check()
    if model.freeze_bias:
        return
    batch = shaped(settings)
    scheduled_rows = [rows for _, rows in settings.batch_schedule]
    for rows in [batch.batch_rows, *scheduled_rows]:
        check_divides("model.qb_group_rows", model.qb_group_rows, "batch_rows", rows)
    share = model.qb_group_rows * batch.seq_len * model.num_experts_per_tok / model.num_experts
    if share < FEWEST_TOKENS:
        notice(
            f"Warning: an expert's share of a balancing group is {share:.3g} tokens, and below {FEWEST_TOKENS} the "
            "balance is noisy. Raise --model.qb-group-rows or --seq-len."
        )
