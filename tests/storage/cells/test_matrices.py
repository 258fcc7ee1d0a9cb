"""Matrices in text files and sheets, against pandas and NumPy."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tnd.storage.cells import matrices
from tnd.storage.tables import text

VALUES = np.random.default_rng(0).normal(size=(3, 9, 4)).round(4)
EMISSION, EXCITATION = range(300, 345, 5), range(240, 280, 10)
SAMPLES = [f"s{n}" for n in range(9, 0, -1)]


def frame(n=0, rows=EMISSION, columns=EXCITATION):
    return pd.DataFrame(VALUES[n], rows, columns, copy=True)


def opened(content, **options):
    Path("m.csv").write_text(content)
    return tnd.open_tensor("m.csv", **options).compute()


def assert_same(x, expected):
    xr.testing.assert_equal(x.compute(), xr.DataArray(expected))


@pytest.mark.parametrize("columns", [EXCITATION, list("badc"), pd.date_range("2024", periods=4, unit="us")])
@pytest.mark.parametrize(
    "rows",
    [
        EMISSION,
        SAMPLES,
        pd.Index(EMISSION, name="nm"),
        pd.date_range("2024", periods=9, unit="us", name="day"),
    ],
)
@pytest.mark.parametrize("dialect", [{}, {"sep": ";", "decimal": ",", "na_rep": "NA"}, "xlsx"])
def test_labels_and_values(rows, columns, dialect):
    expected = frame(0, rows, columns)
    expected.iloc[1, 2] = np.nan
    expected.to_excel("m.xlsx", startrow=2, startcol=1) if dialect == "xlsx" else expected.to_csv(
        "m.csv", **dialect
    )
    assert_same(tnd.open_tensor("m.xlsx" if dialect == "xlsx" else "m.csv"), expected)


@pytest.mark.parametrize(
    ("name", "separator"), [("m.csv", ","), ("m.csv", " "), ("m.txt", " "), ("m.dat", "\t")]
)
@pytest.mark.parametrize("spelling", ["%.18e", "%10.4f"])
def test_numbers_alone(name, separator, spelling):
    values = VALUES[0].copy()
    values[0, 0] = np.nan
    np.savetxt(name, values, spelling, separator)
    x = tnd.open_tensor(name)
    np.testing.assert_array_equal(x, values)
    assert not x.coords


def test_a_header_alone_and_rs_row_names():
    for columns in (list("abcd"), range(4)):
        x = opened(frame(columns=columns).to_csv(index=False))
        assert_same(x, xr.DataArray(VALUES[0], {"dim_1": columns}, ["dim_0", "dim_1"]))
    expected = frame(0, SAMPLES, list("abcd"))
    assert_same(opened(expected.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC)), expected)
    assert_same(opened("Title\n\n" + expected.to_csv().replace("\n", ",\n")), expected)


@pytest.mark.parametrize("columns", [EXCITATION, list("abcd")])
def test_numpys_header(columns):
    np.savetxt("m.csv", VALUES[0], delimiter=",", header=",".join(map(str, columns)))
    assert_same(tnd.open_tensor("m.csv"), xr.DataArray(VALUES[0], {"dim_1": columns}, ["dim_0", "dim_1"]))
    np.savetxt("m.txt", VALUES[0], header="run 2 3")
    assert_same(tnd.open_tensor("m.txt"), VALUES[0])


def test_uneven_years_above_named_rows():
    expected = frame(0, pd.Index(SAMPLES, name="country"), [1990, 2000, 2005, 2020])
    assert_same(opened(expected.to_csv()), expected)


def test_plain_values_are_no_labels():
    expected = frame(columns=["acid", "NO", "sample", "grid"]).assign(acid=IDS, NO=IDS, grid=IDS)
    np.testing.assert_array_equal(opened(expected.to_csv(index=False)), expected)
    assert opened("# 1,5,2\n# 2,1,7\n", header=False).dim_0.values.tolist() == ["# 1", "# 2"]
    np.testing.assert_array_equal(opened("0\n0.5\n0.25\n"), [[0], [0.5], [0.25]])
    np.testing.assert_array_equal(opened(COUNTS.to_csv(index=False, header=False)), COUNTS)


def test_a_no_break_space_is_a_space():
    assert opened(",a\u00a0b,c\nx\u202fy,1,2\nz,3,4\n").sel(dim_0="x y", dim_1="a b") == 1


def test_a_first_row_that_is_mostly_missing_is_no_title():
    np.testing.assert_array_equal(opened(",,7.5\n3,1,2\n9,4,5\n", header=False)[0], [np.nan, np.nan, 7.5])


LONG = xr.DataArray(VALUES, name="v").to_dataframe().reset_index()
YEARS = pd.Index([1990, 1991, 1995, 2000, 2001, 2002, 2010, 2011, 2020], name="year")
IDS = [412, 97, 305, 18, 260, 77, 530, 121, 64]
COUNTS = pd.DataFrame(np.random.default_rng(0).integers(60, size=(9, 4)), columns=[443, 490, 555, 670])
TWO_LEVELS = pd.MultiIndex.from_product([["wet", "dry"], [1, 2]], names=["soil", "run"])


@pytest.mark.parametrize(
    ("content", "message", "remedy", "shape"),
    [
        (frame().to_csv(index=False), "first row .* set header", {"header": True}, (9, 4)),
        (frame(0, SAMPLES).to_csv(header=False), "first row .* set header", {"header": False}, (9, 4)),
        (frame(0, YEARS, list("abcd")).to_csv(), "set row_labels", {"row_labels": True}, (9, 4)),
        (frame(0, YEARS, list("abcd")).to_csv(), "set row_labels", {"row_labels": False}, (9, 5)),
        (frame(columns=[7157, 672, 1956, 348]).to_csv(index=False), "set header", {"header": True}, (9, 4)),
        (COUNTS.to_csv(index=False), "set header", {"header": True}, (9, 4)),
        (frame().iloc[:, :2].to_csv(index=False), "set header", {"header": True}, (9, 2)),
        (COUNTS.rename_axis("NaN").to_csv(), "set header", {"header": True}, (9, 4)),
        ("0,1\n1,1\n1,0\n0,0\n", "set header", {"header": False}, (4, 2)),
        ("a,1,2,3\nb,4,1,0\nc,1,0,3\n", "set header", {"header": False}, (3, 3)),
        ("a,b,c\n1,5,2\n2,1,7\n3,9,4\n", "set row_labels", {"row_labels": False}, (3, 3)),
        (frame(0, IDS).to_csv(header=False), "set row_labels", {"row_labels": True}, (9, 4)),
        *[
            (frame(0, IDS, list("abcd")).to_csv(index_label=name), f"'{name}'", {"row_labels": True}, (9, 4))
            for name in ("ID", "sample", "plot_id", "PatientId", "Unnamed: 0")
        ],
        (frame(0, SAMPLES, list("abcd")).assign(id=IDS).to_csv(), "'id'", {"row_labels": True}, (9, 5)),
        (
            frame(0, SAMPLES, TWO_LEVELS).to_csv(),
            "'wet' in several columns",
            {"skip_rows": 1, "header": True},
            (9, 4),
        ),
        (LONG.to_csv(index=False), "with variable", {"variable": "v"}, (3, 9, 4)),
        (
            LONG.sample(frac=0.6, random_state=0).to_csv(index=False),
            "row_labels",
            {"row_labels": False},
            (65, 4),
        ),
        (frame(0, list("aabcdefgh")).to_csv(), "label 'a' in several rows", {"row_labels": True}, (9, 4)),
        (",a,b\nx,1,2\ny,3,n.d.\n", "'n.d.' in row 2 of column 'b'", {"missing": "n.d."}, (2, 2)),
        (";a;b\nx;1,234;2\ny;3;4\n", "decimals or thousands", {"decimal": ","}, (2, 2)),
        (",a,b\nx,1,2\ny,3,4\nTotal,4,6\n", "row of totals", {"skip_rows": 0}, (3, 2)),
    ],
)
def test_what_could_be_two_things_is_named_with_its_remedy(content, message, remedy, shape):
    with pytest.raises(tnd.InputError, match=message):
        opened(content)
    assert opened(content, **remedy).shape == shape


def test_a_late_part_settles_the_decimal_mark(monkeypatch):
    monkeypatch.setattr(text, "_PART_BYTES", 30)
    content = ";a;b\n" + "".join(f"r{n};1,234;{n}\n" for n in range(20)) + "last;0,5;1\n"
    np.testing.assert_array_equal(opened(content)[:, 0], [1.234] * 20 + [0.5])


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "txt"])
def test_a_folder_is_a_tensor(suffix, cli):
    Path("eem").mkdir()
    Path("eem/README.md").write_text("Notes")
    for n in range(3):
        getattr(frame(n), "to_excel" if suffix == "xlsx" else "to_csv")(f"eem/s{9 + n}.{suffix}")
    x = tnd.open_tensor("eem", dim_names=["em", "ex"], concat_dim="sample")
    names = [f"s{n}.{suffix}" for n in (9, 10, 11)]
    assert_same(x, xr.DataArray(VALUES, {"sample": names, "em": EMISSION, "ex": EXCITATION}))
    cli("ingest", "eem", "--row-labels", "-o", "x.zarr")
    np.testing.assert_array_equal(tnd.open_tensor("x.zarr"), VALUES)


def test_sheets_and_folder_keys_label_the_new_dim():
    with pd.ExcelWriter("book.xlsx") as book:
        for n, name in enumerate("cab"):
            frame(n).to_excel(book, sheet_name=name)
            Path(f"runs/dose={5 * n}").mkdir(parents=True)
            frame(n).to_csv(f"runs/dose={5 * n}/m.csv")
    grid = {"dim_0": EMISSION, "dim_1": EXCITATION}
    assert_same(tnd.open_tensor("book.xlsx"), xr.DataArray(VALUES, {"sheet": list("cab"), **grid}))
    assert_same(tnd.open_tensor("book.xlsx", sheet="a"), frame(1))
    assert_same(tnd.open_tensor("runs"), xr.DataArray(VALUES, {"dose": [0, 5, 10], **grid}))
    frame(2, columns=range(4)).to_csv("runs/dose=10/m.csv")
    with pytest.raises(tnd.InputError, match="grids differ"):
        tnd.open_tensor("runs", concat_dim="dose")


def test_workers_read_a_large_matrix_from_its_parsed_copy(client, monkeypatch):
    monkeypatch.setattr(matrices, "_HELD_BYTES", 0)
    monkeypatch.setattr(text, "_PART_BYTES", 64)
    frame().to_csv("m.csv")
    np.testing.assert_allclose(tnd.svd("m.csv", 2).s, np.linalg.svd(VALUES[0]).S[:2])


def test_an_embedding_takes_a_matrix(cli):
    frame().to_csv("m.csv")
    assert cli("embed", "m.csv", "--dry-run")["dims"] == {"dim_0": 9, "dim_1": 4}
