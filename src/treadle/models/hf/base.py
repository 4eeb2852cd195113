"""Opening and saving a model that transformers implements, so that it looks like one of treadle's own."""

import copy
import functools
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle.data.read.sources import fingerprint
from treadle.errors import InputError, SettingsError, import_extra, notice
from treadle.models.base import Model
from treadle.models.folder import LoadOptions, read_tokenizer
from treadle.models.parameters import Role, Spec, adopt_linear_layers, set_spec, specs
from treadle.models.placing import swap_values
from treadle.models.prequantized import is_bitsandbytes
from treadle.models.weights import LazyStateDict, lazy_state_dict, model_tensors, read_weights, write_weights
from treadle.settings.values import flag
from treadle.storage.cache import cached
from treadle.storage.files import read_json
from treadle.storage.fingerprints import digest

CLASSIFIER_SUFFIX = "ForSequenceClassification"


class HFModel(Model):
    """It shares the children of transformers' module, `inner`, so every tensor has the name that it has there."""

    inner: Any

    def __init__(self, inner: Any, folder: Path, trusted: bool = False) -> None:
        super().__init__()
        # Past nn.Module's __setattr__, which would make `inner` a child and put its name before every tensor's.
        vars(self).update(inner=inner, _modules=inner._modules, _parameters=inner._parameters, _buffers=inner._buffers)
        self._non_persistent_buffers_set = inner._non_persistent_buffers_set
        adopt_linear_layers(inner)
        self.folder = folder
        self.companion_files = sorted(folder.glob("*.py")) if trusted else []
        if inner.config.get_text_config() is not inner.config:  # it also reads images or sound, through a processor
            self.companion_files += sorted(folder.glob("*processor_config.json"))
        self.build_empty = functools.partial(_build_empty, type(inner), copy.deepcopy(inner.config))
        self.vocab_size = len(inner.get_input_embeddings().weight)
        limit = getattr(inner.config.get_text_config(), "max_position_embeddings", None)
        self.context_length = limit if limit and limit > 0 else None

        empty_model = functools.cache(self.build_empty)  # built only if some parameter needs fresh values
        for name, spec in specs(self).items():
            init = functools.partial(_initialise, empty_model, name)
            set_spec(self, name, Spec(self._role(name, spec.role), init))

    def with_config(self, config: Any) -> Self:
        """An empty model of the same class, from the same folder, with another configuration."""
        model = type(self)(_build_empty(type(self.inner), config), self.folder)
        model.companion_files = self.companion_files
        return model

    def _role(self, name: str, by_shape: Role) -> Role:
        """Experts, routers and the head are known by their names. `by_shape` is the role of any other parameter."""
        if self.get_parameter(name).ndim == 3 and "expert" in name:
            return Role.EXPERT
        if by_shape is Role.MATRIX:
            owner = name.rpartition(".")[0]
            if self.get_submodule(owner) is self.inner.get_output_embeddings():
                return Role.HEAD
            if owner.endswith((".gate", ".router")):
                return Role.GATE
        return by_shape

    def get_submodule(self, target: str) -> nn.Module:
        """ModernBERT and RWKV have a child named `head`, which the method of that name would hide."""
        return self.inner.get_submodule(target) if target else self

    def blocks(self) -> Sequence[nn.Module]:
        """The list of modules that has the most parameters."""
        lists = [module for module in self.modules() if isinstance(module, nn.ModuleList)]
        if not lists:
            return []
        return list(max(lists, key=lambda layers: sum(p.numel() for p in layers.parameters())))

    def attention_config(self) -> Any:
        return self.inner.config.get_text_config()

    def is_sharded(self) -> bool:
        """FSDP's blocks must run equally often on all ranks, so a forward pass may then call `inner` only once."""
        return any(hasattr(block, "reshard") for block in self.blocks())

    def write_config(self, folder: Path) -> None:
        self.inner.config.save_pretrained(folder)
        self._copy_companions(folder)

    def write(self, folder: Path, weights: LazyStateDict) -> None:
        """Through transformers, which alone knows how its tensors are named and fused on disk."""
        model = self.build_empty().requires_grad_(False)
        for name, tensor in model_tensors(model).items():
            swap_values(tensor, weights[name]().contiguous())
        with _quiet():
            model.save_pretrained(folder)
        if self.inner.config.model_type == "qwen2":
            _check_qwen2_tokenizer(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)  # it would not know how replies end now
        self._copy_companions(folder)

    def _copy_companions(self, folder: Path) -> None:
        for file in self.companion_files:
            shutil.copyfile(file, folder / file.name)


def open_config(folder: Path, options: LoadOptions) -> Any:
    """transformers' configuration object, once it is known that treadle can use the model."""
    config = read_json(folder / "config.json")
    family = config.get("model_type")
    transformers = import_extra("transformers", "transformers", f"A model of the type {family!r}")
    has_own_code = bool(config.get("auto_map"))
    if family not in transformers.CONFIG_MAPPING and not (has_own_code and options.trust_remote_code):
        if has_own_code:
            raise InputError(
                f"{folder} needs Python code of its own to run. Read its .py files, and if you trust them to run on "
                "this machine, add --trust-remote-code."
            )
        raise InputError(
            f"{folder / 'config.json'}: neither treadle nor transformers {transformers.__version__} knows the "
            f"model_type {family!r}. Check its spelling, or upgrade transformers."
        )
    if options.changes:
        key = next(iter(options.changes))
        raise SettingsError(f"{flag(f'model.{key}')} cannot change a model that runs through transformers. Drop it.")
    if config.get("quantization_config") and not is_bitsandbytes(config):
        raise InputError(f"{folder} holds a quantised model, which treadle cannot use. Give the unquantised one.")
    with _explained(folder):
        opened = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=options.trust_remote_code)
    vars(opened).pop("quantization_config", None)  # `read_weights` dequantizes
    return opened


