"""The bidirectional encoder, after KBERT. B batch, T sequence length, D hidden size, H heads, E head size."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle.batch import Batch
from treadle.errors import InputError, SettingsError
from treadle.models.base import Flops, Model, Output
from treadle.models.cache import Cache
from treadle.models.encoder.config import MODERNBERT_ROWS, EncoderModelSettings
from treadle.models.folder import FORMAT_VERSION, LoadOptions
from treadle.models.parameters import Embedding, Init, Linear, Role, Spec, constant, declare, uniform
from treadle.models.portable import add_modelling_file
from treadle.models.projections import JointProjections
from treadle.models.weights import LazyStateDict, read_weights
from treadle.ops.attention import Mask, attend
from treadle.ops.layers import Rotation, rms_norm, rotate
from treadle.ops.loss import Head
from treadle.ops.profiling import profile_range
from treadle.settings.values import Size, changed, convert, field_types
from treadle.storage.files import write_json

MODEL_TYPE = "kbert"
ROTARY_BASE = 1024


def norm(x: Tensor) -> Tensor:
    """RMSNorm without a weight."""
    return rms_norm(x, None, 2**-23)


class Block(JointProjections):
    joint = ("q_proj", "k_proj", "v_proj")
    residual_mix: Tensor
    """The weights of the stream and of the embedding."""
    value_mix: Tensor
    """The weights of this layer's values and of an earlier one's."""

    def __init__(self, config: EncoderModelSettings) -> None:
        super().__init__()
        width = config.hidden_size
        inner = config.intermediate_size
        self.head_size = config.head_size
        self.q_proj = Linear(width, width, _fan_in(width))
        self.k_proj = Linear(width, width, _fan_in(width))
        self.v_proj = Linear(width, width, _fan_in(width))
        self.o_proj = Linear(width, width, constant(0))
        self.up_proj = Linear(width, inner, _fan_in(width))
        self.down_proj = Linear(inner, width, constant(0))
        declare(self, "residual_mix", (2,), Spec(Role.VECTOR, lambda mix, _: mix.copy_(torch.tensor([1, 0]))))
        declare(self, "value_mix", (2,), Spec(Role.VECTOR, constant(0.5)))

    def forward(
        self, x: Tensor, embedded: Tensor, earlier: Tensor | None, mask: Mask, rotation: Rotation
    ) -> tuple[Tensor, Tensor]:
        """x, embedded [B, T, D], earlier values [B, T, H, E] -> the next x, and this layer's values."""
        x = self.residual_mix[0] * x + self.residual_mix[1] * embedded
        with profile_range("attention"):
            q, k, v = (part.unflatten(-1, (-1, self.head_size)) for part in self.project(norm(x)))  # [B, T, H, E]
            if earlier is None:
                v = self.value_mix.sum() * v
            else:
                v = self.value_mix[0] * v + self.value_mix[1] * earlier
            q = rotate(norm(q), rotation)
            k = rotate(norm(k), rotation)
            x = x + self.o_proj(attend(q, k, v, mask).flatten(2))
        x = x + self.down_proj(F.relu(self.up_proj(norm(x))).square())  # an MLP with squared ReLU
        return x, v


