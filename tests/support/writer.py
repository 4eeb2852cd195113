"""Tiny readers and records for the writer's tests, and its definition in terms of transformers alone."""

import random

import torch
import torch.nn.functional as F

from treadle.data.tokens.tokenizer import Tokenizer

from support import write_jsonl

SHAPE = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256, "initializer_range": 0.1}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}


def tiny(family, seed=0, **changes):
    import transformers

    torch.manual_seed(seed)
    if family != "qwen3_5":
        shape = {"vocab_size": 260, "n_embd": 32, "n_head": 4, "n_positions": 256} if family == "gpt2" else SHAPE
        config = transformers.AutoConfig.for_model(family, **{**shape, "num_hidden_layers": 2, **changes})
        return transformers.AutoModelForCausalLM.from_config(config).eval()
    config = transformers.Qwen3_5TextConfig(**{**SHAPE, **LINEAR, "num_hidden_layers": 4, **changes})
    model = transformers.Qwen3_5ForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.fill_(-4)  # slow decay, or the recurrent state would hardly matter
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    Tokenizer.of_bytes().save(folder)
    return folder


def records(count=12, seed=0, fields=3):
    """The last quarter is marked val."""
    draw = random.Random(seed)

    def text(least, most):
        return "".join(draw.choices("abcdef ", k=draw.randint(least, most))).strip() + "."

    return [
        {
            "id": f"r{n}",
            "split": "val" if n >= 0.75 * count else "train",
            "context": f"{n} {text(3, 20)}",
            "fields": [{"prompt": text(1, 5), "target": text(1, 6)} for _ in range(draw.randint(1, fields))],
        }
        for n in range(count)
    ]


def write_records(path, **options):
    return write_jsonl(path, records(**options))


def defined_logits(reference, own, ids, context_length, scale):
    """[len(ids), V] from one causal pass of transformers' model, with the tensors `own` acting after the context."""
    writes = (torch.arange(len(ids)) >= context_length)[None, :, None]
    hooks = []
    for path, module in reference.named_modules():
        mine = {name.partition(f"{path}.")[2]: tensor for name, tensor in own.items() if f".{path}." in name}

        def mlp(_, inputs, y, w=mine):
            inner = F.silu(inputs[0] @ w["gate_proj.weight"].T) * (inputs[0] @ w["up_proj.weight"].T)
            return torch.where(writes, inner @ w["down_proj.weight"].T, y)

        def lora(_, inputs, y, w=mine):
            return y + writes * scale * (inputs[0] @ w["change.lora_A.weight"].T @ w["change.lora_B.weight"].T)

        if path.endswith(".mlp") or "change.lora_A.weight" in mine:
            hooks.append(module.register_forward_hook(mlp if path.endswith(".mlp") else lora))
    try:
        return reference(torch.tensor([ids]), use_cache=False).logits[0]
    finally:
        for hook in hooks:
            hook.remove()