def has_class_head(config: Any) -> bool:
    """Whether transformers' configuration object is that of a sequence classifier or a reward model."""
    return any(name.endswith(CLASSIFIER_SUFFIX) for name in config.architectures or ())


def empty_module(auto_class: str, config: Any, trusted: bool) -> Any:
    """The module that transformers' class of this name makes, with parameters that have no memory yet."""
    import transformers

    with _explained(config.name_or_path), _parameters_on_meta():
        return getattr(transformers, auto_class).from_config(config, dtype=torch.float32, trust_remote_code=trusted)


def read_hf_weights(inner: Any, folder: Path, others_allowed: bool = False) -> LazyStateDict:
    """Under the names that `inner` has in memory. Where the files have others, transformers converts them, once."""
    import transformers

    weights = read_weights(folder)
    names = model_tensors(inner).keys()
    if not weights or weights.keys() == names:
        return weights

    def convert(into: Path) -> None:
        with _unquantized(folder, weights, into) as source, _explained(folder):
            model, report = type(inner).from_pretrained(source, config=inner.config, output_loading_info=True)
        missing = names & set(report["missing_keys"])
        unknown = set() if others_allowed else report["unexpected_keys"]
        for problem, keys in (("lacks", missing), ("has the unknown", unknown)):
            if keys:
                listed = ", ".join(sorted(keys)[:5])
                raise InputError(f"{folder} {problem} weights {listed}. Check that they belong to its configuration.")
        tensors = model.state_dict()
        _check_ties(inner, tensors, folder)
        write_weights(into, lazy_state_dict({name: tensors[name] for name in names}))

    files = [str(file) for file in sorted(folder.glob("*.safetensors"))]
    key = digest(2, fingerprint(files), sorted(names), transformers.__version__, others_allowed)
    return read_weights(cached("weights", key, convert))


@contextmanager
def _unquantized(folder: Path, weights: LazyStateDict, scratch: Path) -> Iterator[Path]:
    """A folder in which transformers finds `weights` as ordinary tensors."""
    if not is_bitsandbytes(read_json(folder / "config.json")):
        yield folder
        return
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as copy_name:
        write_weights(Path(copy_name), weights)
        shutil.copyfile(folder / "config.json", Path(copy_name, "config.json"))
        yield Path(copy_name)


def _check_qwen2_tokenizer(folder: Path) -> None:
    """The native decoder writes such a model as a Llama. With settings that it lacks, there is no other form."""
    tokenizer = read_tokenizer(folder)
    if tokenizer is not None and not tokenizer.splits_as_qwen2():
        notice(
            "Warning: beside a Qwen2 model, AutoTokenizer splits text by Qwen's rules, and so gives other ids than "
            "this tokenizer. Open it with PreTrainedTokenizerFast.from_pretrained."
        )


def _check_ties(inner: Any, stored: dict[str, Tensor], folder: Path) -> None:
    """transformers leaves a pair untied if the files hold both and they differ. Here only the first would be used."""
    first_names: dict[int, str] = {}
    for name, tensor in inner.state_dict(keep_vars=True).items():
        first = first_names.setdefault(id(tensor), name)
        if first != name and not torch.equal(stored[first], stored[name]):
            raise InputError(
                f"{folder / 'config.json'} sets tie_word_embeddings, but {name} differs from {first}. Set it to false."
            )


def _build_empty(architecture: Any, config: Any) -> Any:
    with _quiet(), _parameters_on_meta():
        return architecture._from_config(copy.deepcopy(config), dtype=torch.float32)


def _initialise(empty_model: Callable[[], Any], name: str, tensor: Tensor, generator: torch.Generator) -> None:
    """transformers' own rule for this one parameter, applied in a model whose others have no memory."""
    model = empty_model()
    owner, _, own_name = name.rpartition(".")
    module = model.get_submodule(owner)
    empty = module._parameters[own_name]
    tensor.fill_(torch.nan)  # to see afterwards whether transformers had a rule for it
    if empty.shape == tensor.shape:  # not so for one matrix of a stack
        module._parameters[own_name] = nn.Parameter(tensor)
        with torch.random.fork_rng([]), torch.no_grad():
            torch.default_generator.manual_seed(generator.initial_seed())
            model._init_weights(module)
        module._parameters[own_name] = empty
    if tensor.isnan().any():
        deviation = getattr(model.config.get_text_config(), "initializer_range", 0.02)
        tensor.normal_(0, deviation, generator=generator)


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers, such as rotary frequencies, are stored nowhere and so must still be computed."""

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta:
            return parameter  # the same object, so that tied weights stay tied
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(without_memory):
        yield


@contextmanager
def _explained(place: object) -> Iterator[None]:
    """Turn whatever transformers raises into a refusal that names the model."""
    try:
        with _quiet():
            yield
    except Exception as error:  # transformers and a model's own code raise errors of many kinds
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"transformers cannot open {place}: {cause} Check the model's files.") from error


@contextmanager
def _quiet() -> Iterator[None]:
    from transformers.utils import logging

    level = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_progress_bars:
            logging.enable_progress_bar()
