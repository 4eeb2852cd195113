"""The help of `writer`."""

from treadle.recipes.shared.guide import EXAMPLE_MODEL, Guide

WRITER_GUIDE = Guide(
    title="Add weights for generating answers to a frozen model.",
    details=(
        "The frozen model, or reader, encodes a context. The added weights, or writer, act only on the tokens that "
        "are generated, so the reader's own outputs never change. The data has contexts with questions and answers."
    ),
    example={"init": EXAMPLE_MODEL, "data": "questions.json"},
    flags=("init", "data", "base", "optim.lr", "optim.adapter_lr", "writer_rank", "epochs", "batch_rows", "seq_len"),
    defaults=lambda settings: {
        "optim.lr": "1e-5",
        "optim.adapter_lr": "2e-4",
        "micro_rows": "always one group",
        "tokenizer": "that of --init",
    },
)
