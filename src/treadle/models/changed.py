"""A model that the user's code has changed. It is stored under a type of its own, never as what it was made from."""

import dataclasses
import hashlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from treadle.errors import InputError
from treadle.models.base import Flops, Model, PipelineModel
from treadle.models.folder import FORMAT_VERSION, LoadOptions
from treadle.models.weights import LazyStateDict, model_tensors, write_weights
from treadle.settings.recipe_file import MODEL_BUILDERS, RECIPE_FILE
from treadle.storage.files import read_json, read_text, write_json

MODEL_TYPE = "treadle_custom"
CODE_FILE = "recipe.py"

Description = Mapping[str, Any]
"""What a model's `write_config` writes, by file name: JSON as its values, and anything else as text."""


@dataclass(frozen=True)
class Origin:
    """What it takes to build a changed model again. For one from a Python program, nothing is known."""

    code: str | None = None
    """The text of the recipe file."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    original: Description = field(default_factory=dict)
    """The model that `treadle.build` gave that code."""


class Changed(Model):
    """How such a model is saved and counted. It is mixed into the model's own class, as an adapter is."""

    changed_from: Origin
    counted_flops: Callable[[int, int | None], Flops] | None

    def flops(self, seq_len: int, loops: int | None = None) -> Flops:
        if self.counted_flops is None:
            return super().flops(seq_len, loops)
        return self.counted_flops(seq_len, loops)

    def merged(self, weights: LazyStateDict) -> tuple[Model, LazyStateDict]:
        return self, weights  # folding an adapter in would give its base's architecture, without the change

    def write_config(self, folder: Path) -> None:
        origin = self.changed_from
        config: dict[str, Any] = {
            "model_type": MODEL_TYPE,
            "format_version": FORMAT_VERSION,
            "class": type(self).__name__,
        }
        if origin.code is not None:
            (folder / CODE_FILE).write_bytes(origin.code.encode())
            config["recipe_sha256"] = hashlib.sha256(origin.code.encode()).hexdigest()  # part of the model's identity
            config["recipe_settings"] = origin.settings
            config["original"] = origin.original
        write_json(folder / "config.json", config)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        self.write_config(folder)
        borrowed = self.borrowed() if self.changed_from.code else set()
        write_weights(folder, {name: read for name, read in weights.items() if name not in borrowed})


def mark_changed(model: Model, origin: Origin, counted_flops: Callable[[int, int | None], Flops] | None) -> None:
    """In place."""
    if not is_users_own(model, "stateless"):  # an inherited promise says nothing of the new code
        model.stateless = False
    if is_users_own(model, "flops"):
        counted_flops = None
    if type(model).write_config is not Changed.write_config:
        # A class of its own, as the model may have been changed before, and have had an adapter added since.
        saving = {name: vars(Changed)[name] for name in ("merged", "write_config", "write")}
        bases = (type(model),) if isinstance(model, Changed) else (Changed, type(model))
        model.__class__ = type(type(model).__name__, bases, saving | {"__module__": __name__})
    assert isinstance(model, Changed)
    model.changed_from = origin
    model.counted_flops = counted_flops


def needs_its_program(model: Model) -> bool:
    """Whether its folder cannot be opened."""
    return isinstance(model, Changed) and model.changed_from.code is None


def is_users_own(model: Model, member: str) -> bool:
    """Whether the model has this member from the user's code, and not from a class of treadle's."""
    if member in vars(model):
        return True
    owner = next(cls for cls in type(model).__mro__ if member in vars(cls))
    definer = getattr(vars(owner)[member], "__module__", owner.__module__)
    return not definer.startswith("treadle.")


def has_known_architecture(model: Model) -> bool:
    """Whether it is, or derives from, an architecture that treadle saves under a name."""
    classes = set(type(model).__mro__) - {Model, PipelineModel}
    return any(cls.__module__.startswith("treadle.") for cls in classes)


def structure(model: nn.Module) -> list[Any]:
    """All about a model that says what it computes, but for the values of its weights."""
    described: list[Any] = []
    for name, module in model.named_modules(remove_duplicate=False):
        hooks = len(module._forward_hooks) + len(module._forward_pre_hooks)
        cls = type(module)
        described.append((name, cls.__module__, cls.__qualname__, cls.forward.__module__, hooks, _attributes(module)))
    # A tied tensor stands here once, so tying and untying show too.
    described += [(name, tuple(tensor.shape)) for name, tensor in model_tensors(model).items()]
    return described


def has_patched_class(model: nn.Module) -> bool:
    """Whether the `forward` of one of treadle's classes was replaced for the whole process."""
    for cls in {type(module) for module in model.modules()}:
        forward = vars(cls).get("forward")
        if forward and cls.__module__.startswith("treadle.") and not forward.__module__.startswith("treadle."):
            return True
    return False


def _attributes(module: nn.Module) -> dict[str, str]:
    attributes = {}
    for name, value in vars(module).items():
        if name.startswith("_") or name in ("training", "stateless"):
            continue
        if isinstance(value, int | float | str | tuple | None) or dataclasses.is_dataclass(value):
            attributes[name] = repr(value)
        elif callable(value):
            attributes[name] = getattr(value, "__qualname__", type(value).__qualname__)
    return attributes


def describe(model: Model) -> Description:
    description: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        model.write_config(Path(scratch))
        for path in sorted(filter(Path.is_file, Path(scratch).iterdir())):
            description[path.name] = read_json(path) if path.suffix == ".json" else read_text(path)
    return description


@contextmanager
def as_folder(description: Description) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        for name, contents in description.items():
            path = Path(scratch, Path(name).name)
            if isinstance(contents, str):
                path.write_bytes(contents.encode())
            else:
                write_json(path, contents)
        yield Path(scratch)


def open_folder(folder: Path, config: Mapping[str, Any], options: LoadOptions) -> tuple[Model, LazyStateDict]:
    if "recipe_settings" not in config:
        raise InputError(
            f"{folder} holds a model that a Python program changed, and only that program can build it. Load the "
            "safetensors there, or train it from a recipe file (treadle train FILE.py), which the run then keeps."
        )
    path = folder / CODE_FILE
    if not options.trust_remote_code:
        raise InputError(f"{folder} holds a model that needs its own code. Read {path}, then add --trust-remote-code.")
    return MODEL_BUILDERS[RECIPE_FILE](path, config, options)
