"""What `treadle.load` returns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from treadle.data.read.datasets import sources_to_score
from treadle.data.read.memory import as_patterns
from treadle.data.read.records import ReadOptions, Row
from treadle.data.stream import Rows
from treadle.errors import InputError, SettingsError
from treadle.inference.completing import PROMPT_KINDS, Asked, Completer
from treadle.inference.rows import Scored, every_row
from treadle.models.folder import ModelFiles
from treadle.models.placing import place
from treadle.models.precision import cast_down, matrices
from treadle.models.quantizing import quantize
from treadle.models.shapes import kernel_shapes
from treadle.objectives.base import Objective
from treadle.objectives.tags import summarize_sets
from treadle.ops import device as devices
from treadle.ops.kernels import Kernels, choose_kernels
from treadle.ops.trials import proven
from treadle.parallel.blocks import compile_blocks
from treadle.parallel.layout import Layout
from treadle.settings.compute import Compute
from treadle.settings.run import Settings, ShapedSettings, shaped
from treadle.settings.sampling import Sampling
from treadle.settings.values import changed, field_types

MEMORY_ADVICE = "Use half precision (--precision bf16 or fp16), shorter inputs, or --device cpu."
USUAL_LENGTH = 2048


def make_ready(files: ModelFiles, compute: Compute) -> tuple[torch.device, Kernels]:
    """Load the weights straight into the compute dtype, a tensor at a time, and choose the kernels."""
    model = files.model
    quantize(model, compute.quantize)
    device = devices.choose(compute.device, compute.precision)
    devices.check_precision(device, compute.precision)
    dtype = devices.compute_dtype(device, compute.precision)
    shapes = kernel_shapes(model, files.inference_defaults.get("seq_len") or USUAL_LENGTH)
    kernels = choose_kernels(device, dtype, shapes, attention=compute.attention, compile=compute.compile)
    if kernels.compile and devices.is_accelerator(device):
        kernels = proven(kernels, shapes, device)
    if dtype != torch.float32:
        cast_down(matrices(model), dtype)
    with devices.explaining_memory(MEMORY_ADVICE):
        place(model, files.weights, device)
    if kernels.compile:
        compile_blocks(model.blocks())
    model.eval()
    return device, kernels


class LoadedModel:
    """A model with its tokenizer, ready to use. `options` are those of the commands: columns, encoding and so on."""

    def __init__(self, files: ModelFiles, compute: Compute | None = None) -> None:
        if not files.weights and any(p.is_meta for p in files.model.parameters()):
            raise InputError(f"{files.path} has a configuration but no weights. Train it first, with --init.")
        self.model = files.model
        self.tokenizer = files.tokenizer
        self.inference_defaults = dict(files.inference_defaults)
        self.compute = compute or Compute()
        self.device, self.kernels = make_ready(files, self.compute)

    @contextmanager
    def computing(self, *, cached: bool = True) -> Iterator[None]:
        """Around any use of `model` or its head: the precision and the kernels that it was loaded for.

        Passes that may have a KV cache are never compiled, as each layer would need graphs of its own.
        """
        kernels = self.kernels.without_compiler() if cached else self.kernels
        with devices.explaining_memory(MEMORY_ADVICE), kernels.active(), kernels.autocast(self.device):
            yield

    def generate(self, prompt: str, **sampling: Any) -> str:
        """The text that follows the prompt. Takes the flags of `sample`: max_tokens, temperature, top_p and so on."""
        return "".join(self.stream(prompt, **sampling))

    def stream(self, prompt: str, **sampling: Any) -> Iterator[str]:
        """The same, piece by piece."""
        raise InputError(f"This {self.model.task} model does not generate text. Use `treadle score` or `treadle eval`.")

    def complete(self, prompts: Iterable[Any], **sampling: Any) -> list[dict[str, Any]]:
        """For each text or list of messages, its `completion` and whether it `finished`, or else an `error`.

        They run in batches. Takes what `generate` does, and `samples` and `tools`.
        """
        if isinstance(prompts, str):
            prompts = [prompts]
        asked = (Asked.of_value(number, prompt) for number, prompt in enumerate(prompts))
        return list(self._completer(**sampling).results(asked))

    def complete_files(self, *data: str | Path, **options: Any) -> Iterator[dict[str, Any]]:
        """The same for each record of the files, with its own fields, as they become ready."""
        sampling_keys = {*field_types(Sampling), "samples", "tools", "context"}
        sampling = {key: value for key, value in options.items() if key in sampling_keys}
        reading = {key: value for key, value in options.items() if key not in sampling_keys}
        completer = self._completer(**sampling)
        return completer.results(map(Asked.of_row, self.prompt_rows(data, reading)))

    def prompt_rows(self, data: Sequence[str | Path], options: Mapping[str, Any]) -> Iterator[Row]:
        settings = self._settings(data, options, seq_len=1)  # unused: each record is read whole
        return every_row(sources_to_score(settings), ReadOptions.of(settings, *PROMPT_KINDS))

    def _completer(self, **sampling: Any) -> Completer:
        raise InputError(f"This {self.model.task} model does not generate text. Use `treadle score` or `treadle eval`.")

    def evaluate(self, *data: str | Path, loops: int | None = None, **options: Any) -> dict[str, Any]:
        """One pass over all the data."""
        raise NotImplementedError

    def score(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[dict[str, Any]]:
        """A result for each row of the files. That of a row which cannot be scored has an `error`."""
        return (results for _, results in self.score_rows(*data, loops=loops, **options))

    def score_rows(self, *data: str | Path, loops: int | None = None, **options: Any) -> Iterator[Scored]:
        """The same, each after its row's own fields."""
        raise InputError(f"This {self.model.task} model does not score records. Use `treadle eval`.")

    def _settings(self, data: Sequence[str | Path], options: Mapping[str, Any], seq_len: int) -> ShapedSettings:
        """A command's options as the settings of a run, which are what the readers and the layout take."""
        defaults = Settings(seq_len=seq_len, batch_rows=1)
        chosen = {"data": as_patterns(data, "data"), **self.compute.as_settings(), **options}
        if chosen.get("special_tokens") is None:
            chosen["special_tokens"] = self.inference_defaults.get("special_tokens", "text")
        return shaped(changed(defaults, chosen))

    def _check_loops(self, loops: int | None) -> None:
        if loops is not None and not self.model.looped:
            raise SettingsError("--loops is for looped models, and this is not one. Leave it out.")
        if loops is not None and loops < 1:
            raise SettingsError(f"--loops is {loops}. It must be 1 or more.")

    def _measure(
        self, objective: Objective, sets: Mapping[str, Rows], settings: ShapedSettings, loops: int | None = None
    ) -> dict[str, Any]:
        """As a run evaluates, so the figures are those of its summary."""
        self._check_loops(loops)
        layout = Layout(settings, self.model, objective, training=False)
        layout.execution.kernels = self.kernels
        sums = {name: layout.measure(rows, lambda batch: replace(batch, loops=loops)) for name, rows in sets.items()}
        return summarize_sets(objective, sums)
