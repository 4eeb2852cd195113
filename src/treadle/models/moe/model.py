"""The mixture-of-experts decoder. Parameter names are those of Marin's checkpoints.

B batch, T sequence length, D hidden size, H attention heads, G key and value heads, E head size, K experts a token.
A "long" layer has full attention, and the others a sliding window.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.errors import InputError, SettingsError
from treadle.models.base import Flops, Output, PipelineModel, attention_flops, run_blocks
from treadle.models.cache import Cache
from treadle.models.folder import FORMAT_VERSION, LoadOptions
from treadle.models.moe.config import MoeModelSettings
from treadle.models.moe.router import Router, squared_logsumexp
from treadle.models.parameters import Embedding, Init, Linear, RMSNorm, Role, Spec, constant, declare
from treadle.models.portable import add_modelling_file
from treadle.models.projections import JointProjections
from treadle.models.sharing import shared_prefix
from treadle.models.weights import LazyStateDict, read_weights
from treadle.ops.attention import Mask
from treadle.ops.experts import run_experts
from treadle.ops.layers import Rotation, rms_norm, rotary_frequencies, rotate, sigmoid_gate, swiglu
from treadle.ops.loss import Head
from treadle.ops.prefix import SharedPrefix, attend_shared
from treadle.ops.profiling import profile_range
from treadle.ops.rejection import gated_rejection
from treadle.settings.values import changed
from treadle.storage.files import write_json

MODEL_TYPE = "grug_moe"
HEAD_EPS = 1e-6
_INERT = re.compile(
    r"model_type|architectures|\w+_version|(torch_)?dtype|use_cache|\w+_token_id|_\w+|max_position_embeddings"
    r"|auto_map|id2label|label2id|problem_type"
)
"""Keys of a config.json that do not change what this model computes."""


class Context(NamedTuple):
    """What the blocks of one forward pass share."""

    masks: dict[int | None, Mask]
    """By sliding window. None is full attention."""
    rotation: Rotation
    copies: Tensor
    """[B, T] how many tokens each slot stands for: none at padding, and several in a shared prefix."""
    has_previous: Tensor
    """[B, T, 1, 1] False at a document's first token."""
    cache: Cache | None
    prefix: SharedPrefix | None = None
    """If the documents share a prefix, the blocks run on the batch's U distinct tokens, as [1, U, D]."""


class NormGate(nn.Module):
    """Scales each channel of a normalised vector by a low-rank function of it."""

    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        self.down_proj = Linear(config.hidden_size, config.gated_norm_rank, _init(config))
        self.up_proj = Linear(config.gated_norm_rank, config.hidden_size, _init(config))

    def forward(self, x: Tensor) -> Tensor:
        return sigmoid_gate(x, self.up_proj(F.silu(self.down_proj(x))))


