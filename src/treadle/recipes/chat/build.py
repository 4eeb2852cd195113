"""`chat`: supervised fine-tuning on packed conversations."""

from dataclasses import replace
from typing import Any

from treadle.job import Job
from treadle.models.folder import ModelFiles
from treadle.objectives.tokens import TokenObjective
from treadle.recipes.chat.data import ChatData, read_data, stand_in
from treadle.recipes.chat.sample_replies import reply_sampler
from treadle.recipes.chat.settings import ChatSettings
from treadle.recipes.shared.dialogue import (
    dialogue_defaults,
    dialogue_fingerprints,
    dialogue_rates,
    make_tunable,
    open_decoder,
    with_choices,
)
from treadle.recipes.shared.job import make_job
from treadle.recipes.shared.loop_counts import with_loop_counts
from treadle.recipes.shared.mixing import make_stream
from treadle.recipes.shared.splitting import find_data, make_evaluations
from treadle.recipes.shared.tuning import balance_experts


def build(settings: ChatSettings) -> Job:
    opened = open_decoder(settings)
    if not opened.model.looped:
        settings.refuse_loops()
    sources = find_data(settings)
    data = read_data(settings, opened, sources) if settings.has_data else stand_in(settings, opened)
    init = _ready_to_tune(settings, opened, data)
    model = init.model
    balance_weight = balance_experts(model, settings.balance_weight, pretraining=False)
    settings = _resolved(replace(settings, balance_weight=balance_weight), model, data)

    plan = make_stream(settings, data.rows.train, by_epoch=True)
    evaluations = make_evaluations(settings, data.rows.held_out)

    tokenizer = None
    inference_defaults = {}
    fingerprints = {}
    epilogue = None
    if data.template is not None:
        tokenizer = data.template.tokenizer
        inference_defaults = dialogue_defaults(settings, init, data.template, data.seq_len)
        if data.facts["dropped"]["too_long"]:  # then `eval` leaves out the same examples
            inference_defaults["max_example_len"] = data.max_example_len
        trained = [part.fingerprint for part in data.examples.train.values()]
        fingerprints = dialogue_fingerprints(settings, model, sources, trained, tokenizer)
        if settings.sample_replies:
            shown = data.examples.held_out or data.examples.train
            epilogue = reply_sampler(next(iter(shown.values())), settings.sample_replies, settings.seed)
    job = make_job(
        settings,
        steps=plan.steps,
        rates=dialogue_rates(model),
        model=model,
        weights=init.weights,
        objective=TokenObjective(
            tokenizer.byte_lengths if tokenizer else None, penalty_weight=balance_weight, penalty_name="balance_loss"
        ),
        stream=plan.stream,
        evaluations=evaluations,
        evaluate_first=True,
        tokenizer=tokenizer,
        inference_defaults=inference_defaults,
        fingerprints=fingerprints,
        facts={**data.facts, "tokenizer": tokenizer.name if tokenizer else None, **plan.facts},
        epilogue=epilogue,
    )
    return with_loop_counts(job, settings) if model.looped else job


def _ready_to_tune(settings: ChatSettings, opened: ModelFiles, data: ChatData) -> ModelFiles:
    wanted = dict(data.longer_context)
    if len(set(settings.loops)) == 1:  # a single loop count also becomes that of the saved model
        wanted["n_recurrent_loops"] = settings.loops[0]
    return make_tunable(settings, opened, data.markers, wanted)


def _resolved(settings: ChatSettings, model: Any, data: ChatData) -> ChatSettings:
    """The settings with what the model and the data have decided, as the run stores them."""
    loops = settings.loops
    if model.looped and not loops:
        loops = (model.config.n_recurrent_loops,)
    return replace(
        with_choices(settings, model),
        seq_len=data.seq_len,
        max_example_len=data.max_example_len,
        holdout=data.holdout,
        batch_rows=settings.batch_rows or data.batch_rows,
        loops=loops,
    )
