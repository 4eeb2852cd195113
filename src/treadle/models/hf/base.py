"""Opening and saving a model that transformers implements, so that it looks like one of treadle's own."""

import copy
import functools
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from treadle.data.read.sources import fingerprint
from treadle.errors import InputError, SettingsError, import_extra
from treadle.models.base import Model
from treadle.models.folder import LoadOptions
from treadle.models.parameters import Role, Spec, set_spec, specs
from treadle.models.weights import LazyStateDict, held, model_tensors, read_weights, write_weights
from treadle.settings.values import flag
from treadle.storage.cache import cached, digest
from treadle.storage.files import read_json


class HFModel(Model):
    """It shares the children of transformers' module, `inner`, so every tensor has the name that it has there."""

    inner: Any

    def __init__(self, inner: Any, folder: Path, trusted: bool = False) -> None:
        super().__init__()
        vars(self).update(inner=inner, _modules=inner._modules, _parameters=inner._parameters, _buffers=inner._buffers)
        self._non_persistent_buffers_set = inner._non_persistent_buffers_set
        self.code = sorted(folder.glob("*.py")) if trusted else []
        self.build = functools.partial(_build, type(inner), copy.deepcopy(inner.config))
        text = inner.config.get_text_config()
        self.vocab_size = len(inner.get_input_embeddings().weight)
        limit = getattr(text, "max_position_embeddings", None)
        self.context_length = limit if limit and limit > 0 else None
        head, blank = inner.get_output_embeddings(), functools.cache(self.build)
        for name, spec in specs(self).items():
            owner, _, own_name = name.rpartition(".")
            module, role = self.get_submodule(owner), spec.role
            if self.get_parameter(name).ndim == 3 and "expert" in name:
                role = Role.EXPERT
            elif role is Role.MATRIX:
                role = Role.HEAD if module is head else Role.GATE if owner.endswith((".gate", ".router")) else role
            set_spec(module, own_name, Spec(role, functools.partial(_initialise, blank, name)))

    def blocks(self) -> Sequence[nn.Module]:
        lists = [module for module in self.modules() if isinstance(module, nn.ModuleList)]
        return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters()), default=()))

    def write_config(self, folder: Path) -> None:
        self.inner.config.save_pretrained(folder)
        self._copy_code(folder)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        """Through transformers, which alone knows how its tensors are named and fused on disk."""
        model = self.build()
        for name, tensor in model_tensors(model).items():
            values = weights[name]().contiguous()
            torch.utils.swap_tensors(
                tensor, nn.Parameter(values, False) if isinstance(tensor, nn.Parameter) else values
            )
        with _quiet():
            model.save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)  # it would not know how replies end now
        self._copy_code(folder)

    def _copy_code(self, folder: Path) -> None:
        for file in self.code:
            shutil.copyfile(file, folder / file.name)


def open_config(folder: Path, options: LoadOptions) -> Any:
    stored = read_json(folder / "config.json")
    family = stored.get("model_type")
    transformers = import_extra("transformers", "transformers", f"A model of the type {family!r}")
    if family not in transformers.CONFIG_MAPPING and not (stored.get("auto_map") and options.trust_remote_code):
        if stored.get("auto_map"):
            raise InputError(
                f"{folder} needs Python code of its own to run. Read its .py files, and if you trust them to run on "
                "this machine, add --trust-remote-code."
            )
        raise InputError(
            f"{folder / 'config.json'}: neither treadle nor transformers {transformers.__version__} knows the "
            f"model_type {family!r}. Check its spelling, or upgrade transformers."
        )
    for key in options.changes:
        raise SettingsError(f"{flag(f'model.{key}')} cannot change a model that runs through transformers. Drop it.")
    if stored.get("quantization_config"):
        raise InputError(f"{folder} holds a quantised model, which treadle cannot use. Give the unquantised one.")
    with _explained(folder):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)


def skeleton(auto_class: str, config: Any, trusted: bool) -> Any:
    """The module that transformers' class of this name makes, with parameters that have no memory yet."""
    import transformers

    with _explained(config.name_or_path), _parameters_on_meta():
        return getattr(transformers, auto_class).from_config(config, dtype=torch.float32, trust_remote_code=trusted)


def stored_weights(inner: Any, folder: Path, others_allowed: bool = False) -> LazyStateDict:
    """Under the names that `inner` has in memory. Where the files have others, transformers converts them, once."""
    import transformers

    stored, names = read_weights(folder), model_tensors(inner).keys()
    if not stored or stored.keys() == names:
        return stored

    def convert(into: Path) -> None:
        with _explained(folder):
            model, report = type(inner).from_pretrained(folder, config=inner.config, output_loading_info=True)
        odd = {"lacks": names & set(report["missing_keys"])}
        odd["has the unknown"] = set() if others_allowed else report["unexpected_keys"]
        for problem, keys in odd.items():
            if keys:
                listed = ", ".join(sorted(keys)[:5])
                raise InputError(f"{folder} {problem} weights {listed}. Check that they belong to its configuration.")
        tensors = model.state_dict()
        write_weights(into, held({name: tensors[name] for name in names}))

    files = [str(file) for file in sorted(folder.glob("*.safetensors"))]
    key = digest(1, fingerprint(files), sorted(names), transformers.__version__, others_allowed)
    return read_weights(cached("weights", key, convert))


def _build(architecture: Any, config: Any) -> Any:
    with _quiet(), _parameters_on_meta():
        return architecture._from_config(copy.deepcopy(config), dtype=torch.float32)


def _initialise(blank: Any, name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """transformers' own rule for this one parameter, applied in a model whose others have no memory."""
    model, (owner, _, own_name) = blank(), name.rpartition(".")
    module = model.get_submodule(owner)
    empty = module._parameters[own_name]
    tensor.fill_(torch.nan)
    if empty.shape == tensor.shape:  # not so for one matrix of a stack
        module._parameters[own_name] = nn.Parameter(tensor)
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(generator.initial_seed())
            model._init_weights(module)
        module._parameters[own_name] = empty
    if tensor.isnan().any():
        tensor.normal_(0, getattr(model.config.get_text_config(), "initializer_range", 0.02), generator=generator)


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers, such as rotary frequencies, are stored nowhere and so must still be computed."""

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(without_memory):
        yield


@contextmanager
def _explained(place: object) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except Exception as error:  # transformers and a model's own code raise errors of many kinds
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot open {place}: {cause} Check the model's files.") from error


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
