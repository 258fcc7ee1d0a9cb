"""Separators, headers and row names of text files, and spreadsheets."""

import csv
import sys
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

import tnd
from tests.support.density import cells, survey

ROWS = {"site": ["North Bay", "b", "b"], "size": ["1,5", "2", "3,25"], "kind": ["p", "q", "p"]}


def opened(content, name="t.csv", **options):
    Path(name).write_text(content)
    return tnd.open_table(name, **options)


@pytest.mark.parametrize("name", ["t.txt", "t.data"])
@pytest.mark.parametrize("separator", [":", "~", " ", "\t"])
def test_any_separator(name, separator):
    assert cells(opened(pd.DataFrame(ROWS).to_csv(sep=separator, index=False), name)) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.csv", "a:b\n1,5:2\n3,5:4\n", {"a": ["1,5", "3,5"], "b": ["2", "4"]}),
        ("t.csv", "Title\nname:age\nDoe, A:3\nRoe, B:4\n", {"name": ["Doe, A", "Roe, B"], "age": ["3", "4"]}),
        ("t.csv", "On: today\nBy: me\nat,v\n10:30,1\n11:00,2\n", {"at": ["10:30", "11:00"], "v": ["1", "2"]}),
        ("t.csv", "Lake survey\nthe site,v\nLake A,1\n", {"the site": ["Lake A"], "v": ["1"]}),
        ("t.csv", "time\n10:30\n11:00\n", {"time": ["10:30", "11:00"]}),
        ("t.csv", "the city\nNew York\nLa Paz\n", {"the city": ["New York", "La Paz"]}),
        ("t.txt", "Lakes, rivers\na\tb\nx\tp, q\n", {"a": ["x"], "b": ["p, q"]}),
        ("t.txt", "Lake survey\na\tb\n1\tx\n", {"a": ["1"], "b": ["x"]}),
        ("t.txt", "Lake survey\na, b\n1, x\n", {"a": ["1"], "b": ["x"]}),
        ("t.tsv", "a, kg\tb\nx, y\tz\n", {"a, kg": ["x, y"], "b": ["z"]}),
        ("t.dat", '  a     b\n  1   "x  y"\n 10 \t z \n', {"a": ["1", "10"], "b": ["x  y", "z"]}),
        ("t.txt", "a b c\n1  x\n2 3 y\n", {"a": ["1", "2"], "b": [None, "3"], "c": ["x", "y"]}),
        ("t.csv", ",x0\n0,a\n", {"x0_": ["0"], "x0": ["a"]}),
    ],
)
def test_separators_that_also_occur_in_cells(name, content, expected):
    assert cells(opened(content, name)) == expected


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_rs_write_table(separator, cli):
    rows = pd.DataFrame(
        {"site": ["a", "b"] * 15, "depth": np.arange(30) // 2, "v": 1.5}, map(str, range(1, 31))
    )
    rows.to_csv("t.txt", sep=separator, index_label=False, quoting=csv.QUOTE_NONNUMERIC)
    assert cells(tnd.open_table("t.txt"))["site"] == pd.read_csv("t.txt", sep=separator)["site"].tolist()
    assert cli("density", "t.txt", "--dry-run")["columns"] == list(rows)
    assert tnd.open_tensor("t.txt", "v").sizes == {"site": 2, "depth": 15}


def test_a_short_header_is_not_always_rs():
    with pytest.raises(tnd.InputError, match="name every column"):
        opened("a,b\nx,1,5\ny,2,5\n")  # these may be decimal commas
    assert cells(opened("a,b\nx,1,5\ny,2,5\n", skip_rows=0))["b"] == ["5", "5"]
    with pytest.raises(tnd.InputError, match="name every column"):
        opened("a\tb\nx\t1\t\ny\t2\t\n")


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("39, State, low\n50, Self, low\n38, State, high\n", ("x0", "x1", "x2")),
        ("0,0,1\n1,0,1\n", ("x0", "x1", "x2")),
        ("land,2019,2020\nPeru,1,2\nChad,3,4\n", ("land", "2019", "2020")),
        ("smoker,n\nsmoker,1\nother,2\n", ("smoker", "n")),
    ],
)
def test_a_first_row_that_is_plainly_data(content, columns):
    assert opened(content).columns == columns


