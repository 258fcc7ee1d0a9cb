"""Files and stores as their writers leave them."""

import base64
import struct

import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import tnd
from tests.support.stores import stored

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:The data type")
VALUES = np.arange(7 * 9 * 11, dtype=np.float32).reshape(7, 9, 11)


def climate():
    coords = {
        "time": xr.date_range("2000-01-01", periods=7),
        "y": np.arange(9),
        "height": (("y", "x"), VALUES[0]),
        "station": ("x", list("abcdefghijk")),
    }
    return xr.DataArray(VALUES, coords, ("time", "y", "x"), "t2m", {"units": "K"})


def write(dataset, path, kind, **settings):
    if kind == "netcdf":
        dataset.to_netcdf(path, **settings)
    else:
        dataset.to_zarr(path, zarr_format=kind, **settings)


each_format = pytest.mark.parametrize("kind", [2, 3, "netcdf"])


@each_format
def test_labels_and_attributes(tmp_path, kind):
    write(climate().to_dataset(), tmp_path / "data", kind)
    x = tnd.open_tensor(tmp_path / "data")
    assert x.chunks is not None
    xr.testing.assert_identical(x.compute(), climate())


@each_format
@pytest.mark.parametrize(
    "encoding",
    [{"_FillValue": -9999}, {"_FillValue": -9999, "dtype": "i2", "scale_factor": 0.5, "add_offset": 100.0}],
)
def test_fill_values_are_missing_and_packed_integers_are_unpacked(tmp_path, kind, encoding):
    expected = climate().where(lambda x: x != 5)
    write(expected.to_dataset(), tmp_path / "data", kind, encoding={"t2m": encoding})
    x = tnd.open_tensor(tmp_path / "data")
    np.testing.assert_array_equal(x, expected)
    assert x.attrs == {"units": "K"}


@each_format
@pytest.mark.parametrize("mapping", ["crs", "crs: x y"])
def test_the_projection_is_a_coordinate(tmp_path, kind, mapping):
    crs = xr.Variable((), 0, {"grid_mapping_name": "mercator"})
    for name, part in {"a": climate()[:3], "b": climate()[3:]}.items():
        write(xr.Dataset({"t2m": part.assign_attrs(grid_mapping=mapping), "crs": crs}), name, kind)
    x = tnd.open_tensor(["a", "b"])
    assert x.grid_mapping == mapping
    assert x.crs.variable.identical(crs)


def test_a_complex_fill_value_is_missing(tmp_path):
    values = np.array([[1 + 2j, -9 - 9j]])
    fill = [base64.b64encode(struct.pack("<d", -9)).decode()] * 2
    x = stored(tmp_path, values, (1, 2), attributes={"_FillValue": fill})
    np.testing.assert_array_equal(x.isnull(), [[False, True]])


@pytest.mark.parametrize("fill", [0, 1])
def test_everyday_fill_values_of_plain_zarr_stay_data(tmp_path, fill):
    np.testing.assert_array_equal(stored(tmp_path, VALUES, (3, 4, 5), zarr_format=2, fill_value=fill), VALUES)


def test_zeros_stay_zeros_in_a_version_2_group(tmp_path):
    group = zarr.open_group(tmp_path, mode="w", zarr_format=2)
    group.create_array("v", data=VALUES[0], fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["y", "x"]})
    group.create_array("y", data=np.arange(9.0), fill_value=0, attributes={"_ARRAY_DIMENSIONS": ["y"]})
    x = tnd.open_tensor(tmp_path)
    assert x[0, 0] == 0
    assert x.y[0] == 0


def test_cells_that_netcdf_never_wrote_are_missing(tmp_path):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        dims = [file.createDimension(name, 2).name for name in "ab"]
        file.createVariable("v", "f4", dims)[0] = 1
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "x.nc"), [[1, 1], [np.nan, np.nan]])


@pytest.mark.parametrize("layout", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize("dtype", ["i2", "i4"])
def test_masked_integers_without_a_fill_value_are_missing(tmp_path, layout, dtype):
    with netCDF4.Dataset(tmp_path / "x.nc", "w", format=layout) as file:
        dims = [file.createDimension(name, 2).name for name in "ab"]
        file.createVariable("v", dtype, dims)[:] = np.ma.masked_equal([[1, 2], [3, 4]], 3)
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "x.nc"), [[1, 2], [np.nan, 4]])


