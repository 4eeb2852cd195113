"""Tiny encoders and made-up labelled data."""

import csv
import random
from dataclasses import replace

import numpy as np
import torch

from treadle.data.documents import Extents
from treadle.data.packing import DocumentRows
from treadle.models.encoder.config import EncoderModelSettings
from treadle.models.encoder.model import Encoder
from treadle.models.placing import place

SHAPE = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
FLAGS = [word for key, value in SHAPE.items() for word in (f"--model.{key.replace('_', '-')}", value)]
CLS, SEP, PAD, MASK = 0, 1, 2, 3
IDS = {"vocab_size": 256, "cls_token_id": CLS, "sep_token_id": SEP, "pad_token_id": PAD, "mask_token_id": MASK}
TOPICS = {"billing": ("invoice", "refund"), "delivery": ("parcel", "courier"), "login": ("password", "account")}


def tiny(randomised=True, labels=(), window=None, **changes):
    model = Encoder(replace(EncoderModelSettings(**SHAPE, **IDS), **changes), window, labels)
    place(model, {}, torch.device("cpu"))
    return randomise(model) if randomised else model


def randomise(model):
    """A fresh model ignores its context, so it would pass any test of attention."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(0.6 + 0.2 * noise if parameter.ndim == 1 else noise / parameter.shape[1] ** 0.5)
    return model


def documents(lengths, seed=0):
    draw = random.Random(seed)
    return [[CLS, *draw.choices(range(4, 256), k=length - 2), SEP] for length in lengths]


def packed(ids, seq_len, labels=-1):
    rows = DocumentRows(Extents.of(ids).with_labels(np.broadcast_to(labels, len(ids))), seq_len)
    return rows.take(np.arange(len(rows)))


def tickets(each=40, seed=0):
    """Sorted by label, as real files are. One word tells the label."""
    draw, filler = (
        random.Random(seed),
        ["please", "my", "the", "about", "is", "help", "late", "wrong", "new", "today", "why", "again"],
    )
    for label, words in TOPICS.items():
        for _ in range(each):
            text = [*draw.choices(filler, k=draw.randint(2, 8)), draw.choice(words)]
            yield " ".join(draw.sample(text, len(text))), label


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path