def test_a_tns_file_needs_no_option():
    values = np.arange(12.0).reshape(2, 3, 2) + 0.5
    lines = [f"{i + 1} {j + 1} {k + 1} {v}\n" for (i, j, k), v in np.ndenumerate(values)]
    Path("x.tns").write_text("# a small tensor of counts\n" + "".join(lines))
    np.testing.assert_array_equal(tnd.open_tensor("x.tns"), values)


def test_a_sheet_is_a_table_and_a_long_table(cli, refused):
    book = openpyxl.Workbook()
    book.active.title = "data"
    for row in [["Lakes"], [], [None, "day", "code", "v"]]:
        book.active.append(row)
    for day, code, value in [(1, "3.1", 1.234), (1, "3.10", 2), (2, "3.1", None), (2, "3.10", 1e-7)]:
        book.active.append([None, date(2024, 2, day), code, value])
    book.create_sheet("empty")
    book.save("t.xlsx")
    assert cli("info", "t.xlsx")["rows"] == 4
    for options in ({}, {"decimal": ","}, {"skip_rows": 2}):
        x = tnd.open_tensor("t.xlsx", "v", **options)
        np.testing.assert_array_equal(x, [[1.234, 2], [np.nan, 1e-7]])
        assert (x.day.dt.day.values.tolist(), x.code.values.tolist()) == ([1, 2], ["3.1", "3.10"])
    book.create_sheet("about").append(["Read me"])
    book.create_sheet("notes").append(["author", "me"])
    book.save("t.xlsx")
    assert "several sheets ('data', 'notes'); choose one with sheet" in refused("info", "t.xlsx")
    assert "did you mean 'data'" in refused("info", "t.xlsx", "--sheet", "date")
    assert cli("ingest", "t.xlsx", "--sheet", "data", "--exclude", "v", "-o", "t.zarr")["categories"] == [
        2,
        2,
    ]


def test_other_formats_are_named():
    np.savez("t.npz", a=np.eye(2))
    with pytest.raises(tnd.InputError, match="it is a zip archive"):
        tnd.open_table("t.npz")
    with pytest.raises(tnd.InputError, match="it is a web page"):
        opened("<!DOCTYPE html>\n<p>Not found</p>\n")


def test_a_models_questions_take_the_options_that_errors_name(fitted):
    model, rows = fitted(), survey(20)
    rows.to_csv("t.csv", index=False, encoding="utf-16")
    with pytest.raises(tnd.InputError, match="name its encoding"):
        model.nll("t.csv")
    assert model.nll("t.csv", encoding="utf-16") == pytest.approx(model.nll(rows))
    for ask in (model.score, model.log_prob, model.impute):
        np.testing.assert_array_equal(ask("t.csv", encoding="utf-16").compute(), ask(rows))


def test_spreadsheets_that_cannot_be_read(monkeypatch):
    Path("t.xlsx").write_text("a,b\n")
    with pytest.raises(tnd.InputError, match="as a spreadsheet"):
        tnd.open_table("t.xlsx")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(tnd.InputError, match="needs python_calamine: pip install"):
        tnd.open_table("t.xlsx")


@pytest.mark.parametrize(
    ("name", "options"), [("adult.data.gz", {"header": None, "na_values": "?"}), ("penguins.csv", {})]
)
def test_published_tables_against_pandas(name, options, public_data, cli):
    expected = pd.read_csv(public_data / "tables" / name, skipinitialspace=True, **options)
    found = cli("info", public_data / "tables" / name)
    assert (found["rows"], len(found["columns"])) == expected.shape
    assert [
        found["missing_cells"].get(name, 0) for name in found["columns"]
    ] == expected.isna().sum().tolist()
