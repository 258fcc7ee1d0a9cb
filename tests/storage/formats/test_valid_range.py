"""The attributes that mark cells as missing, as real products write them."""

from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
import zarr

import tnd

NAN = np.nan
F4, I1, I2, I4 = np.float32, np.int8, np.int16, np.int32
KELVIN = {"scale_factor": F4(0.01), "add_offset": F4(273.15)}
#: The stored type, the attributes, the stored cells, and what they stand for.
PRODUCTS = {
    "range": ("f4", {"valid_range": F4([0, 100])}, [-1, 0, 100, 999], [NAN, 0, 100, NAN]),
    "min": ("f8", {"valid_min": 0.0}, [-9999, 0, 1e30], [NAN, 0, 1e30]),
    "max": ("i4", {"valid_max": I4(5)}, [-7, 5, 6], [-7, 5, NAN]),
    "range overrules": ("f4", {"valid_range": F4([0, 9]), "valid_max": F4(5)}, [7, 10], [7, NAN]),
    "wider type": ("f4", {"valid_range": [-0.1, 0.1]}, [-0.1, 0.1, 0.2], [-0.1, 0.1, NAN]),
    "text": ("f4", {"valid_range": "0, 1.5"}, [-1, 1.5, 2], [NAN, 1.5, NAN]),
    "NaN end": ("f4", {"valid_min": F4(NAN), "valid_max": F4(1)}, [-5, 2], [-5, NAN]),
    "packed": (
        "i2",
        KELVIN | {"valid_min": I2(-300), "valid_max": I2(4500), "_FillValue": I2(-32768)},
        [-32768, -301, -300, 4500, 4501],
        [NAN, NAN, 270.15, 318.15, NAN],
    ),
    "unpacked units": (
        "i2",
        KELVIN | {"valid_range": F4([150, 350])},
        [-12316, -12315, 0, 7685, 7686],
        [NAN, 150, 273.15, 350, NAN],
    ),
    "unpacked fractions": (
        "i2",
        {"scale_factor": 0.001, "valid_range": [-0.5, 1e3]},
        [-501, -500, 32000],
        [NAN, -0.5, 32],
    ),
    "packed units as floats": (
        "i2",
        {"scale_factor": 1e-4, "valid_range": [0.0, 10000.0]},
        [-1, 10000, 20000],
        [NAN, 1, NAN],
    ),
    "negative scale": ("i2", {"scale_factor": -2.0, "valid_range": I2([0, 4])}, [0, 4, 5], [0, -8, NAN]),
    "negative scale, unpacked": (
        "i2",
        {"scale_factor": -0.5, "valid_min": -1.5},
        [-9, 3, 4],
        [4.5, -1.5, NAN],
    ),
    "unsigned": (
        "i2",
        {"_Unsigned": "true", "valid_range": I2([0, -6]), "_FillValue": I2(-1), "scale_factor": F4(0.5)},
        [0, -6, -5, -1],
        [0, 32765, NAN, NAN],
    ),
    "unsigned by its range": ("i1", {"valid_range": I2([0, 250])}, [5, -6, -5], [5, 250, NAN]),
    "Unsigned, marked": ("i1", {"_Unsigned": "True", "missing_value": I1(-1)}, [-2, -1], [254, NAN]),
    "mark of a wider type": ("f4", {"missing_value": 1e20}, [1, 1e20], [1, NAN]),
    "mark as text": ("f4", {"missing_value": "-999.9"}, [1, -999.9], [1, NAN]),
    "marks": (
        "i2",
        {"missing_value": I2([-1, -2]), "_FillValue": I2(-3)},
        [0, -1, -2, -3],
        [0, NAN, NAN, NAN],
    ),
    "mark that no cell holds": ("i2", {"missing_value": 1e20}, [0, 1], [0, 1]),
    "placeholder range": ("f4", {"valid_range": F4([0, 0])}, [0, 1, 2], [0, 1, 2]),
    "placeholder words": (
        "i2",
        {"valid_min": "N/A", "scale_factor": "none", "add_offset": ""},
        [1, 2],
        [1, 2],
    ),
    "placeholder packing": ("f4", {"scale_factor": 0.0, "add_offset": NAN}, [1, 2], [1, 2]),
    "packed constant": (
        "i2",
        {"scale_factor": 0.0, "add_offset": 2.5, "valid_range": [0.0, 9.0]},
        [0, -32768],
        [2.5, 2.5],
    ),
    "integer scale": ("i2", {"scale_factor": I2(10)}, [1, 30000], [10, 300000]),
}
CONFORMING = ["range", "min", "max", "range overrules", "packed", "negative scale", "unsigned", "marks"]


