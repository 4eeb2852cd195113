"""The mixture-of-experts decoder. B rows, T slots, D width. Parameter names are those of Marin's checkpoints."""

import re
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
from treadle.models.base import Flops, Output, PipelineModel, attention_flops
from treadle.models.cache import Cache
from treadle.models.folder import FORMAT_VERSION, LoadOptions
from treadle.models.moe.config import MoeModelSettings
from treadle.models.moe.router import Router, squared_logsumexp
from treadle.models.parameters import Embedding, Init, Linear, RMSNorm, Role, Spec, constant, declare
from treadle.models.weights import LazyStateDict, read_weights
from treadle.ops.attention import Mask, attend
from treadle.ops.experts import run_experts
from treadle.ops.layers import Rotation, rms_norm, rotary_frequencies, rotate, swiglu
from treadle.ops.loss import Head
from treadle.ops.profiling import profile_range
from treadle.ops.rejection import gated_rejection
from treadle.settings.values import changed
from treadle.storage.files import write_json

MODEL_TYPE = "grug_moe"
HEAD_EPS = 1e-6
_INERT = re.compile(
    r"model_type|architectures|\w+_version|(torch_)?dtype|use_cache|\w+_token_id|_\w+|max_position_embeddings"
)
"""Keys of a config.json that do not change what this model computes."""


class Context(NamedTuple):
    masks: dict[int | None, Mask]
    """By window."""
    rotation: Rotation
    real: Tensor
    """[B, T] False at padding."""
    follows: Tensor
    """[B, T, 1, 1] False at a document's first token."""
    cache: Cache | None


class NormGate(nn.Module):
    """Scales each channel of a normalised vector by a low-rank function of it."""

    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        self.down_proj = Linear(config.hidden_size, config.gated_norm_rank, _init(config))
        self.up_proj = Linear(config.gated_norm_rank, config.hidden_size, _init(config))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.up_proj(F.silu(self.down_proj(x))).sigmoid_()


class Attention(nn.Module):
    def __init__(self, config: MoeModelSettings, layer: int) -> None:
        super().__init__()
        self.config, self.window = config, config.window(layer)
        width, heads, size, init = config.hidden_size, config.num_attention_heads, config.head_size, _init(config)
        self.q_proj = Linear(width, heads * size, init)
        self.k_proj = Linear(width, config.num_key_value_heads * size, init)
        self.v_proj = Linear(width, config.num_key_value_heads * size, init)
        self.o_proj = Linear(heads * size, width, init)
        self.attn_gate = Linear(width, heads, constant(0), Role.GATE)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        config, cache, long, size = self.config, context.cache, self.window is None, self.config.head_size
        q, k, own = (project(x).unflatten(-1, (-1, size)) for project in (self.q_proj, self.k_proj, self.v_proj))
        if long and config.pko:
            k = self._offset(k, context)
        q, k = rms_norm(q, None, HEAD_EPS), rms_norm(k, None, HEAD_EPS)
        if config.long_rope or not long:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        k, v = (k, own) if cache is None else (cache.extend((self, "k"), k), cache.extend((self, "v"), own))
        mixed = attend(q, k, v, context.masks[self.window], scale=config.qk_mult / size**0.5)
        # Exclusive self-attention: a head passes on only what the token's own value does not already say.
        mixed, own = mixed.unflatten(2, (own.shape[2], -1)), own[:, :, :, None]  # [B, T, key heads, their queries, E]
        gates = 2 * self.attn_gate(x).sigmoid().view(*mixed.shape[:-1], 1)
        return self.o_proj(gated_rejection(mixed, own, gates, HEAD_EPS).flatten(2))

    def _offset(self, k: Tensor, context: Context) -> Tensor:
        """The second half of each key becomes that of the token before."""
        kept, late = k.chunk(2, -1)
        known = late if context.cache is None else context.cache.extend((self, "late"), late)
        before = F.pad(known[:, -k.shape[1] - 1 : -1], (0, 0, 0, 0, 1, 0))[:, -k.shape[1] :]
        return torch.cat([kept, before * context.follows], -1)


