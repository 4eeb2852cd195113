"""The sizes of a model's attention and experts, from which its kernels are chosen."""

from dataclasses import replace

from treadle.models.base import Model
from treadle.models.moe.model import Experts
from treadle.ops.kernels import Shapes


def kernel_shapes(model: Model, seq_len: int, expert_ranks: int = 1) -> Shapes:
    """A model whose `config` lacks transformers' usual names for its heads gets kernels that take any size."""
    shapes = Shapes(seq_len=seq_len, causal=model.causal, compilable=model.has_fixed_shapes())
    config = model.attention_config()
    heads = getattr(config, "num_attention_heads", None)
    if heads:
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
        shapes = replace(shapes, heads=heads, key_heads=key_heads, head_size=head_size)
    for module in model.modules():
        if isinstance(module, Experts):
            count, expert_width, width = module.gate_proj.weight.shape
            return replace(shapes, experts=count // expert_ranks, width=width, expert_width=expert_width)
    return shapes