def written(path, cells, attrs):
    if path.suffix == ".zarr":
        plain = {key: np.asarray(value).tolist() for key, value in attrs.items()}
        zarr.create_array(path, data=cells, attributes=plain)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("v", data=cells).attrs.update(attrs)
    else:
        with netCDF4.Dataset(
            path, "w", format="NETCDF4" if path.suffix == ".nc4" else "NETCDF3_CLASSIC"
        ) as file:
            dims = [file.createDimension(f"dim_{at}", size).name for at, size in enumerate(cells.shape)]
            variable = file.createVariable("v", cells.dtype, dims, fill_value=attrs.get("_FillValue"))
            variable.set_auto_maskandscale(False)
            variable[:] = cells
            variable.setncatts({key: value for key, value in attrs.items() if key != "_FillValue"})
    return path


@pytest.mark.filterwarnings("ignore:WARNING.*cannot be safely cast")
@pytest.mark.parametrize("product", PRODUCTS)
def test_every_format_gives_the_same_cells(tmp_path, product):
    dtype, attrs, cells, expected = PRODUCTS[product]
    for suffix in (".nc", ".nc4", ".h5", ".zarr"):
        x = tnd.open_tensor(written(tmp_path / f"x{suffix}", np.array([cells], dtype), attrs))
        np.testing.assert_allclose(x, [expected], rtol=1e-6, err_msg=suffix)
        assert x.attrs == {}
    if product in CONFORMING:
        with netCDF4.Dataset(tmp_path / "x.nc") as file:
            np.testing.assert_allclose(file["v"][:].astype(float).filled(NAN), [expected], rtol=1e-6)


def measurements():
    rng = np.random.default_rng(0)
    return np.outer(rng.uniform(1, 5, 30), rng.uniform(1, 5, 20)).astype(F4)


def test_integers_whose_packing_failed_are_no_values(tmp_path):
    path = written(tmp_path / "x.nc", np.zeros((2, 2), I2), {"scale_factor": NAN, "add_offset": NAN})
    with pytest.raises(tnd.InputError, match="scale_factor is nan"):
        tnd.open_tensor(path)


def test_flags_stay_out_of_fits_and_of_ingest(tmp_path, caplog):
    caplog.set_level("WARNING")  # a running cluster silences the root logger's handlers
    cells = (measurements() * 100).round().astype(I2)
    flagged = np.random.default_rng(1).random(cells.shape) < 0.3
    cells[flagged] = 30000 + np.arange(flagged.sum()) % 7
    path = written(tmp_path / "x.nc", cells, {"scale_factor": 0.01, "valid_range": I2([0, 2501])})
    copy = tnd.ingest(path, tmp_path / "x.zarr")
    np.testing.assert_array_equal(np.isnan(copy), flagged)
    assert caplog.text.count("cells outside valid_range 0 to 2501 count as missing") == 1
    for source in (path, copy):
        np.testing.assert_allclose(tnd.cp(source, rank=1).reconstruct(), measurements(), atol=0.02)
    assert tnd.open_tensor(path, valid_range="ignore").max() == pytest.approx(300.06)


@pytest.mark.parametrize("product", ["range", "max", "packed", "unpacked units", "unsigned", "wider type"])
@pytest.mark.parametrize("chunks", [None, {}])
def test_an_array_that_xarray_opened_agrees(tmp_path, product, chunks):
    dtype, attrs, cells, expected = PRODUCTS[product]
    with xr.open_dataarray(written(tmp_path / "x.nc", np.array([cells], dtype), attrs), chunks=chunks) as x:
        np.testing.assert_allclose(tnd.ingest(x, tmp_path / "x.zarr"), [expected], rtol=1e-6)
        # Arithmetic keeps the attribute, which no longer holds.
        np.testing.assert_array_equal(tnd.ingest(x - 1e4, tmp_path / "shifted.zarr"), x - 1e4)


