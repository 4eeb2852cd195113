"""What is compiled for each card: treadle's own code, with the kernels that a long run would choose there."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from absent_card import CARDS, CUDA
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from treadle.batch import Batch
from treadle.models.base import Model
from treadle.models.decoder.config import DecoderSettings
from treadle.models.decoder.model import Decoder
from treadle.models.encoder.config import EncoderModelSettings
from treadle.models.encoder.model import Encoder
from treadle.models.hf.base import empty_module
from treadle.models.hf.causal import HFCausalLM, LogitTransform
from treadle.models.looped.config import LoopedSettings
from treadle.models.looped.model import Looped
from treadle.models.low_rank import attach_lora
from treadle.models.moe.config import MoeModelSettings
from treadle.models.moe.model import Moe
from treadle.models.parameters import specs
from treadle.models.precision import StepCasts, cast_down, matrices
from treadle.models.shapes import kernel_shapes
from treadle.ops import attention, kernels, loss
from treadle.ops import device as devices
from treadle.ops.logprobs import token_logprobs
from treadle.optim.optimizer import Optimizer
from treadle.optim.rules import update_dtype
from treadle.parallel.blocks import compile_blocks
from treadle.settings.optim import OptimSettings, ScheduleSettings

HEAD_SIZES = (64, 96, 128, 256)
ROWS = 2
LENGTH = 1024
SHORT_LENGTH = 100
VOCAB_SIZE = 50_304
EVERY_CARD = tuple(CARDS)


class Case(NamedTuple):
    name: str
    run: Callable[[], None]
    quick_on: tuple[str, ...] = ()
    """The cards for which it belongs to --quick."""


class KnownFault(NamedTuple):
    name: str
    run: Callable[[], None]
    card: str
    symptom: str
    """Words that the check's complaint must hold."""


def long_run_kernels(shapes: kernels.Shapes, precision: str | None = None) -> kernels.Kernels:
    dtype = devices.compute_dtype(CUDA, precision)
    return kernels.choose_kernels(CUDA, dtype, shapes, flops=kernels.COMPILING_PAYS_FLOPS)


def fake(*shape: int, dtype: torch.dtype, grad: bool = False) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=CUDA, requires_grad=grad)


def fake_batch(length: int, rows: int = ROWS) -> Batch:
    ids = {name: fake(rows, length, dtype=torch.long) for name in ("tokens", "targets", "documents", "positions")}
    return Batch(weights=fake(rows, length, dtype=torch.float32), **ids)


def attend(head_size: int, length: int, precision: str | None = None, forced: kernels.Kernels | None = None) -> None:
    """Packed rows, with four query heads to a key head."""
    choice = forced or long_run_kernels(kernels.Shapes(length, 8, 2, head_size), precision)
    q, k, v = (fake(ROWS, length, heads, head_size, dtype=choice.dtype, grad=True) for heads in (8, 2, 2))
    with choice.active():
        mask = attention.Mask(fake_batch(length).documents)
        kernels.compiled(attention.attend)(q, k, v, mask)


def on_the_card(make: Callable[[], Model]) -> Model:
    """The model, with fake CUDA tensors in place of its own."""
    with unset_fake_temporarily():
        model = make().train()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            values = fake(*weight.shape, dtype=weight.dtype)
            module.register_parameter(name, nn.Parameter(values, weight.requires_grad))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, fake(*buffer.shape, dtype=buffer.dtype))
    return model


def blocks(
    make: Callable[[], Model], shapes: Sequence[tuple[int, int]] = ((ROWS, LENGTH),), whole_rows: bool = False
) -> None:
    """A pass for each pair of rows and length. After a second pair, the compiler makes a graph for any size."""
    model = on_the_card(make)
    choice = long_run_kernels(kernel_shapes(model, seq_len=shapes[0][1]))
    compile_blocks(model.blocks())
    with (
        mock.patch.object(attention.Mask, "whole_rows", whole_rows),
        choice.active(),
        StepCasts(model, choice.dtype).in_place(),
        choice.autocast(CUDA),
    ):
        for rows, length in shapes:
            model(fake_batch(length, rows))