class Stack(nn.Module):
    weight: Tensor

    def __init__(self, count: int, inputs: int, outputs: int, init: Init) -> None:
        super().__init__()
        declare(self, "weight", (count, outputs, inputs), Spec(Role.EXPERT, init))


class Experts(nn.Module):
    """The routed experts. Their number is the weights' first axis, so this also runs on a slice of them."""

    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        count, width, inner, init = config.num_experts, config.hidden_size, config.moe_intermediate_size, _init(config)
        self.gate_proj, self.up_proj = Stack(count, width, inner, init), Stack(count, width, inner, init)
        self.down_proj = Stack(count, inner, width, init)

    def forward(self, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """x [N, D]; choices, weights [N, K] -> [N, D]. A choice of -1 adds nothing."""
        return run_experts(x, choices, weights, self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)


class Routed(nn.Module):
    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        self.config, self.router, self.experts = config, Router(config, _init(config)), Experts(config)

    def forward(self, x: Tensor, real: Tensor) -> Output:
        config, routing = self.config, self.router(x, real)
        mixed = self.experts(x.flatten(0, 1), routing.choices.flatten(0, 1), routing.weights.flatten(0, 1))
        z = squared_logsumexp(routing.scores, real) / config.num_hidden_layers if config.router_z_loss_weight else None
        return Output(mixed.view_as(x), self.router.sums(routing, real) if self.training else {}, z)


class SharedExpert(nn.Module):
    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        width, inner, init = config.hidden_size, config.shared_expert_intermediate_size, _init(config)
        self.gate_proj, self.up_proj = Linear(width, inner, init, Role.EXPERT), Linear(width, inner, init, Role.EXPERT)
        self.down_proj = Linear(inner, width, init, Role.EXPERT)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: MoeModelSettings, layer: int) -> None:
        super().__init__()
        self.prefix = f"router/{layer}/"
        self.input_layernorm, self.attn_gated_norm = _norm(config), NormGate(config)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm, self.mlp_gated_norm = _norm(config), NormGate(config)
        self.mlp = Routed(config)
        self.shared_expert = SharedExpert(config) if config.shared_expert_intermediate_size else None

    def forward(self, x: Tensor, context: Context) -> Output:
        with profile_range("attention"):
            x = x + self.self_attn(self.attn_gated_norm(self.input_layernorm(x)), context)
        normed = self.mlp_gated_norm(self.post_attention_layernorm(x))
        with profile_range("experts"):
            routed = self.mlp(normed, context.real)
        if self.shared_expert is not None:
            with profile_range("shared expert"):
                x = x + self.shared_expert(normed)
        return routed._replace(hidden=x + routed.hidden)

    def __call__(self, *arguments: Any, **keywords: Any) -> Output:
        # The layer's number joins the keys out here, so that all layers share one compiled forward pass.
        output = super().__call__(*arguments, **keywords)
        return output._replace(statistics={self.prefix + name: value for name, value in output.statistics.items()})


class Body(nn.Module):
    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, _init(config))
        self.embed_norm, self.embed_gated_norm = _norm(config), NormGate(config)
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.num_hidden_layers))
        self.norm, self.final_gated_norm = _norm(config), NormGate(config)


