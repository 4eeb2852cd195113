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
from treadle.storage.local_paths import where_it_is_now


def open_folder(
    folder: Path, config: Mapping[str, Any], options: LoadOptions, open_reader: OpenModel
) -> tuple[Model, LazyStateDict]:
    file = folder / DESCRIPTION_FILE
    try:
        reader_name = str(config["reader"]["name"])
        reader_sha256 = str(config["reader"]["sha256"])
        prompt_format = config["layout"]
        rank = int(config["rank"])
        alpha = float(config["alpha"])
        if prompt_format not in PROMPT_FORMATS or rank < 0:
            raise ValueError(f"layout {prompt_format!r}, rank {rank}")
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} does not describe a writer ({error!r}). Mend or restore it.") from error

    bundle = folder / BUNDLED_READER
    if bundle.exists():
        reader_name = str(bundle.resolve())
    reader_name = where_it_is_now(reader_name, folder)
    remedy = f"Put that reader's files in {bundle}, or its new path in {file}."
    reader_options = LoadOptions(trust_remote_code=options.trust_remote_code, task_heads=True)
    try:
        reader_files = open_reader(locate(reader_name, weights=True), reader_options)
    except InputError as error:
        raise InputError(f"{folder} needs the reader that it was trained beside. {error} {remedy}") from error
    reader = Frozen(reader_name, reader_files)
    if reader.sha256 != reader_sha256:
        raise InputError(
            f"{reader_name} is not the reader that {folder} was trained beside: its weights hash to "
            f"{reader.sha256[:12]}, not {reader_sha256[:12]}. {remedy}"
        )

    notes = {key: config.get(key) for key in ("base", "settings")}
    model = Writer(Origin(reader=reader, rank=rank, alpha=alpha, prompt_format=prompt_format, notes=notes))
    weights = {f"reader.{name}": read for name, read in reader.weights.items()}
    if not options.weights_follow:
        weights |= read_file(folder / WEIGHTS_FILE)
        check_names(model, weights, folder)
    return model, weights
