"""`dense`: a plain GPT trained with AdamW, in four sizes."""

from dataclasses import dataclass, field

from treadle.settings.decoder import DecoderSettings
from treadle.settings.optim import OptimSettings, ScheduleSettings
from treadle.settings.text import TextSettings
from treadle.settings.values import Count, Hidden, Size, changed

GPT2_TOKENIZER = "openai-community/gpt2"


@dataclass(frozen=True, kw_only=True)
class DenseSettings(TextSettings):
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


def _size(vocab: int, length: int, width: int, heads: int, layers: int) -> DenseSettings:
    shape = {"vocab_size": vocab, "hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    return changed(DenseSettings(), {"seq_len": length, "model": shape})


PRESETS = {
    "dense": DenseSettings(),
    "dense-small": _size(50304, 512, 512, 8, 8),
    "dense-smoke": _size(50304, 256, 128, 4, 2),
    "dense-tiny": _size(256, 32, 32, 4, 2),
}
