"""Writing the GGUF file, a tensor at a time, through the `gguf` package."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.data.chat.template_defaults import with_template_defaults
from treadle.data.chat.templates import Template
from treadle.errors import SettingsError
from treadle.models.decoder.model import Decoder
from treadle.models.finite import is_finite
from treadle.models.folder import ModelFiles
from treadle.models.gguf.modelfile import modelfile
from treadle.models.gguf.tensors import add_settings, architecture_of, gguf_tensors
from treadle.models.gguf.vocabulary import add_stop_ids, add_vocabulary, adds_start_token
from treadle.models.weights import lazy_state_dict, model_tensors

TYPES = {
    "float32": ("F32", "ALL_F32"),
    "float16": ("F16", "MOSTLY_F16"),
    "bfloat16": ("BF16", "MOSTLY_BF16"),
    "q8_0": ("Q8_0", "MOSTLY_Q8_0"),
}
"""By --dtype, the `gguf` package's names for the type of a matrix and of the file."""
ORIGIN_KEY = "treadle.export_of"


class GgufExport:
    """Of a native decoder that has a tokenizer, and none of the `obstacles`."""

    def __init__(self, files: ModelFiles) -> None:
        assert isinstance(files.model, Decoder) and files.tokenizer is not None
        self.model = files.model
        self.weights = files.weights
        self.tokenizer = with_template_defaults(files.tokenizer, files.inference_defaults.get("template_kwargs", {}))
        self.vocab_size = min(self.model.vocab_size, self.tokenizer.size)
        stop_ids = files.inference_defaults.get("stop_ids") or [self.tokenizer.eos_id]
        self.stop_ids = [token for token in stop_ids if token is not None and token < self.vocab_size]
        self.template = None
        self.chat_start = None
        if self.tokenizer.config.get("chat_template"):
            self.template = Template(self.tokenizer)
            self.chat_start = self.template.ids([{"role": "user", "content": "Hello"}], prompt=True)

    def write(self, path: Path, dtype: str, name: str, origin: str) -> None:
        import gguf

        writer = gguf.GGUFWriter(path, architecture_of(self.model.config))
        writer.add_string(ORIGIN_KEY, origin)  # early in the file, where it is quick to find
        writer.add_name(name)
        writer.add_file_type(gguf.LlamaFileType[TYPES[dtype][1]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_settings(writer, self.model.config, self.vocab_size)
        add_vocabulary(writer, self.tokenizer, self.vocab_size, self.chat_start)
        add_stop_ids(writer, self.tokenizer, self.stop_ids)
        if self.template is not None:
            sources = self.template.sources.items()
            writer.add_chat_template([{"name": name, "template": source} for name, source in sources])
        try:
            self._write_tensors(writer, dtype)
        finally:
            writer.close()

    def modelfile(self, file_name: str) -> str:
        start_token = ""
        if adds_start_token(self.tokenizer, self.chat_start):
            start_token = self.tokenizer.spelling(self.tokenizer.start_ids[0])
        stops = [self.tokenizer.spelling(token) for token in self.stop_ids]
        return modelfile(file_name, self.template, start_token, stops, self.model.generation_config)

    def _write_tensors(self, writer: Any, dtype: str) -> None:
        import gguf

        # The header lists every tensor's size, so the conversion first runs on tensors that have no memory.
        empty = {name: tensor.to("meta") for name, tensor in model_tensors(self.model).items()}
        types = {}
        for name, read in gguf_tensors(self.model, lazy_state_dict(empty), self.vocab_size).items():
            shape = read().shape
            types[name] = _tensor_type(name, shape, dtype)
            block_size, block_bytes = gguf.GGML_QUANT_SIZES[types[name]]
            writer.add_tensor_info(name, shape, None, shape.numel() // block_size * block_bytes, types[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        tensors = gguf_tensors(self.model, self.weights, self.vocab_size)
        for name, tensor_type in types.items():
            tensor = tensors[name]().float().contiguous()
            if tensor_type == gguf.GGMLQuantizationType.F16:
                _check_range(name, tensor)
            writer.write_tensor_data(gguf.quantize(tensor.numpy(), tensor_type))


def _tensor_type(name: str, shape: Sequence[int], dtype: str) -> Any:
    import gguf

    if len(shape) == 1 or name == "position_embd.weight":  # llama.cpp adds these, and only in fp32
        return gguf.GGMLQuantizationType.F32
    wanted = gguf.GGMLQuantizationType[TYPES[dtype][0]]
    block_size, _ = gguf.GGML_QUANT_SIZES[wanted]
    if shape[-1] % block_size:
        return gguf.GGMLQuantizationType.F16
    return wanted


def _check_range(name: str, tensor: Tensor) -> None:
    if not is_finite(tensor.to(torch.float16)):
        raise SettingsError(f"The weight {name} is too large for float16. Use --dtype bfloat16 or float32.")
