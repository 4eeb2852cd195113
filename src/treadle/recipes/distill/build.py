"""`distill`: a job on conversations, plain text or the student's own completions, with a teacher in its objective."""

from dataclasses import fields, replace
from typing import Any

from treadle.data.read.records import ReadOptions, detect_kind
from treadle.data.tokens.store import record_files
from treadle.errors import SettingsError
from treadle.inference.opening import can_stretch
from treadle.job import Job
from treadle.models.folder import LoadOptions, ModelFiles
from treadle.models.lora import Adapted
from treadle.objectives.base import Objective
from treadle.recipes.chat.build import build as build_chat
from treadle.recipes.chat.data import ENOUGH_STEPS, MOST_BATCH_ROWS
from treadle.recipes.distill.objective import DistillObjective
from treadle.recipes.distill.on_policy import OwnCompletions
from treadle.recipes.distill.settings import DistillSettings
from treadle.recipes.pretrain.corpus import load_corpus, text_job
from treadle.recipes.pretrain.settings import TextSettings
from treadle.recipes.shared.dialogue import dialogue_rates, make_tunable, open_decoder, open_frozen, with_choices
from treadle.recipes.shared.init_model import model_tokenizer
from treadle.recipes.shared.job import absolute_if_local, make_job
from treadle.recipes.shared.mixing import make_stream
from treadle.recipes.shared.prompts import read_prompts
from treadle.recipes.shared.rollouts import Sampler
from treadle.recipes.shared.splitting import find_data_again, make_evaluations
from treadle.recipes.shared.tuning import balance_experts
from treadle.run.finding import find_model
from treadle.settings.run import Settings
from treadle.settings.sampling import Sampling
from treadle.settings.values import flag

TEXT_SEQ_LEN = 1024
_FOR_CHAT = ("loops", "loop_probs", "eval_loops", "sample_replies")
_FOR_TEMPLATES = ("template", "template_kwargs", "max_example_len")


def build(settings: DistillSettings) -> Job:
    student = open_decoder(settings)
    settings = replace(settings, teacher=absolute_if_local(settings.teacher))
    if settings.loss is None:
        settings = replace(settings, loss="reverse" if settings.on_policy else "forward")
    if student.tokenizer is None and not student.weights and settings.tokenizer is None:
        settings = replace(settings, tokenizer=settings.teacher)  # a new student is only a config.json
    teacher_context = _teacher_context(settings)
    context = min(filter(None, (student.model.context_length, teacher_context)), default=None)

    if settings.on_policy:
        job = _on_policy_job(settings, student, context)
    elif _is_plain_text(settings):
        job = _text_job(settings, student, context)
    else:
        job = _chat_job(settings, teacher_context)

    teacher = open_frozen(settings, "teacher", job.model, job.tokenizer)
    vocab_size = min(job.model.vocab_size, teacher.model.vocab_size)
    if job.tokenizer is not None:
        vocab_size = min(vocab_size, job.tokenizer.size)
    assert isinstance(job.settings, DistillSettings)
    objective = DistillObjective(job.settings, teacher.model, vocab_size)
    return replace(job, objective=objective, frozen={"teacher": teacher}, evaluate_first=True)


def _teacher_context(settings: DistillSettings) -> int | None:
    """The most tokens that the teacher can read. None if it has no such limit."""
    teacher = find_model(str(settings.teacher), LoadOptions(trust_remote_code=settings.trust_remote_code))
    return None if can_stretch(teacher) else teacher.model.context_length


def _is_plain_text(settings: DistillSettings) -> bool:
    """The first record decides. The readers refuse later ones of another kind."""
    if not settings.has_data:
        return False
    files = record_files(next(iter(find_data_again(settings).train.values())))
    if not files:  # it was tokenized ahead of time
        return True
    return detect_kind(files[0], ReadOptions.of(settings, "chat", "pairs", "ids", "text")) == "text"


def _refuse_unused(settings: DistillSettings, keys: tuple[str, ...], reason: str) -> None:
    defaults = DistillSettings()
    for key in keys:
        if getattr(settings, key) != getattr(defaults, key):
            raise SettingsError(f"{flag(key)} would have no effect {reason}. Leave it out.")


def _chat_job(settings: DistillSettings, teacher_context: int | None) -> Job:
    job = build_chat(settings)
    assert isinstance(job.settings, DistillSettings)
    longest = job.settings.max_example_len or 0
    if teacher_context is not None and longest > teacher_context:
        raise SettingsError(
            f"An example may have {longest:,} tokens, and the teacher reads only {teacher_context:,}. "
            f"Give --max-example-len {teacher_context}."
        )
    return job


def _text_job(settings: DistillSettings, student: ModelFiles, context: int | None) -> Job:
    _refuse_unused(settings, (*_FOR_CHAT, *_FOR_TEMPLATES), "on plain text")
    seq_len = settings.seq_len or min(TEXT_SEQ_LEN, context or TEXT_SEQ_LEN)
    if context is not None and seq_len > context:
        raise SettingsError(f"--seq-len {seq_len} is more than both models can read. Give {context} or less.")
    init = make_tunable(settings, student)
    init = replace(init, tokenizer=model_tokenizer(settings, student))
    balance_weight = balance_experts(init.model, settings.balance_weight, pretraining=False)
    settings = replace(with_choices(settings, init.model), seq_len=seq_len, balance_weight=balance_weight)

    # Pretraining reads and cuts the text. What it decides is copied back into this recipe's settings.
    text = TextSettings(**_shared(settings), balance_weight=balance_weight)
    corpus = load_corpus(text, init, tokenizer_for_size=lambda size: "bytes")
    rows_for_enough_steps = corpus.tokens // (seq_len * ENOUGH_STEPS)
    text = replace(text, batch_rows=settings.batch_rows or min(max(1, rows_for_enough_steps), MOST_BATCH_ROWS))
    job = text_job(text, corpus, init.model, init, dialogue_rates(init.model))

    fingerprints = dict(job.fingerprints)
    if isinstance(init.model, Adapted):
        fingerprints["base"] = init.model.adapter.base_fingerprint
    resolved: Any = replace(settings, **_shared(job.settings))
    return replace(job, settings=resolved, fingerprints=fingerprints)


def _shared(settings: Settings) -> dict[str, Any]:
    """The settings that every recipe has."""
    return {field.name: getattr(settings, field.name) for field in fields(Settings)}


def _on_policy_job(settings: DistillSettings, student: ModelFiles, context: int | None) -> Job:
    _refuse_unused(settings, _FOR_CHAT, "with --on-policy")
    data = read_prompts(settings, student, context)
    init = make_tunable(settings, student)
    balance_weight = balance_experts(init.model, settings.balance_weight, pretraining=False)
    settings = replace(data.resolved(settings, init), balance_weight=balance_weight)
    parts = data.job_parts(settings, init)
    plan = make_stream(settings, data.rows.train, by_epoch=True)
    job = make_job(
        settings,
        steps=plan.steps,
        rates=dialogue_rates(init.model),
        model=init.model,
        weights=init.weights,
        objective=Objective(),  # `build` replaces it
        stream=plan.stream,
        evaluations=make_evaluations(settings, data.rows.held_out),
        facts={**data.facts, **plan.facts},
        **parts,
    )
    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature, seed=settings.seed)
    sampler = Sampler(data.prompts, sampling, job.inference_defaults.get("stop_ids", ()), job.tokenizer)
    return replace(job, prepare=OwnCompletions(sampler))