@pytest.mark.parametrize("steps", [2, 4])
def test_integers_that_netcdf_never_wrote_are_missing(tmp_path, steps):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("time"), file.createDimension("x", 2)
        file.createVariable("time", "i4", "time")[:] = range(4)
        file.createVariable("v", "u2", ("time", "x"))[:steps] = [[1, 65535 if steps == 4 else 2]] * steps
    expected = [[1, 65535]] * 4 if steps == 4 else [[1, 2]] * 2 + [[np.nan] * 2] * 2
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "x.nc"), expected)


@pytest.mark.parametrize("suffix", [".zarr", ".nc", ".h5", ".npz"])
def test_what_is_no_tensor_is_named(tmp_path, suffix, refused):
    arrays = {"empty": VALUES[0, :0], "text": np.full((2, 2), "abc"), "good": VALUES[0]}
    path = tmp_path / f"x{suffix}"
    if suffix == ".npz":
        np.savez(path, **arrays)
    else:
        dataset = xr.Dataset({name: ((f"{name}_y", f"{name}_x"), array) for name, array in arrays.items()})
        write(dataset, path, 3 if suffix == ".zarr" else "netcdf")
    for variable, cause in {"empty": "has size 0", "text": "not numbers", None: "several variables"}.items():
        with pytest.raises(tnd.InputError, match=cause):
            tnd.open_tensor(path, variable)
        chosen = ["--variable", variable] if variable else []
        assert cause in refused("svd", path, *chosen, "--rank", 1, "-o", tmp_path / "m.zarr")


@each_format
def test_several_variables_must_be_chosen_from(tmp_path, kind):
    write(xr.Dataset({"wind": climate(), "rain": 2 * climate()}), tmp_path / "data", kind, group="model")
    with pytest.raises(tnd.InputError, match="did you mean 'wind'"):
        tnd.open_tensor(tmp_path / "data", "model/wnid")
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "data", "model/rain"), 2 * VALUES)
    write(xr.Dataset({"wind": climate(), "rain": 2 * climate()}), tmp_path / "flat", kind)
    with pytest.raises(tnd.InputError, match=r"several variables \(rain, wind\)"):
        tnd.open_tensor(tmp_path / "flat")


@pytest.mark.parametrize("kind", [2, 3])
def test_a_path_to_an_array_in_a_group_keeps_its_labels(tmp_path, kind):
    write(climate().to_dataset(), tmp_path / "data", kind)
    xr.testing.assert_identical(tnd.open_tensor(tmp_path / "data" / "t2m").compute(), climate())


@pytest.mark.parametrize("kind", [2, 3])
def test_stale_consolidated_metadata_is_not_trusted(tmp_path, kind):
    write(xr.Dataset({"v": (("t", "x"), VALUES[0])}), tmp_path, kind, mode="w", consolidated=True)
    zarr.open_array(tmp_path / "v").append(VALUES[1])
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path), np.vstack(VALUES[:2]))


@pytest.mark.parametrize("kind", [2, 3])
def test_an_ome_pyramid_opens_at_full_resolution(tmp_path, kind):
    image = {
        "multiscales": [
            {"axes": [{"name": name} for name in "zyx"], "datasets": [{"path": "0"}, {"path": "1"}]}
        ]
    }
    group = zarr.open_group(
        tmp_path, mode="w", zarr_format=kind, attributes=image if kind == 2 else {"ome": image}
    )
    for name, step in (("0", 1), ("1", 2)):
        names = {"dimension_names": list("zyx")} if kind == 3 else {}
        group.create_array(name, data=VALUES[:, ::step, ::step].copy(), **names)
    x = tnd.open_tensor(tmp_path)
    assert x.dims == ("z", "y", "x")
    np.testing.assert_array_equal(x, VALUES)
    assert tnd.open_tensor(tmp_path, "1").shape == (7, 5, 6)


@pytest.mark.parametrize(
    "values", [VALUES, np.asfortranarray(VALUES), VALUES.astype(">i4")], ids=["C", "F", "big"]
)
def test_npy(tmp_path, values):
    np.save(tmp_path / "x.npy", values)
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "x.npy"), VALUES)


def test_a_pickle_in_npy_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", np.array([[{}]], object))
    with pytest.raises(tnd.InputError, match="as an array of numbers"):
        tnd.open_tensor(tmp_path / "x.npy")


@each_format
def test_ingest_keeps_values_and_labels(tmp_path, kind):
    write(climate().to_dataset(), tmp_path / "data", kind)
    x = tnd.ingest(tmp_path / "data", tmp_path / "x.zarr", chunks={"time": 2})
    xr.testing.assert_identical(x.compute(), climate())
    assert zarr.open_array(tmp_path / "x.zarr/t2m").chunks == (2, 9, 11)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "x.zarr")["t2m"], climate())
