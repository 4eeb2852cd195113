"""Which files of a folder are the model's. The others are the user's, and are never replaced, bundled or pushed."""

from pathlib import Path

_PATTERNS = (
    "config.json",
    "generation_config.json",
    "treadle.json",
    "model.safetensors",
    "model.safetensors-*-of-*.safetensors",
    "model-*-of-*.safetensors",
    "model.safetensors.index.json",
    "adapter_config.json",
    "adapter_base.json",
    "adapter_model.safetensors",
    "recipe.py",
    "modeling_grug_moe.py",
    "modeling_kbert.py",
    "writer.json",
    "writer.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def model_files_in(folder: Path) -> list[Path]:
    return [file for pattern in _PATTERNS for file in sorted(folder.glob(pattern))]


def written_by_release(folder: Path) -> list[Path]:
    """For `writing_folder`: the files of a model folder that keeps no list of them."""
    if not (folder / "treadle.json").exists():
        return []
    if (folder / "writer.json").exists():
        return model_files_in(folder) + model_files_in(folder / "reader")
    return model_files_in(folder)