class Attention(JointProjections):
    joint = ("q_proj", "k_proj", "v_proj")

    def __init__(self, config: MoeModelSettings, layer: int) -> None:
        super().__init__()
        self.config = config
        self.window = config.window(layer)
        width = config.hidden_size
        heads = config.num_attention_heads
        size = config.head_size
        init = _init(config)
        self.q_proj = Linear(width, heads * size, init)
        self.k_proj = Linear(width, config.num_key_value_heads * size, init)
        self.v_proj = Linear(width, config.num_key_value_heads * size, init)
        self.o_proj = Linear(heads * size, width, init)
        self.attn_gate = Linear(width, heads, constant(0), Role.GATE)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """x [B, T, D] -> [B, T, D]"""
        config = self.config
        size = config.head_size
        is_long = self.window is None
        q, k, v = self.project(x)  # q_proj(x), k_proj(x) and v_proj(x)
        q = q.unflatten(-1, (-1, size))  # [B, T, H, E]
        k = k.unflatten(-1, (-1, size))  # [B, T, G, E]
        v = v.unflatten(-1, (-1, size))  # [B, T, G, E]
        if is_long and config.pko:
            k = self._offset_keys(k, context)
        q = rms_norm(q, None, HEAD_EPS)  # QK-norm, without a weight
        k = rms_norm(k, None, HEAD_EPS)
        if config.long_rope or not is_long:
            q = rotate(q, context.rotation)
            k = rotate(k, context.rotation)
        own_values = v
        if context.cache is not None:
            k = context.cache.extend((self, "k"), k)
            v = context.cache.extend((self, "v"), v)
        scale = config.qk_mult / size**0.5
        y = attend_shared(q, k, v, context.masks[self.window], context.prefix, scale=scale)  # [B, T, H, E]

        # Exclusive self-attention: a head passes on only what the token's own value does not already say.
        y = y.unflatten(2, (own_values.shape[2], -1))  # [B, T, G, H / G, E]
        own_values = own_values[:, :, :, None]  # [B, T, G, 1, E]
        gates = 2 * self.attn_gate(x).sigmoid().view(*y.shape[:-1], 1)  # one for each head
        y = gated_rejection(y, own_values, gates, HEAD_EPS)  # gates * (y - its projection on own_values)
        return self.o_proj(y.flatten(2))

    def _offset_keys(self, k: Tensor, context: Context) -> Tensor:
        """Partial key offset: each key takes its second half from the token before, or zeros in a document's first."""
        first_half, second_half = k.chunk(2, -1)
        if context.prefix is not None:  # only in the rows do tokens lie beside those before them
            second_half = context.prefix.expand(second_half)
        if context.cache is None:
            previous = F.pad(second_half[:, :-1], (0, 0, 0, 0, 1, 0))
        else:
            previous = context.cache.previous((self, "second_half"), second_half)
        previous = previous * context.has_previous
        if context.prefix is not None:
            previous = context.prefix.compact(previous)
        return torch.cat([first_half, previous], -1)


class Stack(nn.Module):
    """One matrix for each expert."""

    weight: Tensor

    def __init__(self, count: int, inputs: int, outputs: int, init: Init) -> None:
        super().__init__()
        declare(self, "weight", (count, outputs, inputs), Spec(Role.EXPERT, init))


class Experts(JointProjections):
    """The routed experts. Their number is the weights' first axis, so this also runs on a slice of them."""

    joint = ("gate_proj", "up_proj")

    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        count = config.num_experts
        width = config.hidden_size
        inner = config.moe_intermediate_size
        init = _init(config)
        self.gate_proj = Stack(count, width, inner, init)
        self.up_proj = Stack(count, width, inner, init)
        self.down_proj = Stack(count, inner, width, init)

    def can_join(self) -> bool:
        return "forward" not in vars(self)  # expert parallelism puts another in its place

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """x [N, D]; choices, weights [N, K] -> [N, D]. A choice of -1 adds nothing."""
        stacks = (self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)
        return run_experts(x, choices, weights, *stacks, gate_up=self.joined)


class RoutedMLP(nn.Module):
    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        self.config = config
        self.router = Router(config, _init(config))
        self.experts = Experts(config)

    def forward(self, x: Tensor, copies: Tensor) -> Output:
        """x [B, T, D] -> [B, T, D], with the router's statistics and z-loss. `copies` is that of the `Context`."""
        routing = self.router(x, copies.bool())  # choices and weights, each [B, T, K]
        y = self.experts(x.flatten(0, 1), routing.choices.flatten(0, 1), routing.weights.flatten(0, 1))  # [B*T, D]
        z_loss = None
        if self.config.router_z_loss_weight:
            z_loss = squared_logsumexp(routing.scores, copies) / self.config.num_hidden_layers
        statistics = self.router.sums(routing, copies) if self.training else {}
        return Output(y.view_as(x), statistics, z_loss)


class SharedExpert(JointProjections):
    joint = ("gate_proj", "up_proj")

    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.shared_expert_intermediate_size
        init = _init(config)
        self.gate_proj = Linear(width, inner, init, Role.EXPERT)
        self.up_proj = Linear(width, inner, init, Role.EXPERT)
        self.down_proj = Linear(inner, width, init, Role.EXPERT)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project(x)
        return self.down_proj(swiglu(gate, up))


