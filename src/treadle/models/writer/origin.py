"""The models that a writer is built on, and what it records of them."""

import functools
import inspect
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.models.decoder.model import Decoder
from treadle.models.folder import ModelFiles
from treadle.models.identity import weights_digest
from treadle.models.own_files import model_files_in
from treadle.models.weights import model_tensors
from treadle.models.writer.class_head import ClassHead, read_class_head
from treadle.storage.files import read_json

TRANSFORMERS_TYPES = ("qwen3_5_text", "llama")
"""The architectures whose layers in transformers are known to run from a shared state."""
_CONFIG_KEYS = ("model_type", "num_attention_heads", "activation", "hidden_act", "rope_theta", "rope_parameters")
"""What a base must have in common with its reader, beside the shapes of the tensors."""


class Frozen:
    """A reader or a base. It stays in its own folder, and a writer knows it by name and hash."""

    def __init__(self, name: str, files: ModelFiles) -> None:
        self.name = name
        self.files = files
        self.model, self.weights = files.model.merged(files.weights)
        # transformers' models keep their configuration on inner modules.
        self.config = next((module.config for module in self.model.modules() if hasattr(module, "config")), None)
        if any("experts" in path for path, _ in self.model.named_parameters()):
            raise InputError(
                f"The MLPs of {name} are mixtures of experts, and a writer copies dense ones. Give another."
            )
        family = getattr(self.config, "model_type", type(self.model).__name__)
        if type(self.model) is not Decoder and family not in TRANSFORMERS_TYPES:
            raise InputError(f"{name} ({family}) cannot take a writer. Give a model of the Llama family, or Qwen3.5.")
        if family in TRANSFORMERS_TYPES and "cache" not in inspect.signature(self.model.blocks()[0].forward).parameters:
            raise InputError(f"A writer for {name} needs transformers 5.27 or later. Run: pip install -U transformers")

    @functools.cached_property
    def sha256(self) -> str:
        """Of the tensors, however they are spread over files."""
        folder = self.files.path
        stands_alone = folder is not None and (folder / "config.json").exists()
        return weights_digest(self.files.weights, folder if stands_alone else None)

    @property
    def class_head(self) -> ClassHead | None:
        return None if self.files.path is None else read_class_head(self.files.path)

    def check_base(self, base: "Frozen") -> None:
        """Refuse a base whose architecture or vocabulary is not this reader's."""
        ours = self._architecture()
        theirs = base._architecture()
        problems = []
        for key in ours | theirs:
            if ours.get(key) != theirs.get(key):
                problems.append(f"{key} is {theirs.get(key)}, not {ours.get(key)}")
        tokenizer = self.files.tokenizer
        base_tokenizer = base.files.tokenizer
        if tokenizer and base_tokenizer and tokenizer.backend.get_vocab() != base_tokenizer.backend.get_vocab():
            problems.append("its tokenizer has another vocabulary")
        if problems:
            raise InputError(
                f"--base {base.name} does not match the reader {self.name}: {problems[0]}. "
                "Give the model that the reader was tuned from, or leave --base out."
            )

    def copy_files(self, folder: Path) -> None:
        source = self.files.path
        if source is None or not source.is_dir():
            raise InputError(f"The reader {self.name} is not a folder, so it cannot be bundled. Leave out --bundle.")
        folder.mkdir()
        files = {*model_files_in(source), *source.glob("[!.]*.safetensors")}  # task heads may have a file of their own
        if (source / "config.json").exists() and "auto_map" in read_json(source / "config.json"):
            files.update(source.glob("*.py"))  # the model's own code
        for file in files:
            shutil.copyfile(file, folder / file.name)

    def _architecture(self) -> dict[str, Any]:
        settings = {key: getattr(self.config, key, None) for key in _CONFIG_KEYS}
        shapes = {f"the shape of {name}": list(tensor.shape) for name, tensor in model_tensors(self.model).items()}
        return settings | shapes


@dataclass(frozen=True, kw_only=True)
class Origin:
    """All of a writer but its weights."""

    reader: Frozen
    rank: int
    alpha: float
    prompt_format: str = "plain"
    """One of `config.PROMPT_FORMATS`. writer.json calls it "layout"."""
    base: Frozen | None = None
    """None if it is the reader, and once training is over."""
    notes: Mapping[str, Any] = field(default_factory=dict)
    """For writer.json: the base's name and hash, and the settings."""
    bundled: bool = False
    """Write a copy of the reader's files into the writer's folder."""
