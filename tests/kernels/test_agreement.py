"""One rule says when grids and units agree, for files that are joined and for data given to a model."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tnd
from tnd.kernels.agreement import differences, positions_in, same_unit

ONE_UNIT = [
    ["K", "kelvin", "Kelvin", "degK", "degrees_K", "deg K"],
    ["degC", "°C", "Celsius", "degree_Celsius", "degrees C", "deg_C", "C"],
    ["m/s", "m s-1", "m s**-1", "m.s^-1", "meters per second", "M/S", "m s⁻¹"],
    ["cm/s", "centimeter/s"],
    ["kg m-2 s-1", "kg/m2/s", "kg/m^2/s"],
    ["hPa", "millibars", "mb"],
    ["Pa", "pascal"],
    ["µm", "um", "micrometer", "microns"],
    ["degrees_north", "degree_N", "degrees"],
    ["kg/kg", "kg kg-1", "g/g"],
    ["m3/m3", "cm3 cm-3"],
    ["mol/mol"],
    *(["g/kg"], ["mW"], ["MW"], ["ms-1"], ["m"], ["10 m"], ["log(m)"], ["%", "percent"]),
    *(["days since 1-2-1"], ["days since 1-1-2"]),
]


def test_spellings_of_units():
    spellings = [(unit, number) for number, group in enumerate(ONE_UNIT) for unit in group]
    wrong = [(a, b) for a, i in spellings for b, j in spellings if same_unit(a, b) != (i == j)]
    assert wrong == []
    assert all(same_unit("K", placeholder) for placeholder in (None, "", " ", "unknown", "N/A"))
    for number in ("1", "-", "dimensionless"):
        assert [same_unit(number, unit) for unit in ("1", "kg/kg", "%", "K")] == [True, True, False, False]


LON = np.linspace(-180, 179.9, 3600)


@pytest.mark.parametrize(
    ("grid", "other", "agree"),
    [
        (LON, np.arange(-180, 179.95, 0.1), True),
        (LON, LON.astype("f4").astype("f8"), True),
        (LON.astype("f4"), np.nextafter(LON.astype("f4"), np.float32(999)), True),
        (np.add.outer(LON[:9], LON), np.add.outer(LON[:9], LON).astype("f4"), True),
        ([0.1 + 0.2], [0.3], True),
        ([0, 1], [1e-9, 1], True),
        ([np.nan, np.inf, 0.1], np.float32([np.nan, np.inf, 0.1]), True),
        (LON, LON + 0.001, False),
        (1.6e9 + np.arange(9.0), 1.6e9 + np.arange(9.0) + 0.1, False),
        ([1.6e9], [1.6e9 + 1], False),
        ([1e-9, 1e-8, 1], [2e-9, 1e-8, 1], False),
        (np.float32([2**23, 2**23 + 1]), np.float32([2**23 + 1, 2**23 + 2]), False),
        ([2**60], [2**60 + 1], False),
        ([1646500.0, 14211720], [1646502.0, 14211720], False),
        ([0.0, 1], [np.nan, 1], False),
    ],
)
def test_rounding_is_no_difference_but_a_shift_is(grid, other, agree):
    assert differences(np.asarray(grid), np.asarray(other)).any() != agree


def test_an_unknown_id_is_not_its_neighbour():
    ids = pd.Index([1646500, 9380000, 14211720])
    assert positions_in(ids, pd.Index([1646502.0, 9380000.0, np.nan])).tolist() == [-1, 1, -1]


LAT = np.array([-33.3, -11.1, 11.1, 33.3])


def field(year, lat=LAT, **attrs):
    coords = {"time": xr.date_range(str(year), periods=6), "lat": lat, "area": ("lat", lat**2)}
    return xr.DataArray(np.random.default_rng(0).random((6, 4)), coords, ("time", "lat"), "t", attrs)


def test_files_join_across_rounding_and_spellings():
    field(2001).to_netcdf("a.nc")
    field(2002, np.nextafter(LAT, 99), units="K").to_netcdf("b.nc")
    field(2003, LAT.astype("f4"), units="kelvin").to_netcdf("c.nc")
    x = tnd.open_tensor("*.nc")
    assert (x.shape, x.units) == ((18, 4), "K")
    field(2004, units="degC").to_netcdf("d.nc")
    with pytest.raises(tnd.InputError, match=r"d\.nc has the units 'degC', but .*b\.nc has 'K'"):
        tnd.open_tensor("*.nc")


def test_a_model_takes_its_own_grid_and_unit():
    model = tnd.svd(field(2001, units="K"), 2)
    for x in (field(2001, LAT.astype("f4"), units="kelvin"), field(2001, LAT.astype("f4"))[:, ::-1]):
        np.testing.assert_allclose(model.transform(x), model.scores, atol=1e-9)
    for use in (model.transform, model.impute, lambda x: tnd.evaluate(model, x)):
        with pytest.raises(tnd.InputError, match="units 'degC', but the model has 'K'"):
            use(field(2001, units="degC"))
    with pytest.raises(tnd.InputError, match=r"lacks the model's label -33\.3"):
        model.transform(field(2001, LAT + 0.01))