class Block(nn.Module):
    def __init__(self, config: MoeModelSettings, layer: int) -> None:
        super().__init__()
        self.metric_prefix = f"router/{layer}/"
        self.input_layernorm = _norm(config)
        self.attn_gated_norm = NormGate(config)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = _norm(config)
        self.mlp_gated_norm = NormGate(config)
        self.mlp = RoutedMLP(config)
        self.shared_expert = SharedExpert(config) if config.shared_expert_intermediate_size else None

    def forward(self, x: Tensor, context: Context) -> Output:
        """x [B, T, D] -> [B, T, D]"""
        with profile_range("attention"):
            x = x + self.self_attn(self.attn_gated_norm(self.input_layernorm(x)), context)
        normed = self.mlp_gated_norm(self.post_attention_layernorm(x))
        with profile_range("experts"):
            routed = self.mlp(normed, context.copies)
        if self.shared_expert is not None:
            with profile_range("shared expert"):
                x = x + self.shared_expert(normed)
        return Output(x + routed.hidden, routed.statistics, routed.penalty)  # torch 2.11 cannot compile `_replace`

    def __call__(self, *arguments: Any, **keywords: Any) -> Output:
        # The layer's number joins the keys out here, so that all layers share one compiled forward pass.
        output = super().__call__(*arguments, **keywords)
        statistics = {self.metric_prefix + name: value for name, value in output.statistics.items()}
        return output._replace(statistics=statistics)


class Body(nn.Module):
    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, _init(config))
        self.embed_norm = _norm(config)
        self.embed_gated_norm = NormGate(config)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm = _norm(config)
        self.final_gated_norm = NormGate(config)


class Moe(PipelineModel):
    stateless = True

    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        config.check()
        self.config = config
        self.vocab_size = config.vocab_size
        self.row_group = None if config.freeze_bias else config.qb_group_rows
        self.model = Body(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, _init(config), Role.HEAD)

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        """Tokens [B, T] -> hidden states [B, T, D], with the routers' statistics and z-loss."""
        # Routers that rebalance take their quantiles over whole rows, so only frozen ones can share a prefix.
        prefix = shared_prefix(self, batch, cache) if self.config.freeze_bias else None
        if prefix is None:
            context = self.context(batch, cache)
        else:
            batch = prefix.inputs(batch)  # [B, T] -> [1, U]
            context = self.context(batch, cache)._replace(copies=prefix.copies, prefix=prefix)

        x = self.enter(batch)  # the normalised embeddings, [B, T, D]
        output = run_blocks(self.blocks(), Output(x), context)  # x = block(x, context), for each block
        x = self.leave(output.hidden)  # the final norm

        if prefix is not None:
            x = prefix.expand(x)  # [1, U, D] -> [B, T, D]
        return output._replace(hidden=x)

    def context(self, batch: Batch, cache: Cache | None) -> Context:
        config = self.config
        documents = batch.documents
        starts = None if cache is None else cache.begin(batch)
        masks = {window: Mask(documents, window=window, starts=starts) for window in set(_windows(config))}
        # Partial RoPE: only the first half of each head turns.
        frequencies = rotary_frequencies(config.head_size // 4, config.rope_theta, documents.device)
        rotation = Rotation(batch.positions, frequencies)
        # True at a row's first slot: what comes before it is the cache's last token, or else zeros.
        has_previous = F.pad(documents[:, 1:] == documents[:, :-1], (1, 0), value=True)
        return Context(masks, rotation, batch.real, has_previous[..., None, None], cache)

    def enter(self, batch: Batch) -> Tensor:
        return self.model.embed_gated_norm(self.model.embed_norm(self.model.embed_tokens(batch.tokens)))

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def leave(self, x: Tensor) -> Tensor:
        return self.model.final_gated_norm(self.model.norm(x))

    def head(self) -> Head:
        return Head(self.lm_head.weight)

    def ends(self) -> tuple[Sequence[nn.Module], Sequence[nn.Module]]:
        body = self.model
        first = [body.embed_tokens, body.embed_norm, body.embed_gated_norm]
        last = [body.norm, body.final_gated_norm, self.lm_head]
        return first, last

    def after_step(self, statistics: Mapping[str, Tensor]) -> dict[str, Any]:
        """Rebalance the routers. Returns each one's figures, and their means over the layers."""
        by_layer = {}
        by_figure = defaultdict(list)
        for block in self.modules():
            if not isinstance(block, Block):
                continue
            prefix = block.metric_prefix
            sums = {key.removeprefix(prefix): value for key, value in statistics.items() if key.startswith(prefix)}
            if not sums:
                continue
            for name, value in block.mlp.router.rebalance(sums).items():
                by_layer[prefix + name] = value
                if name != "counts":
                    by_figure[name].append(value)
        means = {f"router/{name}": fmean(values) for name, values in by_figure.items()}
        return means | by_layer

    def active_parameter_count(self) -> int:
        config = self.config
        unvisited = config.num_hidden_layers * (config.num_experts - config.num_experts_per_tok)
        return self.parameter_count() - unvisited * 3 * config.hidden_size * config.moe_intermediate_size

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        head = 2 * self.config.hidden_size * self.vocab_size
        body = body_flops(self.config, seq_len)
        return Flops(head + body.nominal, head + body.attended)

    def activation_size(self) -> int:
        config = self.config
        stream = 8 * config.hidden_size + 4 * config.gated_norm_rank
        heads = 4 * config.head_size * (config.num_attention_heads + config.num_key_value_heads)
        routed = 2 * config.num_experts_per_tok * config.moe_intermediate_size + config.num_experts
        shared = 3 * config.shared_expert_intermediate_size
        return config.num_hidden_layers * (stream + heads + routed + shared)

    def write_config(self, folder: Path) -> None:
        config = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **asdict(self.config)}
        write_json(folder / "config.json", config)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        super().write(folder, weights)
        add_modelling_file(folder, "GrugMoe", "ForCausalLM" if self.task == "decoder" else "ForSequenceClassification")


