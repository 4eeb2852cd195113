"""The settings and presets of `quick`, `demo` and `dense`, and what every pretraining recipe shares."""

from dataclasses import dataclass, field

from treadle.models.decoder.config import DecoderSettings
from treadle.settings.loops import LoopSettings
from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.run import Settings
from treadle.settings.values import Amount, Count, Hidden, Proportion, Size, changed


@dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    isolate_documents: bool = False
    """Mask attention between the documents of a sequence, and restart the positions at each."""
    eos_id: Count | None = None
    """The token id that ends a document in a flat file of tokens. Default: the file's own, else the tokenizer's."""
    keep_dropout: bool = False
    """Train the model of --init with the dropout that its config sets. Without this, dropout is off."""
    balance_weight: Amount | None = None
    """Weight of the auxiliary load-balancing loss of a mixture of experts from transformers. Default: that of the
    model's config."""
    eval_train: bool = False
    """Also evaluate a fixed sample of the training data, which is logged as eval/train."""
    sample_tokens: Count = 0
    """Print a sample of this many tokens at the end of the run."""

    FREE_ON_RESUME = Settings.FREE_ON_RESUME | {"eval_train", "sample_tokens"}


@dataclass(frozen=True, kw_only=True)
class QuickModelSettings:
    """The architecture. With --init, it is that model's."""

    depth: Size | None = None
    """Number of layers, which sets the model's size. The hidden size is 32 times this, and the batch size and learning
    rates follow it. Default: 2, 3 or 4, by the size of the data."""
    qk_norm: bool | None = None
    """QK-norm: normalise each head's queries and keys. This makes the model a Qwen3 and not a Llama. Default: on from
    depth 4."""
    dropout: Proportion = 0.0
    """Dropout on the output of attention and of the MLP. It helps in a run of many epochs."""
    rope_theta: Amount | None = None
    """The base frequency of the rotary position embeddings (RoPE). Default: 10000, or that of --init."""


@dataclass(frozen=True, kw_only=True)
class QuickSettings(TextSettings):
    recipe: Hidden[str] = "quick"
    model: QuickModelSettings = field(default_factory=QuickModelSettings)
    eval_every: Count = 500
    optim: OptimSettings = field(default_factory=lambda: OptimSettings(name="muon", beta1=0.6, momentum=0.9, clip=None))
    schedule: ScheduleSettings = field(
        default_factory=lambda: ScheduleSettings(warmup_fraction=0.02, decay="linear", decay_fraction=0.6, floor=0.02)
    )


QUICK_PRESETS = {"quick": QuickSettings()}


DEMO_PRESETS = {"demo": QuickSettings(recipe="demo", model=QuickModelSettings(depth=3), sample_tokens=120)}


@dataclass(frozen=True, kw_only=True)
class DenseSettings(TextSettings, LoopSettings):
    recipe: Hidden[str] = "dense"
    model: DecoderSettings = field(default_factory=lambda: DecoderSettings(vocab_size=50304))
    seed: Count = 1337
    steps: Size | None = 50_000
    seq_len: Size | None = 1024
    batch_rows: Size | None = 192
    eval_rows: Size | None = 800
    eval_train: bool = True
    optim: OptimSettings = field(default_factory=lambda: OptimSettings(weight_decay=0.1))
    schedule: ScheduleSettings = field(
        default_factory=lambda: ScheduleSettings(warmup_steps=2000, warmup_fraction=0.04)
    )

    FREE_ON_RESUME = TextSettings.FREE_ON_RESUME | {"eval_loops"}


def _size(vocab: int, length: int, width: int, heads: int, layers: int) -> DenseSettings:
    shape = {"vocab_size": vocab, "hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    return changed(DenseSettings(), {"seq_len": length, "model": shape})


DENSE_PRESETS = {
    "dense": DenseSettings(),
    "dense-small": _size(50304, 512, 512, 8, 8),
    "dense-smoke": _size(50304, 256, 128, 4, 2),
    "dense-tiny": _size(256, 32, 32, 4, 2),
}
