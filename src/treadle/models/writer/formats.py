"""Opening a writer's folder: writer.json, writer.safetensors, and in a bundle, reader/."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from treadle.errors import InputError
from treadle.models.base import Model
from treadle.models.folder import LoadOptions, OpenModel
from treadle.models.weights import LazyStateDict, check_names, read_file
from treadle.models.writer.config import PROMPT_FORMATS
from treadle.models.writer.model import BUNDLED_READER, DESCRIPTION_FILE, WEIGHTS_FILE, Writer
from treadle.models.writer.origin import Frozen, Origin
from treadle.storage.hub import locate


def open_folder(
    folder: Path, config: Mapping[str, Any], options: LoadOptions, open_reader: OpenModel
) -> tuple[Model, LazyStateDict]:
    file, bundle = folder / DESCRIPTION_FILE, folder / BUNDLED_READER
    try:
        name, wanted, layout = str(config["reader"]["name"]), str(config["reader"]["sha256"]), config["layout"]
        rank, alpha = int(config["rank"]), float(config["alpha"])
        if layout not in PROMPT_FORMATS or rank < 0:
            raise ValueError(f"layout {layout!r}, rank {rank}")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} does not describe a writer ({error!r}). Mend or restore it.") from error
    name = str(bundle.resolve()) if bundle.exists() else name
    remedy = f"Put that reader's files in {bundle}, or its new path in {file}."
    try:
        stored = open_reader(locate(name, weights=True), LoadOptions({}, options.trust_remote_code, task_heads=True))
    except InputError as error:
        raise InputError(f"{folder} needs the reader that it was trained beside. {error} {remedy}") from error
    reader = Frozen(name, stored)
    if reader.sha256 != wanted:
        raise InputError(
            f"{name} is not the reader that {folder} was trained beside: its weights hash to {reader.sha256[:12]}, "
            f"not {wanted[:12]}. {remedy}"
        )
    notes = {key: config.get(key) for key in ("base", "settings")}
    model = Writer(Origin(reader=reader, rank=rank, alpha=alpha, layout=layout, notes=notes))
    weights = {f"reader.{name}": load for name, load in reader.weights.items()}
    if not options.weights_follow:
        weights |= read_file(folder / WEIGHTS_FILE)
        check_names(model, weights, folder)
    return model, weights
