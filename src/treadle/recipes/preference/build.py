"""`preference`: putting the job together."""

from dataclasses import replace
from functools import partial

from treadle.data.chat.judged_rows import Replies, ReplyRows
from treadle.errors import SettingsError
from treadle.inference.opening import can_stretch
from treadle.job import Job
from treadle.models.folder import ModelFiles
from treadle.recipes.preference.data import mean_row_length, read_data, stand_in
from treadle.recipes.preference.kto import KtoFirstPass
from treadle.recipes.preference.losses import PAIR_LOSSES
from treadle.recipes.preference.objective import KtoObjective, PairObjective
from treadle.recipes.preference.preparation import PackReplies
from treadle.recipes.preference.reference import Reference
from treadle.recipes.preference.settings import PreferenceSettings
from treadle.recipes.shared.dialogue import (
    POLICY_RATE_FACTOR,
    dialogue_defaults,
    dialogue_fingerprints,
    dialogue_rates,
    grown_context,
    make_tunable,
    open_decoder,
    open_frozen,
    open_template,
    with_choices,
)
from treadle.recipes.shared.job import absolute_if_local, make_job
from treadle.recipes.shared.markers import find_markers
from treadle.recipes.shared.mixing import make_stream
from treadle.recipes.shared.splitting import Split, find_data, make_evaluations


def build(settings: PreferenceSettings) -> Job:
    is_reward_model = settings.trains_reward_model
    opened = open_decoder(settings, ("decoder", "reward") if is_reward_model else ("decoder",))
    settings = settings.with_loss_defaults()
    sources = find_data(settings)
    template = tokenizer = markers = None
    if settings.has_data:
        template = open_template(settings, opened)
        tokenizer = template.tokenizer
        data = read_data(settings, opened, template, sources)
        markers = find_markers(data.replies.parts(), tokenizer, opened.model.vocab_size)
    else:
        data = stand_in(settings, opened)
    settings = data.settings
    seq_len, limit = settings.seq_len, settings.max_example_len
    assert seq_len is not None and limit is not None

    longest = max(int(part.lengths.max()) for part in data.replies.parts())
    wanted = grown_context(opened.model, longest, limit)
    init = make_tunable(settings, opened, None if is_reward_model else markers, wanted)
    settings = replace(with_choices(settings, init.model), reference=absolute_if_local(settings.reference))

    rows = _numbered_rows(data.replies)
    # A row of the stream is one pair. So --tokens and a mixture's tokens go by the pairs' mean length.
    plan = make_stream(replace(settings, seq_len=mean_row_length(data.replies)), rows.train, by_epoch=True)
    reference = None
    if settings.uses_reference:
        reference = Reference(partial(open_frozen, settings, "reference", init.model, tokenizer), rows.parts())
        _check_reference(settings.reference, reference.open_model(), longest)

    inference_defaults = {}
    fingerprints = {}
    if template is not None:
        inference_defaults = dialogue_defaults(settings, init, template, seq_len)
        trained = [part.fingerprint for part in data.replies.train.values()]
        fingerprints = dialogue_fingerprints(settings, init.model, sources, trained, template.tokenizer)
    rate_factor = 1 if is_reward_model else POLICY_RATE_FACTOR  # a reward model has a new head to learn
    is_kto = settings.loss == "kto"
    job = make_job(
        settings,
        steps=plan.steps,
        rates=dialogue_rates(init.model, rate_factor),
        model=init.model,
        weights=init.weights,
        objective=KtoObjective(settings) if is_kto else PairObjective(PAIR_LOSSES[settings.loss], settings),
        stream=plan.stream,
        evaluations=make_evaluations(settings, rows.held_out, reference.attach if reference else None),
        evaluate_first=True,
        tokenizer=tokenizer,
        inference_defaults=inference_defaults,
        fingerprints=fingerprints,
        facts={**data.facts, "tokenizer": tokenizer.name if tokenizer else None, **plan.facts},
    )
    if not is_kto:
        return replace(job, prepare=PackReplies(reference))
    # KTO's mismatches differ from step to step, so its reference model stays in memory.
    assert reference is not None
    first_pass = KtoFirstPass(reference, min(limit, init.model.context_length or limit))
    return replace(job, prepare=first_pass, frozen={"reference": reference.open_model()})


def _check_reference(name: str | None, reference: ModelFiles, longest: int) -> None:
    context = reference.model.context_length
    if name is not None and context is not None and longest > context and not can_stretch(reference):
        raise SettingsError(
            f"--reference {name} has a context of {context:,} tokens, and the longest example has {longest:,}. "
            f"Give --max-example-len {context} to drop such examples."
        )


def _numbered_rows(replies: Split[Replies]) -> Split[ReplyRows]:
    """Each reply has a number among all of the run's, by which its reference log-probability is found."""
    numbered = 0

    def rows_of(part: Replies) -> ReplyRows:
        nonlocal numbered
        rows = ReplyRows(part, first_reply=numbered)
        numbered += len(part.documents)
        return rows

    return replies.map(rows_of)
