"""`quick`: a small Qwen3-shaped decoder with a vocabulary learned from the data, trained with Muon."""

from dataclasses import replace

from treadle.data.tokens.choose import learned_for_size
from treadle.job import Job
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.recipes.common import open_init
from treadle.recipes.pretrain.corpus import load_corpus, text_job
from treadle.recipes.pretrain.settings import QuickSettings

HEAD_SIZE = 32
MOST_EPOCHS = 4
"""Beyond this a model without dropout learns a small text by heart."""


def architecture(settings: QuickSettings, vocab_size: int) -> DecoderSettings:
    depth = settings.model.depth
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
        positions="rotary",
        out_bias=False,
        mlp_bias=False,
        head_bias=False,
        residual_dropout=settings.model.dropout,
        init="normal" if settings.optim.name in ("muonh", "adamh") else "zero-out",
        initializer_range=0.1,
    )


def build(settings: QuickSettings) -> Job:
    start, depth = open_init(settings), settings.model.depth
    if start is not None:
        depth = len(start.model.blocks())
    # In a small model the head costs more than the blocks, so the vocabulary grows with depth as well as with data.
    most_ids = 1024 * depth
    corpus = load_corpus(settings, start, lambda size: learned_for_size(size, most_ids))
    seq_len = settings.seq_len or (start and start.inference_defaults.get("seq_len")) or 32 * depth
    settings = replace(settings, seq_len=seq_len, batch_rows=settings.batch_rows or 4 * depth + 8)
    model = start.model if start else Decoder(architecture(settings, corpus.vocab_size(settings, None, most_ids)))
    if not (settings.steps or settings.epochs or settings.tokens):
        # The blocks' parameters grow with the cube of the depth, and the tokens that they can use grow with them.
        tokens = 10_000 * depth**3
        settings = replace(settings, tokens=min(tokens, MOST_EPOCHS * corpus.tokens or tokens))
    narrow = 2 / depth
    muon = {"lr": 0.025 * narrow**0.5, "embed_lr": 0.15, "head_lr": 0.03 * narrow, "adam_lr": 0.01}
    return text_job(settings, corpus, model, start, {"muon": muon, "adamw": {"lr": 0.01 * narrow}})
