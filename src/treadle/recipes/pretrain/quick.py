"""`quick`: a small Llama-shaped decoder with a vocabulary learned from the data, trained with Muon."""

import math
from dataclasses import replace

from treadle.data.tokens.choose import learned_for_size
from treadle.job import Job
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.recipes.pretrain.corpus import load_corpus, text_job
from treadle.recipes.pretrain.settings import QuickSettings
from treadle.recipes.shared.init_model import open_init
from treadle.recipes.shared.mixing import MOST_DEFAULT_EPOCHS, has_length
from treadle.recipes.shared.rates import Rates
from treadle.recipes.shared.tuning import rates_like, tuning_rate, vocabulary_rates

HEAD_SIZE = 32
DEPTH_FROM_TOKENS = {2: 0, 3: 100_000, 4: 500_000}
"""Each default depth, and the tokens of data from which it is taken."""
MOST_DEFAULT_TOKENS = 2_200_000
"""At depth 4 that takes about three minutes on two cores."""
QK_NORM_DEPTH = 4


def architecture(settings: QuickSettings, vocab_size: int) -> DecoderSettings:
    depth = settings.model.depth
    assert depth is not None
    return DecoderSettings(
        vocab_size=vocab_size,
        context_length=settings.seq_len,
        hidden_size=HEAD_SIZE * depth,
        num_hidden_layers=depth,
        num_attention_heads=depth,
        intermediate_size=2 * HEAD_SIZE * depth,
        activation="silu",
        gated_mlp=True,
        norm="rms",
        qk_norm=bool(settings.model.qk_norm),
        positions="rotary",
        rope_theta=DecoderSettings.rope_theta if settings.model.rope_theta is None else settings.model.rope_theta,
        out_bias=False,
        mlp_bias=False,
        head_bias=False,
        residual_dropout=settings.model.dropout,
        init="normal" if settings.optim.name in ("muonh", "adamh") else "zero-out",
        initializer_range=0.1,
    )


def build(settings: QuickSettings) -> Job:
    if settings.model.rope_theta is None:  # a stored run spells that out, and it must not reach the model of --init
        settings = replace(settings, given=settings.given - {"model.rope_theta"})
    init = open_init(settings, settings.keep_dropout)
    depth = len(init.model.blocks()) if init else settings.model.depth
    # In a small model the head costs more than the blocks, so the vocabulary grows with depth as well as with data.
    most_ids = 1024 * (depth or max(DEPTH_FROM_TOKENS))
    corpus = load_corpus(settings, init, lambda size: learned_for_size(size, most_ids))
    if depth is None:
        depth = max(depth for depth, fewest in DEPTH_FROM_TOKENS.items() if corpus.tokens >= fewest)
    if init is None:
        settings = _with_depth(settings, depth)

    seq_len = settings.seq_len
    if seq_len is None and init is not None:
        seq_len = init.inference_defaults.get("seq_len")
    settings = replace(settings, seq_len=seq_len or 32 * depth, batch_rows=settings.batch_rows or 4 * depth + 8)
    if not has_length(settings):
        settings = replace(settings, tokens=_default_tokens(depth, corpus.tokens))

    if init is not None:
        model = init.model
    else:
        model = Decoder(architecture(settings, corpus.vocab_size(settings, None, without_data=1024 * depth)))
    rates = _rates(depth)
    if init is not None and init.weights and model.causal:
        rate = tuning_rate(model)
        rates = rates_like(rate)
        rates = {**rates, "muon": {**rates["muon"], **vocabulary_rates(init, rate)}}
    return text_job(settings, corpus, model, init, rates, limit_length=False)  # its default already follows the data


def _with_depth(settings: QuickSettings, depth: int) -> QuickSettings:
    qk_norm = settings.model.qk_norm
    if qk_norm is None:
        qk_norm = depth >= QK_NORM_DEPTH
    return replace(settings, model=replace(settings.model, depth=depth, qk_norm=qk_norm))


def _default_tokens(depth: int, corpus_tokens: int) -> int:
    # The blocks' parameters grow with the cube of the depth, and the tokens that they can use grow with them.
    for_model = 10_000 * depth**3
    if not corpus_tokens:
        return for_model
    # About an epoch of a million tokens, several of less data, and a part of one of more.
    for_data = min(round(900 * math.sqrt(corpus_tokens)), MOST_DEFAULT_TOKENS)
    return min(max(for_model, for_data), MOST_DEFAULT_EPOCHS * corpus_tokens)


def _rates(depth: int) -> Rates:
    """Tuned at depth 2. Wider models take smaller steps."""
    scale = 2 / depth
    return {
        "muon": {"lr": 0.025 * scale**0.5, "embed_lr": 0.15, "head_lr": 0.03 * scale, "adam_lr": 0.01},
        "adamw": {"lr": 0.01 * scale},
    }
