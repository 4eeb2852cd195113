"""Measuring how far an export moves a model's outputs, on one fixed sentence."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.errors import notice
from treadle.models.folder import ModelFiles
from treadle.models.parameters import specs
from treadle.models.placing import place, starting_values
from treadle.models.quantizing import quantizable_layers, quantize
from treadle.seeds import torch_generator

PROBE = (
    "The weaver came to the market at dawn, and asked what the red wool would cost. It was 12 pence a pound. "
    "She bought three pounds, went home by the river, and worked at her loom until the light had gone."
)
PROBE_TOKENS = 32


def report_merge(adapted: ModelFiles, merged: ModelFiles) -> None:
    """An adapter that was trained beside a base in 4 bits has been merged into the unquantized base."""
    if not adapted.model.quantized_layers or merged.model.quantized_layers:
        return
    as_trained = replace(adapted, model=copy.deepcopy(adapted.model))
    quantize(as_trained.model, None)
    before = probe(as_trained, streamed=as_trained.model.quantized_layers)
    after = probe(replace(merged, model=copy.deepcopy(merged.model)), streamed=quantizable_layers(merged.model))
    notice(
        "The adapter was trained on a base in 4 bits, and is merged into the unquantized base. "
        f"That moves {change_in_words(before, after)}. Compare the two with `treadle eval`."
    )


@torch.no_grad()
def probe(files: ModelFiles, streamed: Sequence[str] = ()) -> Tensor:
    """Logits [T, V] for a fixed text, computed in float32. It gives the model its memory.

    The matrices of the `streamed` layers are in memory only while they are used, so a large model fits.
    """
    model = files.model.float().eval()
    if files.tokenizer is None:
        ids = torch.randint(model.vocab_size, (PROBE_TOKENS,), generator=torch_generator(0, "probe")).tolist()
    else:
        ids = list(files.tokenizer.encode(PROBE))
    length = min(PROBE_TOKENS, model.context_length or PROBE_TOKENS)
    _place_streaming(files, streamed)
    hidden = model(Batch.of_documents([ids[:length]])).hidden[0]
    if model.task == "classifier" and not model.causal:  # it reads the first token alone
        hidden = hidden[:1]
    return model.head().logits(hidden)


def _place_streaming(files: ModelFiles, streamed: Sequence[str]) -> None:
    parameter_specs = specs(files.model)
    weights = dict(files.weights)

    def load(name: str, empty: nn.Parameter, layer: nn.Module, *_: Any) -> None:
        values = starting_values(name, empty.shape, parameter_specs[name], files.weights, seed=0)
        layer.weight = nn.Parameter(values.to(empty.dtype), requires_grad=False)

    def release(layer: Any, *_: Any) -> None:
        layer.weight = nn.Parameter(torch.empty(0), requires_grad=False)

    for layer_name in streamed:
        layer = files.model.get_submodule(layer_name)
        name = f"{layer_name}.weight"
        layer.register_forward_pre_hook(partial(load, name, files.model.get_parameter(name)))
        layer.register_forward_hook(release)
        release(layer)
        del weights[name]
    place(files.model, weights, torch.device("cpu"))


def change_in_words(before: Tensor, after: Tensor) -> str:
    if before.shape[-1] == 1:
        return f"the score of a test sentence by {float((after - before).abs().max()):.2g}"
    logprobs = before.log_softmax(-1)
    change = (after.log_softmax(-1) - logprobs).abs().nan_to_num()  # a masked id has minus infinity in both
    expected = (logprobs.exp() * change).sum(-1)  # [T]
    return (
        f"log-probabilities on a test sentence by {float(expected.mean()):.2g} on average "
        f"({float(expected.max()):.2g} at most)"
    )
