"""Spreadsheets. Each sheet is written out as CSV, and from there on read as any text file is."""

import csv
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from tnd.budget import memory_budget
from tnd.errors import InputError, MemoryBudgetError, as_input_error, library, unknown_name
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch
from tnd.storage.tables.compressed import TEXT

#: What a sheet takes in memory, for each byte of its unpacked file and for each cell that it spans.
_GROWTH = 4
_CELL_BYTES = 64
_ALWAYS_FITS = 2**26


def _require_room(size: int, name: str) -> None:
    if size > max(memory_budget(), _ALWAYS_FITS):
        raise MemoryBudgetError(
            f"{name} would take about {size / 2**20:,.0f} MiB, more than the memory budget; save it as CSV, "
            "which is read in parts"
        )


def _check_size(file: IO[bytes], path: Location) -> None:
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as archive:
            _require_room(_GROWTH * sum(member.file_size for member in archive.infolist()), str(path))
            if damaged := archive.testzip():  # such as one that is larger than it claims
                raise zipfile.BadZipFile(f"its {damaged} is damaged")
    file.seek(0)


def _text(cell: Any, decimal: str) -> Any:
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell.is_integer() and abs(cell) < 2**53 else repr(cell).replace(".", decimal)


def unpack_sheets(path: Location, wanted: str | None, decimal: str) -> Iterator[tuple[str, Scratch]]:
    """The name and the text of the wanted sheet, or else of each visible one that holds anything."""
    calamine = library("python_calamine", path)
    damage = calamine.CalamineError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error
    with as_input_error(f"cannot read {path} as a spreadsheet", *damage):
        with path.open("rb") as file:
            _check_size(file, path)
            book = calamine.CalamineWorkbook.from_filelike(file)
        sheets = [each for each in book.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        if wanted is not None and wanted not in (known := [each.name for each in sheets]):
            raise InputError(f"{path}: {unknown_name('sheet', wanted, known)}")
        visible = [each.name for each in sheets if each.visible == calamine.SheetVisibleEnum.Visible]
        is_empty = True
        for name in visible if wanted is None else [wanted]:
            if (sheet := book.get_sheet_by_name(name)).start is None:
                continue
            span = f"{sheet.height:,} × {sheet.width:,} cells"
            _require_room(sheet.height * sheet.width * _CELL_BYTES, f"sheet {name!r} of {path}, of {span},")
            is_empty, scratch = False, Scratch(path)
            with (scratch / TEXT).open("w", encoding="utf-8", newline="") as text:
                text.write("\r\n" * sheet.start[0])  # so that lines count as the sheet's rows do
                csv.writer(text).writerows(
                    [_text(cell, decimal) for cell in row] for row in sheet.to_python()
                )
            yield name, scratch
    if is_empty:
        raise InputError(f"{path} is empty" if wanted is None else f"sheet {wanted!r} of {path} is empty")
