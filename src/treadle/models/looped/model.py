"""The looped model: a normalised transformer whose middle layers run several times with the same weights.

It follows nGPT (Loshchilov et al. 2024). Parameter names are those that transformers gives Dory in memory.
B batch, T sequence length, D hidden size, H attention heads, G key and value heads, E head size.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.errors import InputError, notice
from treadle.models.base import Flops, Model, Output, attention_flops
from treadle.models.cache import Cache
from treadle.models.folder import LoadOptions
from treadle.models.looped import formats as looped_formats
from treadle.models.looped.config import LoopedSettings
from treadle.models.parameters import Embedding, Init, Linear, Role, Spec, constant, declare, set_spec, specs
from treadle.models.projections import JointProjections
from treadle.models.sharing import shared_prefix
from treadle.models.weights import LazyStateDict, read_weights, write_weights
from treadle.ops.attention import Mask
from treadle.ops.layers import Rotation, at_least_fp32, rms_norm, rotary_frequencies, rotate, swiglu
from treadle.ops.loss import Head
from treadle.ops.prefix import SharedPrefix, attend_shared
from treadle.ops.profiling import profile_range
from treadle.storage.files import write_json

ROWS, COLUMNS = 1, 0
"""The axis along which a matrix's rows run, and that of its columns."""
UNIT_TOLERANCE = 0.02
"""Ten times what storing a unit vector in bf16 costs."""


class Context(NamedTuple):
    """What the blocks of one forward pass share."""

    masks: dict[int | None, Mask]
    """By sliding window. None is full attention."""
    rotations: dict[int | None, Rotation]
    """By window: sliding and full layers have rotary bases of their own."""
    cache: Cache | None
    prefix: SharedPrefix | None
    """If the documents share a prefix, the blocks run on the batch's U distinct tokens, as [1, U, D]."""
    loop: int = 0
    """Each pass through a layer has keys and values of its own."""


def unit(x: Tensor) -> Tensor:
    """x / sqrt(sum(x^2) + 1e-6) over the last axis."""
    return rms_norm(x, None, 1e-6 / x.shape[-1]) * x.shape[-1] ** -0.5


class Attention(JointProjections):
    joint = ("q_proj", "k_proj", "v_proj", "gate_proj")
    sqk: Tensor
    s_gate: Tensor

    def __init__(self, config: LoopedSettings, layer: int) -> None:
        super().__init__()
        self.config = config
        self.window = config.window(layer)
        width = config.hidden_size
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        self.q_proj = _linear(width, queries)
        self.k_proj = _linear(width, keys)
        self.v_proj = _linear(width, keys)
        self.gate_proj = _linear(width, queries)
        self.o_proj = _linear(queries, width, COLUMNS)
        _declare_scales(self, ("sqk", "s_gate"), queries, config.initializer_range)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """x [B, T, D] -> [B, T, D]"""
        size = self.config.head_dim
        sigma = self.config.initializer_range  # the scales are stored as multiples of it
        rotation = context.rotations[self.window]
        q, k, v, gates = self.project(x)  # q_proj(x), k_proj(x), v_proj(x) and gate_proj(x)
        q = q.unflatten(-1, (-1, size))  # [B, T, H, E]
        k = k.unflatten(-1, (-1, size))  # [B, T, G, E]
        v = v.unflatten(-1, (-1, size))  # [B, T, G, E]
        query_scale = (self.sqk.view(-1, size) * (size**0.5 / sigma)).square()  # [H, E]
        q = rotate(unit(q), rotation) * query_scale
        k = rotate(unit(k), rotation)
        if context.cache is not None:
            k = context.cache.extend((self, context.loop, "k"), k)
            v = context.cache.extend((self, context.loop, "v"), v)
        y = attend_shared(q, k, v, context.masks[self.window], context.prefix).flatten(2)  # [B, T, H*E]
        gate_scale = (self.s_gate * (x.shape[-1] ** 0.25 / sigma)).square()  # [H*E]
        y = y * (gates * gate_scale).sigmoid()
        return self.o_proj(unit(y))


