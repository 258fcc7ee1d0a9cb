"""Long tables as tensors."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import tnd
from tests.support.stores import budget
from tnd.storage.cells import sorted_cells
from tnd.storage.cells.long_reader import LongReader

CLEAN = """day,site,depth,temp
2024-02-01,s10,0.5,1234.5
2024-02-13,s2,0.5,-0.25
2024-02-13,s10,10,3
2024-02-01,s2,10,
"""
NAN = np.nan
EXPECTED = xr.DataArray(
    [[[NAN, NAN], [1234.5, NAN]], [[-0.25, NAN], [NAN, 3]]],
    {"day": np.array(["2024-02-01", "2024-02-13"], "M8[us]"), "site": ["s2", "s10"], "depth": [0.5, 10]},
    name="temp",
)


def opened(folder, text, variable="temp", **options):
    (folder / "x.csv").write_text(text, newline="")
    return tnd.open_tensor(folder / "x.csv", variable, **options).compute()


def with_days(first, second):
    return CLEAN.replace("2024-02-01", first).replace("2024-02-13", second)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", ",\n"),
        "Lake survey\n\n" + CLEAN.replace("\n", "\r\n,,,\r\n"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"1,234.5"').replace("10,\n", "10.0,NA\n").replace("temp", "Temp"),
        with_days("01/02/2024", "13/02/2024"),
        with_days("2/1/2024", "2/13/2024"),
        with_days("1.2.2024", "13.2.2024"),
        with_days("1 Feb 2024", "13 Feb 2024"),
        with_days("2024/02/01", "2024/02/13"),
        with_days("2024-02-01T01:00+01:00", "2024-02-13T00:00Z"),
    ],
)
def test_as_people_save_it(tmp_path, text):
    xr.testing.assert_identical(opened(tmp_path, text), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message", "remedy"),
    [
        (
            with_days("01/02/2024", "02/02/2024"),
            "'01/02/2024', which may be 02 January",
            {"date_format": "%d/%m/%Y"},
        ),
        (with_days("01/02/24", "13/02/24"), "looks like dates", {"date_format": "%d/%m/%y"}),
        (with_days("2024-02-01", "2024-02-30"), "at '2024-02-30'", {"date_format": "text"}),
        ("a;b;temp\n1;1;1,234\n1;2;5\n", "'1,234', which may have decimals or thousands", {"decimal": ","}),
        ("a;b;temp\n1;1;1.234\n1;2;5\n", "'1.234', which may have decimals or thousands", {"decimal": "."}),
        (
            CLEAN.replace(",3\n", ",n.d.\n"),
            r"\(day=2024-02-13, site=s10, depth=10, temp=n.d.\)",
            {"missing": "n.d."},
        ),
        (CLEAN + "2024-02-13,s10,10.0,4\n", r"cell \(day=2024-02-13, site=s10, depth=10.0\) has more", None),
        (CLEAN + "Total,,,9\n", r"row of totals", None),
        ("a;b;temp\n1;1;0,5\n1;2;0.5\n", "no number like those above", None),
        ("a,b,temp\n", "no rows", None),
        (CLEAN.replace("s2,0.5", "s2,#DIV/0!"), "'#DIV/0!' among numbers", None),
        (
            "a,b,c,temp\n" + "".join(f"{n},{n},{n},1\n" for n in range(9)),
            "that are dims in dim_names",
            {"dim_names": list("abc")},
        ),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, text, message, remedy):
    with pytest.raises(tnd.InputError, match=message):
        opened(tmp_path, text)
    if remedy:
        assert opened(tmp_path, text, **remedy).count() >= 2


def test_absent_cells_can_be_zero_while_empty_ones_stay_missing(tmp_path):
    x = opened(tmp_path, CLEAN, None, dim_names=["depth", "site", "day"], absent="zero")
    np.testing.assert_array_equal(x.T, [[[0, NAN], [1234.5, 0]], [[-0.25, 0], [0, 3]]])


def test_dates_are_neither_imagined_nor_overlooked(tmp_path):
    text = "day,site,temp\n20240201,Marsh 12,1\n20240213,Junction 10,2\n"
    x = opened(tmp_path, text, date_format="%Y%m%d")
    assert (list(x.day), list(x.site)) == (list(EXPECTED.day), ["Junction 10", "Marsh 12"])
    with pytest.raises(tnd.InputError, match="no column of labels"):
        opened(tmp_path, text, date_format="%d.%m.%Y")


def test_workers_read_the_sorted_cells(tmp_path, client):
    (tmp_path / "x.csv").write_text(CLEAN)
    with patch.object(sorted_cells, "MERGED_CELLS", 2):
        xr.testing.assert_identical(
            tnd.ingest(tmp_path / "x.csv", tmp_path / "x.zarr", variable="temp"), EXPECTED
        )


def test_codes_stay_text_and_a_mark_of_missing_is_a_number_in_any_spelling(tmp_path):
    x = opened(tmp_path, "zip,land,temp\n007,NA,-999.0\n7,NA,1\n", missing="-999")
    assert (list(x.zip), list(x.land)) == (["007", "7"], ["NA"])
    np.testing.assert_array_equal(x, [[NAN], [1]])


@given(data=st.data(), shape=array_shapes(min_dims=1, max_dims=4, max_side=5), parquet=st.booleans())
def test_shuffled_rows_in_many_files_against_pandas(data, shape, parquet):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    rows = xr.DataArray(rng.random(shape), name="v").to_dataframe().reset_index()
    rows = rows.iloc[rng.permutation(len(rows))[: 1 + 2 * len(rows) // 3]]
    expected = rows.set_index(list(rows.columns[:-1])).v.sort_index().to_xarray()
    with tempfile.TemporaryDirectory() as folder, patch.object(sorted_cells, "_SAMPLES_A_MERGE", 3):
        for number in range(3):
            part = rows[number::3]
            (part.to_parquet if parquet else part.to_csv)(
                Path(folder, f"{number}.{'pq' if parquet else 'csv'}"), index=False
            )
        with patch.object(sorted_cells, "MERGED_CELLS", 6):
            x = tnd.open_tensor(data.draw(st.sampled_from([folder, f"{folder}/*"])), "v")
            index = data.draw(basic_indices(expected.shape))
            np.testing.assert_array_equal(x.data[index].compute(), expected.values[index])
            xr.testing.assert_identical(x.compute(), expected)


def test_parquet_keeps_its_types(tmp_path):
    rows = EXPECTED.astype("f4").to_dataframe().dropna().reset_index()
    rows.assign(site=rows.site.astype("category"), day=rows.day.dt.date).to_parquet(tmp_path / "x.parquet")
    x = tnd.open_tensor(tmp_path / "x.parquet", "temp")
    assert x.dtype == np.float32
    xr.testing.assert_identical(x.compute(), EXPECTED)


def test_commands_and_pipelines(tmp_path, cli, refused):
    (path := tmp_path / "x.csv").write_text(CLEAN)
    assert cli("info", path, "--variable", "temp")["absent_cells"] == 4
    cli("ingest", path, "--dim-names", "day,site,depth", "-o", tmp_path / "x.zarr")
    xr.testing.assert_identical(tnd.open_tensor(tmp_path / "x.zarr").compute(), EXPECTED)
    assert "name its column of values" in refused("cp", path, "--rank", 1, "-o", tmp_path / "m.zarr")
    assert "absent applies only to" in refused("info", tmp_path / "x.zarr", "--absent", "zero")
    (tmp_path / "p.yaml").write_text(
        "steps:\n  data: {do: open, path: '*.csv', variable: temp, delimiter: ','}"
    )
    xr.testing.assert_identical(tnd.run(tmp_path / "p.yaml")["data"].compute(), EXPECTED)


def test_labels_that_look_alike_are_kept_apart_and_named(tmp_path, caplog):
    caplog.set_level("WARNING")
    (tmp_path / "t.csv").write_text("site,step,v\nnorth,1,5\nNorth,2,6\nsouth,1,7\n")
    assert tnd.open_tensor(tmp_path / "t.csv", "v").shape == (3, 2)
    assert "has both 'North' and 'north'" in caplog.text


def test_zero_and_minus_zero_are_one_label(tmp_path):
    pd.DataFrame({"i": [0.0, -0.0, 1, 1], "j": [0, 1, 0, 1], "v": range(4)}).to_parquet(
        tmp_path / "x.parquet"
    )
    x = tnd.open_tensor(tmp_path / "x.parquet", "v")
    np.testing.assert_array_equal(x, [[0, 1], [2, 3]])
    assert list(map(str, x["i"].values)) == ["0.0", "1.0"]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_small_budget_means_small_parts(tmp_path, suffix):
    values = np.random.default_rng(0).integers(1000, size=(500, 400))
    rows = xr.DataArray(values, name="v").to_dataframe().reset_index().sample(frac=1, random_state=0)
    getattr(rows, f"to_{suffix}")(tmp_path / f"x.{suffix}", index=False)
    with (
        budget("32MiB"),
        patch.object(LongReader, "parse", autospec=True, side_effect=LongReader.parse) as parse,
    ):
        np.testing.assert_array_equal(tnd.open_tensor(tmp_path / f"x.{suffix}", "v"), values)
    assert parse.call_count > 8
