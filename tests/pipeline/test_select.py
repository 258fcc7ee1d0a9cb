import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tnd.api.catalog import SELECT
from tnd.api.operation import Call

COORDS = {
    "time": pd.date_range("2019-12-30", periods=5),
    "lat": np.float32([0.3, 0.2, 0.1, 0]),
    "site": ["a", "7", "c"],
}
X = xr.DataArray(np.arange(120.0).reshape(5, 4, 3, 2), COORDS, (*COORDS, "bare")).chunk(2)


def select(x, **where):
    return Call(SELECT, {"where": where}).run({"input": x})


@pytest.mark.parametrize(
    ("dim", "wanted", "positions"),
    [
        ("time", 2020, [2, 3, 4]),
        ("time", "2020-01-02", 3),
        ("time", {"from": "2019-12-31", "to": "2020-01-01"}, [1, 2]),
        ("time", {"to": 2019}, [0, 1]),
        ("time", ["2020-01-03", 2019], [4, 0, 1]),
        ("lat", 0.1, 2),
        ("lat", {"from": 0.1, "to": 0.3}, [0, 1, 2]),
        ("lat", {"from": 0.3, "to": 0.1}, [0, 1, 2]),
        ("lat", {"from": 0.15}, [0, 1]),
        ("lat", "0.1..0.3", [0, 1, 2]),
        ("time", "..2019", [0, 1]),
        ("bare", "1", 1),
        ("site", ["c", 7], [2, 1]),
        ("bare", [1], [1]),
    ],
)
def test_labels_lists_and_ranges(dim, wanted, positions):
    selected = select(X, **{dim: wanted})
    assert selected.chunks is not None
    xr.testing.assert_identical(selected, X.isel({dim: positions}))


def test_times_that_run_backwards():
    selected = select(X[::-1], time={"from": "2019-12-31", "to": "2020-01-01"})
    xr.testing.assert_identical(selected, X[[2, 1]])


@pytest.mark.parametrize(
    "where",
    [
        {"time": 2021},
        {"lat": {"from": 5}},
        {"lat": "north"},
        {"site": ["a", "z"]},
        {"lat": "0..1..2"},
        {"tiem": 1},
        {"lat": {"form": 1}},
        {"time": [2019, 2021]},
    ],
)
def test_a_selection_of_nothing_is_an_error(where):
    with pytest.raises(tnd.InputError):
        select(X, **where)


@pytest.mark.parametrize("name", ["part.zarr", "part.nc"])
@pytest.mark.parametrize(
    ("where", "positions"),
    [
        ("time=2020-01-02", {"time": 3}),
        ("time=2020,lat=0.1..0.2,site=7", {"time": [2, 3, 4], "lat": [1, 2], "site": 1}),
        ("time=2020-01-02,lat=0,bare=1", {"time": 3, "lat": 3, "bare": 1}),
        ("time=2020-01-02,lat=0,site=c,bare=1", {"time": [3], "lat": [3], "site": [2], "bare": [1]}),
    ],
)
def test_a_part_of_a_reconstruction_is_written(tmp_path, cli, name, where, positions):
    tnd.tucker(X, 2).save(tmp_path / "m.zarr")
    cli("reconstruct", tmp_path / "m.zarr", "--where", where, "-o", tmp_path / name)
    with xr.open_dataarray(tmp_path / name) as written:
        xr.testing.assert_allclose(written, X.isel(positions), atol=1e-9)