def test_rare_outliers_are_missing(tmp_path):
    cells = np.tile(measurements(), (10, 1))
    cells[:40, 3] = 100 + np.arange(40)
    x = tnd.open_tensor(written(tmp_path / "x.nc", cells, {"valid_max": F4(25)}))
    np.testing.assert_array_equal(x, np.where(cells > 25, NAN, cells))


@pytest.mark.parametrize("ends", [[150, 350], [0, 10]], ids=["all", "some"])
def test_a_range_that_rules_out_measurements_is_an_error(tmp_path, ends, refused):
    cells = measurements()
    path = written(tmp_path / "x.nc", cells, {"valid_range": F4(ends)})
    message = refused("svd", path, "--rank", 1, "-o", tmp_path / "m.zarr")
    assert f"valid_range {ends[0]}.0 to {ends[1]}.0 rules out" in message
    assert "x.nc" in message
    with pytest.raises(tnd.InputError, match="other units"):
        tnd.ingest(path, tmp_path / "x.zarr")
    np.testing.assert_array_equal(tnd.ingest(path, tmp_path / "x.zarr", valid_range="ignore"), cells)
    inside = (ends[0] <= cells) & (cells <= ends[1])
    np.testing.assert_array_equal(tnd.open_tensor(path, valid_range="stored"), np.where(inside, cells, NAN))


def test_integers_in_unpacked_units_need_the_option(tmp_path):
    values = np.arange(1200).reshape(30, 40)
    attrs = {"add_offset": I4(32768), "valid_range": I4([1, 1000])}
    path = written(tmp_path / "x.nc", (values - 32768).astype(I2), attrs)
    with pytest.raises(tnd.InputError, match=r"rules out 100%.*'unpacked'"):
        tnd.open_tensor(path).compute()
    expected = np.where((values >= 1) & (values <= 1000), values, NAN)
    np.testing.assert_array_equal(tnd.open_tensor(path, valid_range="unpacked"), expected)


@pytest.mark.parametrize(
    "attrs",
    [{"valid_range": F4([9, 1])}, {"valid_range": F4(1)}, {"valid_min": "0 K"}, {"scale_factor": "1/8"}],
)
def test_attributes_that_make_no_sense_are_named(tmp_path, attrs):
    path = written(tmp_path / "x.nc", measurements(), attrs)
    with pytest.raises(tnd.InputError, match=f"x.nc: {next(iter(attrs))}"):
        tnd.open_tensor(path)


def test_placeholders_on_a_coordinate():
    attrs = {"scale_factor": 0.0, "add_offset": "none", "missing_value": "N/A"}
    with netCDF4.Dataset(written(Path("x.nc"), F4([[1, 2]]), {}), "a") as file:
        file.createVariable("dim_1", "f4", "dim_1")[:] = [10, 20]
        file["dim_1"].setncatts(attrs)
    assert tnd.open_tensor("x.nc").dim_1.values.tolist() == [10, 20]


def test_an_array_that_is_handed_over_is_not_advised_an_option():
    path = written(Path("x.nc"), measurements(), {"valid_max": F4(10)})
    with xr.open_dataarray(path) as x:
        with pytest.raises(tnd.InputError, match=r"other units; to keep all values, drop the attribute"):
            tnd.svd(x, 1)
        assert tnd.svd(x.drop_attrs(), 1).info.relative_error < 1e-3


def test_integers_stay_integers_where_the_range_rules_nothing_out(tmp_path):
    path = written(tmp_path / "x.nc4", np.uint8([[0, 255]]), {"valid_range": np.uint8([0, 255])})
    np.testing.assert_array_equal(tnd.open_tensor(path).values, np.uint8([[0, 255]]), strict=True)
