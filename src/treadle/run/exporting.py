"""From a run, or any other stored model, to a model folder that stands alone."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from treadle.errors import SettingsError, notice
from treadle.models.changed import Changed
from treadle.models.folder import DEFAULTS_FILE, ModelFiles, fill_model_folder
from treadle.models.own_files import written_by_release
from treadle.run.finding import Which
from treadle.run.model_card import card_of_export
from treadle.run.probing import report_merge
from treadle.run.rounding import Rounding
from treadle.storage.files import read_json, write_text
from treadle.storage.fingerprints import digest
from treadle.storage.hub import CARD_FILE
from treadle.storage.local_paths import remove_local_paths
from treadle.storage.outputs import changed_since_written, check_folder, writing_folder, written_files


def check_export(source: str | Path, out: Path, dtype: str | None) -> None:
    if dtype not in (None, "float32", "bfloat16", "float16"):
        raise SettingsError(
            f"--dtype {dtype} is not for a model folder, which takes float32, bfloat16 or float16. "
            "For q8_0, give an --out that ends in .gguf."
        )
    check_folder(out, f"an earlier export of {source}", partial(_is_export_of, source))


def write_export(
    source: str | Path, files: ModelFiles, out: Path, dtype: str | None, merge: bool, bundle: bool, which: Which | None
) -> None:
    """A tensor at a time. `files` are those of `source`."""
    source_files = files
    model, weights = files.model, files.weights
    if merge and model.borrowed() and type(model).merged is Changed.merged:
        raise SettingsError(f"{source} is an adapter on a changed model, which cannot be merged. Add --no-merge.")
    if merge:
        model, weights = model.merged(weights)
    if bundle:
        model = model.bundled()
    defaults = {**files.inference_defaults, "export_of": origin_of(source)}
    files = replace(files, model=model, weights=weights, inference_defaults=defaults)
    rounding = Rounding(files, dtype) if dtype else None
    with writing_folder(out, written_by_release) as scratch:
        fill_model_folder(scratch, rounding.rounded if rounding else files)
        needs_its_base = not bundle and bool(model.borrowed())
        remove_local_paths(scratch, staying_at=out if needs_its_base else None)
        if _has_users_card(out):
            notice(f"{out / CARD_FILE} is your own, so no model card is written.")
        else:
            write_text(scratch / CARD_FILE, card_of_export(scratch, source_files.path, which))
    report_merge(source_files, files)
    if rounding:
        rounding.report()


def origin_of(source: str | Path) -> str:
    return digest(Path(source).resolve())[:16]


def _has_users_card(folder: Path) -> bool:
    if not (folder / CARD_FILE).exists():
        return False
    is_listed = CARD_FILE in written_files(folder, written_by_release)
    return not is_listed or bool(changed_since_written(folder, [CARD_FILE]))


def _is_export_of(source: str | Path, folder: Path) -> bool:
    if not (folder / DEFAULTS_FILE).exists():
        return False
    return read_json(folder / DEFAULTS_FILE).get("export_of") == origin_of(source)
