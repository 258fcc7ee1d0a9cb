"""A sheet is read whole, so one that would not fit is refused first."""

import zipfile
from pathlib import Path

import dask
import openpyxl
import pytest

import tnd


def save(last_cell="B2"):
    book = openpyxl.Workbook()
    book.active.append(["a", "b"])
    book.active[last_cell] = 1
    book.save("book.xlsx")


def test_a_stray_cell_far_away():
    save("ZZ2000")
    with dask.config.set({"tnd.memory": "64MiB"}), pytest.raises(tnd.InputError, match="2,000 × 702 cells"):
        tnd.open_table("book.xlsx")


def test_a_small_file_that_unpacks_to_much():
    save()
    with zipfile.ZipFile("book.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b" " * (size := 2**24))
    with dask.config.set({"tnd.memory": "64MiB"}), pytest.raises(tnd.InputError, match="save it as CSV"):
        tnd.open_table("book.xlsx")
    path = Path("book.xlsx")
    path.write_bytes(path.read_bytes().replace(size.to_bytes(4, "little"), (9).to_bytes(4, "little")))
    with pytest.raises(tnd.InputError, match=r"sheet2\.xml is damaged"):
        tnd.open_table(path)