class Moe(PipelineModel):
    stateless = True

    def __init__(self, config: MoeModelSettings) -> None:
        super().__init__()
        config.check()
        self.config, self.vocab_size = config, config.vocab_size
        self.row_group = None if config.freeze_bias else config.qb_group_rows
        self.model = Body(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, _init(config), Role.HEAD)

    def context(self, batch: Batch, cache: Cache | None) -> Context:
        config, documents = self.config, batch.documents
        masks = {window: Mask(documents, window=window) for window in set(_windows(config))}
        frequencies = rotary_frequencies(config.head_size // 4, config.rope_theta, documents.device)
        follows = F.pad(
            documents[:, 1:] == documents[:, :-1], (1, 0), value=True
        )  # a row's start has only zeros before
        return Context(masks, Rotation(batch.positions, frequencies), batch.real, follows[..., None, None], cache)

    def enter(self, batch: Batch) -> Tensor:
        return self.model.embed_gated_norm(self.model.embed_norm(self.model.embed_tokens(batch.tokens)))

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.model.layers)

    def leave(self, x: Tensor) -> Tensor:
        return self.model.final_gated_norm(self.model.norm(x))

    def head(self) -> Head:
        return Head(self.lm_head.weight)

    def ends(self) -> tuple[Sequence[nn.Module], Sequence[nn.Module]]:
        m = self.model
        return [m.embed_tokens, m.embed_norm, m.embed_gated_norm], [m.norm, m.final_gated_norm, self.lm_head]

    def after_step(self, statistics: Mapping[str, Tensor]) -> dict[str, Any]:
        layers = {}
        for block in (module for module in self.modules() if isinstance(module, Block)):
            sums = {k.removeprefix(block.prefix): v for k, v in statistics.items() if k.startswith(block.prefix)}
            if sums and (figures := block.mlp.router.rebalance(sums)):
                layers[block.prefix] = figures
        names = [name for name in next(iter(layers.values()), ()) if name != "counts"]
        means = {f"router/{name}": fmean(figures[name] for figures in layers.values()) for name in names}
        return means | {prefix + name: value for prefix, figures in layers.items() for name, value in figures.items()}

    def active_parameter_count(self) -> int:
        c = self.config
        unvisited = c.num_hidden_layers * (c.num_experts - c.num_experts_per_tok)
        return self.parameter_count() - unvisited * 3 * c.hidden_size * c.moe_intermediate_size

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        head = 2 * self.config.hidden_size * self.vocab_size
        return Flops(*(head + flops for flops in body_flops(self.config, seq_len)))

    def activation_size(self) -> int:
        c = self.config
        heads = c.head_size * 4 * (c.num_attention_heads + c.num_key_value_heads)
        experts = 2 * c.num_experts_per_tok * c.moe_intermediate_size + 3 * c.shared_expert_intermediate_size
        return c.num_hidden_layers * (8 * c.hidden_size + 4 * c.gated_norm_rank + heads + experts + c.num_experts)

    def write_config(self, folder: Path) -> None:
        config = {"model_type": MODEL_TYPE, "format_version": FORMAT_VERSION, **asdict(self.config)}
        write_json(folder / "config.json", config)


def body_flops(c: MoeModelSettings, seq_len: int) -> Flops:
    """Without the head, as a budget counts them. Norms and gates are too small to count."""
    experts = 3 * (c.num_experts_per_tok * c.moe_intermediate_size + c.shared_expert_intermediate_size)
    projections = 2 * c.head_size * (c.num_attention_heads + c.num_key_value_heads)
    matrices = 2 * c.num_hidden_layers * c.hidden_size * (experts + c.num_experts + projections)
    nominal, attended = attention_flops(seq_len, c.num_attention_heads, c.head_size, _windows(c))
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
    return Moe(options.adjust(settings, bool(weights))), weights


def _windows(config: MoeModelSettings) -> list[int | None]:
    return [config.window(layer) for layer in range(config.num_hidden_layers)]


def _norm(config: MoeModelSettings) -> RMSNorm:
    return RMSNorm(config.hidden_size, config.rms_norm_eps)


def _init(config: MoeModelSettings) -> Init:
    deviation = 0.5 / config.hidden_size**0.5 if config.initializer_range is None else config.initializer_range
    return lambda tensor, generator: nn.init.trunc_normal_(tensor, a=-3, b=3, generator=generator).mul_(deviation)
