"""`rl`: reinforcement learning on problems, from rewards that compare the completions of each."""

from dataclasses import replace

from treadle.errors import notice
from treadle.job import Job
from treadle.recipes.rl.experience import Experience
from treadle.recipes.rl.objective import PolicyObjective
from treadle.recipes.rl.settings import PRESETS, RLSettings
from treadle.recipes.shared.dialogue import POLICY_RATE_FACTOR, dialogue_rates, make_tunable, open_decoder, open_frozen
from treadle.recipes.shared.job import absolute_if_local, make_job
from treadle.recipes.shared.mixing import make_stream
from treadle.recipes.shared.prompts import read_prompts
from treadle.recipes.shared.reward_files import open_rewards, reward_models, rewards_fingerprint, with_absolute_path
from treadle.recipes.shared.rollouts import Sampler
from treadle.recipes.shared.splitting import make_evaluations
from treadle.settings.sampling import Sampling


def build(settings: RLSettings) -> Job:
    opened = open_decoder(settings)
    rewards = open_rewards(settings)
    data = read_prompts(settings, opened, opened.model.context_length, settings.group_size, rewards.lacks)
    init = make_tunable(settings, opened)
    settings = replace(
        data.resolved(settings, init),
        reward=tuple(map(with_absolute_path, settings.reward)),
        reference=absolute_if_local(settings.reference),
    )
    _notice_unused_clipping(settings)

    parts = data.job_parts(settings, init)
    if settings.has_data:
        parts["fingerprints"]["reward"] = rewards_fingerprint(settings.reward, rewards)
    frozen = {}
    reference = None
    if settings.kl_weight:
        frozen["reference"] = open_frozen(settings, "reference", init.model, parts["tokenizer"])
        reference = frozen["reference"].model

    sampling = Sampling(max_tokens=settings.max_tokens, temperature=settings.temperature, seed=settings.seed)
    sampler = Sampler(data.prompts, sampling, parts["inference_defaults"].get("stop_ids", ()), parts["tokenizer"])
    sources = {name: rows.numbers for name, rows in data.rows.train.items()}
    plan = make_stream(settings, data.rows.train, by_epoch=True)
    job = make_job(
        settings,
        steps=plan.steps,
        rates=dialogue_rates(init.model, POLICY_RATE_FACTOR),
        model=init.model,
        weights=init.weights,
        objective=PolicyObjective(settings, sampler),
        stream=plan.stream,
        evaluations=make_evaluations(settings, data.rows.held_out),
        evaluate_first=True,
        facts={**data.facts, **plan.facts},
        **parts,
    )
    judges = reward_models(settings, rewards)
    experience = Experience(settings, sampler, rewards, sources, reference, judges, is_trial=not settings.has_data)
    return replace(job, frozen=frozen, prepare=experience)


def _notice_unused_clipping(settings: RLSettings) -> None:
    preset = PRESETS.get(settings.recipe, RLSettings())
    has_own_limits = (settings.clip_low, settings.clip_high) != (preset.clip_low, preset.clip_high)
    if (settings.surrogate != "clip" or has_own_limits) and settings.updates == 1:
        notice(
            "With one update from each step's completions nothing is clipped, and all surrogates give the same "
            "gradient. They differ with --updates 2 or more."
        )