class MLP(JointProjections):
    joint = ("gate_proj", "up_proj")
    suv_gate: Tensor
    suv_up: Tensor

    def __init__(self, config: LoopedSettings) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.intermediate_size
        self.gate_proj = _linear(width, inner)
        self.up_proj = _linear(width, inner)
        self.down_proj = _linear(inner, width, COLUMNS)
        _declare_scales(self, ("suv_gate", "suv_up"), inner, 1)

    def forward(self, x: Tensor) -> Tensor:
        """x [B, T, D] -> [B, T, D]"""
        root = x.shape[-1] ** 0.5
        gate, up = self.project(x)
        gate = gate * (self.suv_gate * root)
        up = up * (self.suv_up * root)
        return self.down_proj(unit(swiglu(gate, up)))


class Block(nn.Module):
    lambda_1: Tensor
    lambda_2: Tensor

    def __init__(self, config: LoopedSettings, layer: int) -> None:
        super().__init__()
        self.self_attn = Attention(config, layer)
        self.mlp = MLP(config)
        self.rate = config.ngpt_alpha_init / config.initializer_range
        _declare_scales(self, ("lambda_1", "lambda_2"), config.hidden_size, config.initializer_range)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """x [B, T, D] -> [B, T, D]"""
        x = unit(x)
        with profile_range("attention"):
            x = unit(self._towards(x, self.self_attn(x, context), self.lambda_1))
        return self._towards(x, self.mlp(x), self.lambda_2)

    def _towards(self, x: Tensor, proposal: Tensor, rates: Tensor) -> Tensor:
        """nGPT's residual step: move each channel of x a learned share of the way to the normalised proposal."""
        return torch.addcmul(x, (rates * self.rate).abs(), unit(at_least_fp32(proposal)) - x)


class Body(nn.Module):
    def __init__(self, config: LoopedSettings) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, _on_sphere(ROWS))
        set_spec(self.embed_tokens, "weight", Spec(Role.EMBEDDING, _on_sphere(ROWS), ROWS))
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.layers))