def cross_entropy(cap: float | None = None, tokens: int = 4096, width: int = 1024, vocab: int = VOCAB_SIZE) -> Tensor:
    choice = long_run_kernels(kernels.Shapes())
    batch = fake_batch(tokens // ROWS)
    hidden = fake(ROWS, tokens // ROWS, width, dtype=choice.dtype, grad=True)
    head = loss.Head(fake(vocab, width, dtype=choice.dtype, grad=True), cap=cap)
    with choice.active(), choice.autocast(CUDA):
        return loss.cross_entropy(hidden, head, batch.targets, batch.weights, z_weight=1e-4)[0]


def log_probabilities() -> None:
    """As post-training takes them. Only their backward pass has a compiled kernel."""
    choice = long_run_kernels(kernels.Shapes())
    hidden = fake(ROWS, LENGTH, 1024, dtype=choice.dtype, grad=True)
    head = loss.Head(fake(VOCAB_SIZE, 1024, dtype=choice.dtype, grad=True))
    with choice.active():
        with choice.autocast(CUDA):
            logprobs = token_logprobs(hidden, head, fake_batch(LENGTH).targets)
        logprobs.sum().backward()


def muonh(make: Callable[[], Model]) -> tuple[Optimizer, kernels.Kernels]:
    """An optimizer that has gradients and is ready for an update, and its kernels."""
    model = on_the_card(make)
    settings = OptimSettings(name="muonh", lr=0.01)
    optimizer = Optimizer(settings, ScheduleSettings(), steps=10)
    optimizer.bind(dict(model.named_parameters()), specs(model))
    optimizer.gradients()
    return optimizer, long_run_kernels(kernels.Shapes(update_dtype=update_dtype(settings, CUDA)))


def update() -> None:
    optimizer, choice = muonh(moe)
    with choice.active():
        optimizer.update(0)


def llama(head_size: int) -> Model:
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "hidden_size": 8 * head_size}
    style = {"positions": "rotary", "norm": "rms", "activation": "silu", "gated_mlp": True, "qk_norm": True}
    return Decoder(DecoderSettings(vocab_size=VOCAB_SIZE, num_hidden_layers=1, **heads, **style))


def llama_with_lora() -> Model:
    model = llama(128).requires_grad_(False)
    cast_down(matrices(model), devices.compute_dtype(CUDA))
    for name, layer in list(model.named_modules()):
        if name.endswith(("q_proj", "down_proj")):
            attach_lora(layer, "low_rank", rank=16, alpha=32)
    return model


def moe() -> Model:
    return Moe(replace(MoeModelSettings(), num_hidden_layers=1))


def encoder() -> Model:
    return Encoder(EncoderModelSettings(num_hidden_layers=4), window=128)


def looped() -> Model:
    return Looped(LoopedSettings(n_input_layers=0, n_recurrent_layers=1, n_output_layers=0))


def transformers_gemma() -> Model:
    from transformers import Gemma3TextConfig

    sizes = {"hidden_size": 640, "intermediate_size": 2048, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = Gemma3TextConfig(num_hidden_layers=1, head_dim=256, sliding_window=512, vocab_size=VOCAB_SIZE, **sizes)
    model = HFCausalLM(empty_module("AutoModelForCausalLM", config, trusted=False), Path())
    model.logit_transform = LogitTransform()  # measuring it takes real values
    return model


def all_cases() -> list[Case]:
    cases = []
    for size in HEAD_SIZES:
        quick_on = EVERY_CARD if size >= 128 else ()
        cases.append(Case(f"attention, heads of {size}", partial(attend, size, LENGTH), quick_on))
    return [
        *cases,
        Case("attention, fp32", partial(attend, 128, LENGTH, "fp32"), EVERY_CARD),
        Case("attention, short rows", partial(attend, 64, SHORT_LENGTH), EVERY_CARD),
        Case("attention, shortest rows for flex", partial(attend, 64, kernels.FLEX_MIN_LENGTH)),
        Case("loss", cross_entropy, EVERY_CARD),
        Case("loss, capped", partial(cross_entropy, 30.0)),
        Case("log-probabilities", log_probabilities),
        Case("MuonH", update, ("A100",)),
        Case("decoder, whole rows", partial(blocks, partial(llama, 64), whole_rows=True), ("T4",)),
        Case("decoder, packed rows", partial(blocks, partial(llama, 96))),
        Case("decoder, short rows", partial(blocks, partial(llama, 128), [(ROWS, SHORT_LENGTH)])),
        Case("decoder, shapes that vary", partial(blocks, partial(llama, 64), [(ROWS, LENGTH), (3, 640)])),
        Case("decoder with LoRA", partial(blocks, llama_with_lora)),
        Case("mixture of experts", partial(blocks, moe), ("H100",)),
        Case("encoder", partial(blocks, encoder)),
        Case("a decoder of transformers", partial(blocks, transformers_gemma)),
        Case("looped", partial(blocks, looped)),
    ]


def known_faults() -> list[KnownFault]:
    """Flex attention where `choose_kernels` keeps it out. A check that passed these could not be trusted."""

    def flex_on_short_rows() -> None:
        with mock.patch.object(kernels, "FLEX_MIN_LENGTH", 0):
            attend(64, SHORT_LENGTH)

    def flex_in_fp32() -> None:
        attend(128, LENGTH, forced=kernels.Kernels(torch.float32, compile=True, attention="flex"))

    return [
        KnownFault("flex attention on short rows", flex_on_short_rows, "A100", "NoValidChoicesError"),
        KnownFault("flex attention in fp32", flex_in_fp32, "T4", "bytes of shared memory"),
    ]