class Encoder(Model):
    """With labels it has a class head and no window. Without, its head is the embedding."""

    causal = False
    stateless = True
    skip: Tensor

    def __init__(
        self, config: EncoderModelSettings, window: int | None = None, labels: Sequence[str] = (), dropout: float = 0.0
    ) -> None:
        super().__init__()
        config.check()
        self.config = config
        self.vocab_size = config.vocab_size or MODERNBERT_ROWS
        self.window = None if labels else window
        self.labels = tuple(labels)
        self.dropout = dropout
        if dropout:
            self.stateless = False  # workers would race for the random numbers
        self.task = "classifier" if labels else "encoder"
        width = config.hidden_size
        self.embed_tokens = Embedding(self.vocab_size, width, _fan_in(width))
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        declare(self, "skip", (config.num_hidden_layers // 2,), Spec(Role.VECTOR, constant(1)))
        if labels:
            self.classifier = Linear(width, len(labels), _fan_in(width), Role.HEAD)

    def forward(self, batch: Batch, cache: Cache | None = None) -> Output:
        """Tokens [B, T] -> hidden states [B, T, D]."""
        mask = Mask(batch.documents, causal=False, window=batch.window or self.window)
        rotation = Rotation(batch.positions, self._frequencies(batch.tokens.device))
        embedded = norm(self.embed_tokens(batch.tokens))
        x = embedded
        # U-Net skips: the second half of the layers adds the first half's outputs, last first.
        # Value residuals: the last quarter mixes in the first quarter's values.
        quarter = len(self.layers) // 4
        outputs: list[Tensor] = []
        values: list[Tensor] = []
        for layer, block in enumerate(self.layers):
            if layer >= 2 * quarter:
                x = x + self.skip[layer - 2 * quarter] * outputs.pop()
            earlier = values.pop(0) if layer >= 3 * quarter else None
            x, v = block(x, embedded, earlier, mask, rotation)
            if layer < 2 * quarter:
                outputs.append(x)
            if layer < quarter:
                values.append(v)
        return Output(F.dropout(norm(x), self.dropout, self.training))

    def head(self) -> Head:
        if self.labels:
            return Head(self.classifier.weight)
        return Head(self.embed_tokens.weight, cap=self.config.logit_cap)

    def blocks(self) -> Sequence[nn.Module]:
        return list(self.layers)

    def for_labels(self, labels: Sequence[str], dropout: float, weights: LazyStateDict) -> tuple[Model, LazyStateDict]:
        """The same encoder as a classifier. A class head is kept only if it has these very labels."""
        if tuple(labels) != self.labels:
            weights = {name: read for name, read in weights.items() if name != "classifier.weight"}
        return Encoder(self.config, None, labels, dropout), weights

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        config = self.config
        per_layer = 4 * config.hidden_size + 2 * config.intermediate_size
        head = 0 if self.labels else self.vocab_size
        matrices = 2 * config.hidden_size * (config.num_hidden_layers * per_layer + head)
        per_key = config.num_hidden_layers * config.num_attention_heads * (4 * config.head_size + 3)
        reach = min(self.window or seq_len, seq_len)
        attended = 2 * reach - 1 - reach * (reach - 1) / seq_len  # the mean over a row, looking both ways
        return Flops(matrices + per_key * seq_len, matrices + per_key * attended)

    def write_config(self, folder: Path) -> None:
        config = {
            "model_type": MODEL_TYPE,
            **asdict(self.config),
            "window": self.window,
            "labels": self.labels,
            "format_version": FORMAT_VERSION,
        }
        write_json(folder / "config.json", config)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        super().write(folder, weights)
        task = "ForSequenceClassification" if self.labels else "ForMaskedLM"
        add_modelling_file(folder, "KBert", task, self.labels)

    def _frequencies(self, device: torch.device) -> Tensor:
        """Half of the pairs stand still. The others turn against the direction of `rotate`."""
        turning = self.config.head_size // 4
        return F.pad(-(ROTARY_BASE ** -torch.linspace(0, 1, turning, device=device)), (0, turning))


def open_folder(folder: Path, config: Mapping[str, Any], options: LoadOptions) -> tuple[Model, LazyStateDict]:
    values = {key: config[key] for key in field_types(EncoderModelSettings) if key in config}
    try:
        settings = changed(EncoderModelSettings(), values)
        settings.check()
        window = convert(config.get("window"), Size | None, "window")
        labels = convert(config.get("labels") or (), tuple[str, ...], "labels")
    except SettingsError as error:
        raise InputError(f"{folder / 'config.json'}: {error}") from error
    weights = read_weights(folder)
    return Encoder(options.adjust(settings, has_weights=bool(weights)), window, labels), weights


def _fan_in(inputs: int) -> Init:
    return uniform((0.75 / inputs) ** 0.5)
