"""Times as files count them, in one file and across many."""

import cftime
import numpy as np
import pytest
import xarray as xr

import tnd


def write(path, numbers, name="time", dim="time", counter=None, **attrs):
    values = np.add.outer(numbers, np.arange(6.0).reshape(2, 3))
    coords = {name: (dim, numbers, attrs)} | ({dim: counter} if counter else {})
    xr.DataArray(values, coords, (dim, "y", "x"), "v").to_netcdf(path)
    return path


def days(x):
    return [text[:10] for text in x.time.to_index().map(str)]


@pytest.mark.parametrize(
    ("units", "calendar", "numbers", "expected"),
    [
        ("months since 1958-1-1 00:00:00", "", [0, 1, 14], ["1958-01-01", "1958-02-01", "1959-03-01"]),
        ("months since 2000-01-31", "standard", [-2, 1, 2], ["1999-11-30", "2000-02-29", "2000-03-31"]),
        ("months since 1960-01-01", "360", [0.5, 1.5], ["1960-01-16", "1960-02-16"]),
        ("Years since 1981-01-01", "NO_LEAP", [0, 0.0833, 2], ["1981-01-01", "1981-02-01", "1983-01-01"]),
        ("days since 0000-01-01 00:00:00", "gregorian", [0, 60], ["0000-01-01", "0000-03-01"]),
        ("days since 0000-01-01", "", [730485, 730486], ["2000-01-01", "2000-01-02"]),
        ("days since 2262-01-01", "", [0, 365], ["2262-01-01", "2263-01-01"]),
    ],
)
def test_dates_are_decoded_and_saved(units, calendar, numbers, expected):
    x = tnd.open_tensor(write("x.nc", numbers, units=units, calendar=calendar))
    assert days(x) == expected
    tnd.svd(x, 1).save("m.zarr")
    assert days(tnd.load_model("m.zarr").reconstruct()) == days(tnd.ingest(x, "x.zarr")) == expected


@pytest.mark.parametrize(
    "attrs",
    [
        {"units": "days since YYYY-MM-DD"},
        {"units": "days since 1-1-1", "calendar": "none"},
        {"units": "ka since 1950"},
    ],
)
def test_numbers_that_give_no_dates_stay_numbers(attrs):
    x = tnd.open_tensor([write("b.nc", [2, 3], **attrs), write("a.nc", [0, 1], **attrs)])
    assert (x.time.values.tolist(), x.time.attrs) == ([0, 1, 2, 3], attrs)
    with pytest.raises(tnd.InputError, match="units of time"):
        tnd.open_tensor(["a.nc", write("c.nc", [4], units="days since the start")])


@pytest.mark.filterwarnings("error::cftime.CFWarning")
def test_years_before_the_calendar_stay_numbers():
    x = tnd.open_tensor(write("x.nc", [-3000, -2000, 0], units="years since 1950-01-01"))
    assert x.time.values.tolist() == [-3000, -2000, 0]


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian"])
@pytest.mark.parametrize("years", [(1400, 1670, 1680), (2250, 2260, 2300)])
def test_one_calendar_across_the_ends_of_numpys_dates(years, calendar):
    for year in years:
        write(f"{3000 - year}.nc", [0, 1], units=f"days since {year}-03-01", calendar=calendar)
    expected = [cftime.datetime(year, 3, day, calendar=calendar) for year in years for day in (1, 2)]
    x = tnd.open_tensor("*.nc")
    assert x.time.values.tolist() == expected
    assert tnd.ingest(x, "x.zarr").time.values.tolist() == expected


@pytest.mark.filterwarnings("error::xarray.SerializationWarning")
def test_distant_dates_load_without_xarrays_advice():
    x = tnd.open_tensor(write("x.nc", [0, 1], units="days since 1500-03-01"))
    x = x.assign_coords(start=x.time.values[0], beside=("time", x.time.values))
    tnd.svd(x, 1).save("m.zarr")
    for loaded in (tnd.load_model("m.zarr").reconstruct(), tnd.ingest(x, "x.zarr")):
        assert loaded.compute().coords.equals(x.coords)


@pytest.mark.parametrize(("dim", "counter"), [("Time", None), ("time_counter", [0, 1]), ("record", None)])
def test_times_beside_a_dim_order_the_files_and_must_not_overlap(dim, counter):
    for path, hours in {"a.nc": [6, 9], "b.nc": [0, 3], "c.nc": [9, 12]}.items():
        write(path, hours, "XTIME", dim, counter, units="hours since 2020-06-01")
    x = tnd.open_tensor("[ab].nc")
    assert x.XTIME.dt.hour.values.tolist() == x[:, 0, 0].values.tolist() == [0, 3, 6, 9]
    assert list(x.coords) == ["XTIME"]
    with pytest.raises(tnd.InputError, match=r"XTIME overlaps: .*a\.nc runs to 2020-06-01 09:00"):
        tnd.open_tensor("*.nc")


def test_dates_of_samples_may_overlap():
    for path, hours in {"a.nc": [6, 9], "b.nc": [0, 7]}.items():
        write(path, hours, "taken", "sample", units="hours since 2020-06-01")
    assert tnd.open_tensor("*.nc", concat_dim="sample")[:, 0, 0].values.tolist() == [6, 9, 0, 7]
