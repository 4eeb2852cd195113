"""The rows of a spreadsheet: Excel's and LibreOffice's files. A cell is read as the text of a CSV export would be."""

import datetime
import itertools
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from treadle.data.read.decoding import NumberedRows, check_growth
from treadle.data.read.names import folded
from treadle.data.read.sources import local_copy
from treadle.data.read.split_names import ROLE_OF_WORD
from treadle.data.read.tables import HEADER_WITHIN, Recognise, column_names
from treadle.errors import InputError, import_extra


def sheet_rows(path: str, recognise: Recognise, pass_over: Callable[[str], None], keep_blank: bool) -> NumberedRows:
    """Those of each visible sheet whose header makes a record. `pass_over` is told of the other sheets."""
    calamine = import_extra("python_calamine", "excel", f"Reading {path}")
    local = local_copy(path)
    try:
        if zipfile.is_zipfile(local):
            with zipfile.ZipFile(local) as archive:
                expanded = sum(member.file_size for member in archive.infolist())
            check_growth(path, expanded, local.stat().st_size)
        with local.open("rb") as file:
            workbook = calamine.CalamineWorkbook.from_filelike(file)
        sheets = [workbook.get_sheet_by_index(index) for index in range(len(workbook.sheet_names))]
    except (calamine.CalamineError, zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        raise InputError(f"{path}: not a whole spreadsheet ({error}). Save it again, without a password.") from error

    hidden = {sheet.name for sheet in workbook.sheets_metadata if sheet.visible != calamine.SheetVisibleEnum.Visible}
    sheets = [sheet for sheet in sheets if sheet.height]
    headers = {sheet.name: _find_header(sheet, recognise) for sheet in sheets if sheet.name not in hidden}
    # Without a usable sheet the first is read, so that its refusal lists its columns.
    usable = [name for name, (_, header) in headers.items() if recognise(header)] or list(headers)[:1]
    for sheet in sheets:
        if sheet.name not in usable:
            pass_over(f"the sheet {sheet.name!r}")
            continue
        first, header = headers[sheet.name]
        names = column_names(header)
        split = {}
        if len(usable) > 1 and sheet.name.strip().lower() in ROLE_OF_WORD and "split" not in map(folded, names):
            split = {"split": sheet.name}
        for number, cells in itertools.islice(_numbered(sheet), first, None):
            if keep_blank or any(map(str.strip, cells)):
                yield number, dict(zip(names, cells, strict=True)) | split


def _numbered(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    for number, values in enumerate(sheet.iter_rows(), 1):
        yield number, [_cell_text(value) for value in values]


def _find_header(sheet: Any, recognise: Recognise) -> tuple[int, list[str]]:
    """The first row whose names are in use; failing that, the first of several cells."""

    def score(row: tuple[int, list[str]]) -> tuple[int, int]:
        cells = [cell for cell in row[1] if cell.strip()]
        return min(recognise(cells), 2), min(len(cells), 2)

    return max(itertools.islice(_numbered(sheet), HEADER_WITHIN), key=score)


def _cell_text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # a spreadsheet keeps 15 digits, and holds 7 as 7.0
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return str(value)
