"""`quick`: a small Qwen3-shaped decoder with a vocabulary learned from the data, trained with Muon."""

from dataclasses import replace

from treadle.job import Job
from treadle.models.decoder import Decoder
from treadle.recipes.parts import open_init
from treadle.recipes.text import learned_for_size, load_corpus, text_job
from treadle.settings.decoder import DecoderSettings
from treadle.settings.quick import QuickSettings

HEAD_SIZE = 32
TOKENS_PER_PARAMETER = 10
"""With plenty of data, the run ends here: a deeper model would make better use of more time."""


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
        tie_word_embeddings=True,
        residual_dropout=settings.model.dropout,
        init="normal" if settings.optim.name in ("muonh", "adamh") else "zero-out",
        initializer_range=0.1,
    )


def build(settings: QuickSettings) -> Job:
    start, depth = open_init(settings), settings.model.depth
    corpus = load_corpus(settings, start, learned_for_size)
    seq_len = (start and start.usage.get("seq_len")) or 32 * depth
    settings = replace(settings, seq_len=settings.seq_len or seq_len, batch_rows=settings.batch_rows or 16)
    model = start.model if start else Decoder(architecture(settings, corpus.vocab_size(settings, None, 2048)))
    if not (settings.steps or settings.epochs or settings.tokens):
        enough = TOKENS_PER_PARAMETER * model.parameter_count()
        settings = replace(settings, tokens=min(enough, corpus.tokens or enough))
    rates = {"muon": {"lr": 0.02, "embed_lr": 0.02, "adam_lr": 0.01}, "adamw": {"lr": 0.01 / depth}}
    return text_job(settings, corpus, model, start, rates)
