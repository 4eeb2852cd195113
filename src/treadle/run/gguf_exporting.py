"""From a run, or any other stored model, to a GGUF file with an Ollama Modelfile beside it."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle.errors import InputError, SettingsError, import_extra, notice
from treadle.models.folder import ModelFiles
from treadle.models.gguf.file import TYPES, GgufExport
from treadle.models.gguf.tensors import is_native, obstacles
from treadle.models.gguf.vocabulary import UnknownTokenizer
from treadle.models.hf.causal import HFCausalLM
from treadle.run.exporting import origin_of
from treadle.run.probing import report_merge
from treadle.storage.fingerprints import digest
from treadle.storage.outputs import writing_file

HEADER_BYTES = 1024
_WRITTEN_BY = "# Written by treadle, "


def is_gguf(out: Path) -> bool:
    return out.suffix.lower() == ".gguf"


def check_gguf_options(dtype: str | None, merge: bool, bundle: bool, push_to: str | None) -> None:
    for flag, is_given in (("--no-merge", not merge), ("--bundle", bundle), ("--push-to", push_to)):
        if is_given:
            raise SettingsError(f"{flag} is for model folders, and --out names a GGUF file. Leave one of them out.")
    if dtype is not None and dtype not in TYPES:
        raise SettingsError(f"--dtype {dtype} is not one of {', '.join(TYPES)}. For smaller types run llama-quantize.")
    import_extra("gguf", "gguf", "A GGUF file")


def write_gguf(source: str | Path, files: ModelFiles, out: Path, dtype: str | None) -> None:
    """`files` are those of `source`."""
    model, weights = files.model.merged(files.weights)
    merged = replace(files, model=model, weights=weights)
    _refuse_other_models(source, merged, out)
    export = GgufExport(merged)
    modelfile = _modelfile_beside(out)
    origin = origin_of(source)
    with (
        writing_file(modelfile, "a Modelfile as treadle wrote it", _is_unchanged) as modelfile_scratch,
        writing_file(out, f"an earlier export of {source}", partial(_has_origin, origin)) as scratch,
    ):
        try:
            export.write(scratch, dtype or "float16", out.stem, origin)
        except UnknownTokenizer as error:
            raise InputError(f"{source} cannot be written as GGUF: {error}. {_converter_steps(source, out)}") from error
        text = export.modelfile(out.name)
        modelfile_scratch.write_text(f"{_signature(text)}\n{text}", encoding="utf-8")
    report_merge(files, merged)
    program = "llama-completion" if export.template is None else "llama-cli"
    notice(
        f"To run it:\n  {program} -m {shlex.quote(str(out))}\n"
        f"  ollama create NAME -f {shlex.quote(str(modelfile))} && ollama run NAME"
    )


def _refuse_other_models(source: str | Path, files: ModelFiles, out: Path) -> None:
    model = files.model
    if isinstance(model, HFCausalLM):
        raise InputError(
            f"{source} is a {model.inner.config.model_type} that runs through transformers, and treadle writes GGUF "
            f"only for its own decoder (Llama, Mistral, Qwen2, Qwen3 and GPT-2). {_converter_steps(source, out)}"
        )
    if not is_native(model):
        raise InputError(
            f"{source} is not a plain decoder, and llama.cpp has no architecture for it. "
            "Export it as a model folder, with --out DIR."
        )
    problems = "; ".join(obstacles(model.config))
    if problems:
        raise InputError(f"llama.cpp has no architecture like that of {source}: {problems}. Export it with --out DIR.")
    if files.tokenizer is None:
        raise InputError(f"{source} has no tokenizer, and a GGUF file needs one. Name it with --tokenizer.")


def _converter_steps(source: str | Path, out: Path) -> str:
    folder = shlex.quote(str(out.with_suffix("")))
    return (
        "Use llama.cpp's own converter:\n"
        f"  treadle export {shlex.quote(str(source))} --out {folder}\n"
        "  git clone https://github.com/ggml-org/llama.cpp && pip install -r llama.cpp/requirements.txt\n"
        f"  python llama.cpp/convert_hf_to_gguf.py {folder} --outfile {shlex.quote(str(out))} --outtype f16"
    )


def _modelfile_beside(out: Path) -> Path:
    """Under Ollama's default name, unless another model's or the user's own has that."""
    usual = out.with_name("Modelfile")
    if not usual.exists():
        return usual
    if usual.is_file() and _is_unchanged(usual) and f"./{out.name}" in usual.read_text(encoding="utf-8"):
        return usual
    return out.with_suffix(".Modelfile")


def _signature(text: str) -> str:
    return f"{_WRITTEN_BY}{digest(text)[:16]}"


def _is_unchanged(modelfile: Path) -> bool:
    first_line, _, text = modelfile.read_text(encoding="utf-8", errors="replace").partition("\n")
    return first_line == _signature(text)


def _has_origin(origin: str, file: Path) -> bool:
    with file.open("rb") as opened:
        return origin.encode() in opened.read(HEADER_BYTES)