class Looped(Model):
    looped = True
    stateless = True

    def __init__(self, config: LoopedSettings, other_keys: Mapping[str, Any] | None = None) -> None:
        """`other_keys` are those of a config.json that mean nothing here. They are written back as they came."""
        super().__init__()
        config.check()
        self.config = config
        self.vocab_size = config.vocab_size
        self.context_length = config.context_length
        self.other_keys = dict(other_keys or {})
        self.model = Body(config)
        self.lm_head = _linear(config.hidden_size, config.vocab_size, role=Role.HEAD)
        _declare_scales(self.lm_head, ("logit_scale",), config.vocab_size, config.initializer_range)

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        """Tokens [B, T] -> hidden states [B, T, D]."""
        prefix = shared_prefix(self, batch, cache)
        if prefix is not None:
            batch = prefix.inputs(batch)  # [B, T] -> [1, U]
        context = self._context(batch, cache, prefix)
        layers = self.model.layers
        input_layers, recurrent_layers, output_layers = self._sections()

        x = at_least_fp32(self.model.embed_tokens(batch.tokens))  # [B, T, D]
        for layer in input_layers:
            x = layers[layer](x, context)
        injected = unit(x)  # every loop sees the input layers' output again
        for loop in range(batch.loops or self.config.n_recurrent_loops):
            x = unit(x) + injected
            for layer in recurrent_layers:
                x = layers[layer](x, context._replace(loop=loop))
        for layer in output_layers:
            x = layers[layer](x, context)
        x = unit(x)

        if prefix is not None:
            x = prefix.expand(x)  # [1, U, D] -> [B, T, D]
        return Output(x)

    def _context(self, batch: Batch, cache: Cache | None, prefix: SharedPrefix | None) -> Context:
        config = self.config
        starts = None if cache is None else cache.begin(batch)
        masks = {}
        rotations = {}
        for window in {config.window(layer) for layer in range(config.layers)}:
            theta = config.sliding_rope_theta if window else config.full_rope_theta
            frequencies = rotary_frequencies(config.head_dim // 2, theta, batch.tokens.device)
            masks[window] = Mask(batch.documents, window=window, starts=starts)
            rotations[window] = Rotation(batch.positions, frequencies)
        return Context(masks, rotations, cache, prefix)

    def head(self) -> Head:
        scales = cast(Tensor, self.lm_head.logit_scale) / self.config.initializer_range
        return Head(self.lm_head.weight * scales[:, None])

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def depth(self) -> int:
        return len(self._visited())

    def adopt(self, weights: LazyStateDict) -> None:
        """Settle the axis along which each trained matrix stays at unit length."""
        projection = self.config.projection
        turned = []
        for name, spec in specs(self).items():
            if spec.unit_axis is None:
                continue
            if projection == "off":
                set_spec(self, name, replace(spec, unit_axis=None))
            elif projection == "auto" and name in weights and self.get_parameter(name).requires_grad:
                axis = _measured_axis(name, weights[name]().float(), spec.unit_axis)
                if axis != spec.unit_axis:
                    set_spec(self, name, replace(spec, unit_axis=axis))
                    turned.append(name)
        if turned:
            kinds = ", ".join(sorted({name.split(".")[-2] for name in turned}))
            notice(f"{len(turned)} matrices ({kinds}) have unit length along the other axis than nGPT's, and keep it.")

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        config = self.config
        windows = [config.window(layer) for layer in self._visited(loops)]
        attention = config.head_dim * (3 * config.num_attention_heads + 2 * config.num_key_value_heads)
        mlp = 3 * config.intermediate_size
        matrices = 2 * config.hidden_size * (config.vocab_size + len(windows) * (attention + mlp))
        nominal, attended = attention_flops(seq_len, config.num_attention_heads, config.head_dim, windows)
        return Flops(matrices + nominal, matrices + attended)

    def activation_size(self) -> int:
        config = self.config
        heads = config.head_dim * (10 * config.num_attention_heads + 3 * config.num_key_value_heads)
        return max(1, len(self._visited())) * (8 * config.hidden_size + heads + 7 * config.intermediate_size)

    def write_config(self, folder: Path) -> None:
        axes = {name: spec.unit_axis for name, spec in specs(self).items() if spec.unit_axis is not None}
        training = {"projection": self.config.projection, "projection_axes": axes}
        write_json(folder / "config.json", looped_formats.write_config(self.config, self.other_keys) | training)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        dtype = str(weights["model.layers.0.lambda_1"]().dtype).removeprefix("torch.")
        write_json(folder / "config.json", looped_formats.write_config(self.config, self.other_keys) | {"dtype": dtype})
        write_weights(folder, {looped_formats.released_name(name): read for name, read in weights.items()})

    def _sections(self) -> tuple[range, range, range]:
        """The input, recurrent and output layers."""
        start = self.config.n_input_layers
        stop = self.config.layers - self.config.n_output_layers
        return range(start), range(start, stop), range(stop, self.config.layers)

    def _visited(self, loops: int | None = None) -> list[int]:
        """The layers in the order in which a token passes them."""
        first, recurrent, last = self._sections()
        visited = list(first)
        for _ in range(loops or self.config.n_recurrent_loops):
            visited.extend(recurrent)
        visited.extend(last)
        return visited


def open_folder(folder: Path, config: Mapping[str, Any], options: LoadOptions) -> tuple[Looped, LazyStateDict]:
    settings, other_keys = looped_formats.read_config(config, folder / "config.json")
    weights = looped_formats.own_names(read_weights(folder), folder)
    return Looped(options.adjust(settings, has_weights=bool(weights)), other_keys), weights


def _measured_axis(name: str, matrix: Tensor, usual: int) -> int:
    """The axis along which the matrix has unit length; the usual one if both have."""
    lengths = {}
    for axis in (usual, 1 - usual):
        norms = matrix.norm(dim=axis)
        lengths[axis] = norms[norms != 0]  # unused tokens may have rows of zeros
        if ((lengths[axis] - 1).abs() <= UNIT_TOLERANCE).all():
            return axis
    rows = f"{lengths[ROWS].min():.3g} to {lengths[ROWS].max():.3g}"
    columns = f"{lengths[COLUMNS].min():.3g} to {lengths[COLUMNS].max():.3g}"
    raise InputError(
        f"{name} has unit length along neither axis: its rows measure {rows} and its columns {columns}. "
        "Set projection (--model.projection, or in config.json) to off to train it as it is, or ngpt to normalise it."
    )


def _on_sphere(axis: int) -> Init:
    return lambda tensor, generator: tensor.copy_(F.normalize(tensor.normal_(generator=generator), dim=axis))


def _linear(inputs: int, outputs: int, axis: int = ROWS, role: Role = Role.MATRIX) -> Linear:
    linear = Linear(inputs, outputs, _on_sphere(axis), role)
    set_spec(linear, "weight", Spec(role, _on_sphere(axis), axis))
    return linear


def _declare_scales(module: nn.Module, names: Sequence[str], size: int, value: float) -> None:
    for name in names:
        declare(module, name, (size,), Spec(Role.VECTOR, constant(value)))
