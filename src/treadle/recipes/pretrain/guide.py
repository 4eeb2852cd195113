"""The help of `demo`, `quick`, `dense` and `moe`."""

from dataclasses import replace

from treadle.recipes.pretrain.moe_settings import MoeSettings
from treadle.recipes.pretrain.settings import DenseSettings, QuickSettings
from treadle.recipes.shared.guide import Guide, capped_steps

_TRAINED_ON_DATA = "BPE trained on the data"
_FROM_BUDGET = "derived from --budget"


def _quick_defaults(settings: QuickSettings) -> dict[str, str]:
    defaults = {
        "optim.lr": "0.025 at depth 2, falling to 0.018 at depth 4",
        "seq_len": "32 x depth",
        "batch_rows": "4 x depth + 8",
        "tokens": "chosen from the size of the data and the depth; at most 4 epochs",
        "tokenizer": _TRAINED_ON_DATA,
    }
    if settings.init:
        defaults["optim.lr"] = "0.6 / hidden size and at most 0.01, for trained weights"
        defaults["seq_len"] = "that of --init, or else 32 x depth"
        defaults["tokenizer"] = "that of --init"
    return defaults


def _demo_defaults(settings: QuickSettings) -> dict[str, str]:
    return _quick_defaults(settings) | {"data": "Python's own reference manual"}


def _tokenizer(settings: DenseSettings | MoeSettings, standard: str, standard_size: int) -> str:
    vocab_size = settings.model.vocab_size
    if settings.init:
        return "that of --init"
    if vocab_size is None or vocab_size >= standard_size:
        return standard
    if vocab_size <= 384:
        return "bytes"
    return _TRAINED_ON_DATA


def _dense_defaults(settings: DenseSettings) -> dict[str, str]:
    rate = "3e-4, or 0.06 / hidden size if that is less" if settings.init else "3e-4"
    return {**capped_steps(settings), "optim.lr": rate, "tokenizer": _tokenizer(settings, "GPT-2's", 50_257)}


def _moe_defaults(settings: MoeSettings) -> dict[str, str]:
    defaults = {"tokenizer": _tokenizer(settings, "Llama 3's", 128_256)}
    if settings.budget is not None:
        defaults["optim.lr"] = _FROM_BUDGET
        for key in ("steps", "batch_rows"):
            if getattr(settings, key) is None:
                defaults[key] = _FROM_BUDGET
        return defaults
    defaults |= capped_steps(replace(settings, steps=settings.steps or 10_000))
    defaults["batch_rows"] = str(settings.batch_rows or 32)
    defaults["optim.lr"] = "6e-4" if settings.lr_defaults == "large-model" else "0.025"
    return defaults


_QUICK_FLAGS = (
    *("data", "model.depth", "tokens", "epochs", "minutes"),
    *("optim.lr", "optim.name", "batch_rows", "seq_len", "tokenizer", "seed"),
)

QUICK_GUIDE = Guide(
    title="Pretrain a small model on your own text, in minutes on a laptop.",
    details="The model is a Llama-style decoder. Its size, its tokenizer and the length of the run follow the data.",
    example={"data": "book.txt"},
    flags=_QUICK_FLAGS,
    defaults=_quick_defaults,
)
DEMO_GUIDE = Guide(
    title="See treadle work in about a minute, with no data or downloads.",
    details="It runs the quick recipe on Python's own reference manual, and prints a sample.",
    example={},
    flags=_QUICK_FLAGS,
    defaults=_demo_defaults,
)
DENSE_GUIDE = Guide(
    title="Pretrain a GPT, Llama or Qwen, or continue to pretrain one.",
    details="The default is a GPT of 406M parameters, for GPUs. Change it with --model.*, or name another with --init.",
    example={"data": "corpus/"},
    flags=(
        *("data", "init", "steps", "optim.lr", "optim.name", "batch_rows", "seq_len"),
        *("model.hidden_size", "model.num_hidden_layers", "tokenizer", "recompute", "layout.shard"),
    ),
    defaults=_dense_defaults,
    presets={
        "dense-small": "a smaller one, of 77M parameters",
        "dense-smoke": "a smaller one, of 13M parameters, for trying out a set-up",
        "dense-tiny": "a byte-level one of 43,000 parameters, for tests",
    },
)
MOE_GUIDE = Guide(
    title="Pretrain a mixture of experts (MoE).",
    details="It balances the experts without an auxiliary loss. All presets but moe-laptop need GPUs.",
    example={"data": "corpus/"},
    flags=(
        *("data", "budget", "steps", "optim.lr", "batch_rows", "seq_len", "model.hidden_size", "model.num_experts"),
        *("model.num_experts_per_tok", "tokenizer", "layout.expert", "layout.shard"),
    ),
    defaults=_moe_defaults,
    presets={
        "moe-laptop": "a small model that trains in minutes on a CPU",
        **{f"moe-d{width}": f"the Marin project's baseline of hidden size {width}" for width in (512, 768, 1024, 1280)},
        "moe-snowball": "the Marin project's Snowball, with 67B parameters of which 2.7B are active",
        "moe-scale-test": "a short run of 90B parameters, for testing a cluster",
    },
)
