"""Spreadsheets. Each sheet is written out as CSV, and from there on read as any text file is."""

import csv
from collections.abc import Iterator
from typing import Any

from tnd.errors import InputError, as_input_error, library, unknown_name
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch
from tnd.storage.tables.compressed import TEXT


def _text(cell: Any, decimal: str) -> Any:
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell.is_integer() and abs(cell) < 2**53 else repr(cell).replace(".", decimal)


def unpack_sheets(path: Location, wanted: str | None, decimal: str) -> Iterator[tuple[str, Scratch]]:
    """The name and the text of the wanted sheet, or else of each visible one that holds anything."""
    calamine = library("python_calamine", path)
    with as_input_error(f"cannot read {path} as a spreadsheet", calamine.CalamineError, OSError):
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        if wanted is not None and wanted not in (known := [each.name for each in sheets]):
            raise InputError(f"{path}: {unknown_name('sheet', wanted, known)}")
        visible = [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
        is_empty = True
        for name in visible if wanted is None else [wanted]:
            if (sheet := book.get_sheet_by_name(name)).start is None:
                continue
            is_empty, scratch = False, Scratch(path)
            with (scratch / TEXT).open("w", encoding="utf-8", newline="") as text:
                text.write("\r\n" * sheet.start[0])  # so that lines count as the sheet's rows do
                csv.writer(text).writerows(
                    [_text(cell, decimal) for cell in row] for row in sheet.to_python()
                )
            yield name, scratch
    if is_empty:
        raise InputError(f"{path} is empty" if wanted is None else f"sheet {wanted!r} of {path} is empty")