def body_flops(config: MoeModelSettings, seq_len: int) -> Flops:
    """Without the head, as a budget counts them. Norms and gates are too small to count."""
    experts = 3 * (config.num_experts_per_tok * config.moe_intermediate_size + config.shared_expert_intermediate_size)
    projections = 2 * config.head_size * (config.num_attention_heads + config.num_key_value_heads)
    matrices = 2 * config.num_hidden_layers * config.hidden_size * (experts + config.num_experts + projections)
    nominal, attended = attention_flops(seq_len, config.num_attention_heads, config.head_size, _windows(config))
    return Flops(matrices + nominal, matrices + attended)


def open_folder(folder: Path, config: Mapping[str, Any], options: LoadOptions) -> tuple[Moe, LazyStateDict]:
    values = {key: value for key, value in config.items() if not _INERT.fullmatch(key)}
    if values.pop("tie_word_embeddings", False):
        raise InputError(f"{folder / 'config.json'}: this architecture has no tied head. Remove tie_word_embeddings.")
    try:
        settings = changed(MoeModelSettings(), values)
    except SettingsError as error:
        raise InputError(f"{folder / 'config.json'}: {error}") from error
    weights = read_weights(folder)
    return Moe(options.adjust(settings, has_weights=bool(weights))), weights


def _windows(config: MoeModelSettings) -> list[int | None]:
    return [config.window(layer) for layer in range(config.num_hidden_layers)]


def _norm(config: MoeModelSettings) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.rms_norm_eps)


def _init(config: MoeModelSettings) -> Init:
    deviation = config.initializer_range
    if deviation is None:
        deviation = 0.5 / config.hidden_size**0.5
    return lambda tensor, generator: nn.init.trunc_normal_(tensor, a=-3, b=3, generator=generator).mul_(deviation)
