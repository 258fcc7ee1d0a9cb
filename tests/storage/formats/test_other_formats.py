"""Formats that xarray's engines open, those that nothing opens, and damaged files of each."""

import gzip
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
import xarray as xr
from PIL import Image

import tnd

VALUES = np.random.default_rng(0).random((4, 20, 30)).astype("f4")
FIELD = xr.DataArray(VALUES, {"time": xr.date_range("2000", periods=4)}, ("time", "y", "x"), "v")


class Plates(xr.backends.BackendEntrypoint):
    def guess_can_open(self, filename_or_obj):
        return str(filename_or_obj).endswith(".plates")

    def open_dataset(self, filename_or_obj, *, drop_variables=None):
        values = np.fromfile(filename_or_obj, "f4").reshape(VALUES.shape)
        return FIELD.copy(data=values).assign_coords(well=("x", np.arange(30))).to_dataset()


def test_an_installed_engine(monkeypatch):
    monkeypatch.setitem(xr.backends.list_engines(), "plates", Plates())
    monkeypatch.setattr(Plates, "open_dataset_parameters", ())
    VALUES.tofile("x.plates")
    xr.testing.assert_equal(tnd.open_tensor("x.plates"), FIELD.assign_coords(well=("x", np.arange(30))))
    VALUES[1:].tofile("x.plates")
    with pytest.raises(tnd.InputError, match=r"x\.plates with xarray's engine plates"):
        tnd.open_tensor("x.plates")


def test_netcdf_3_in_gzip():
    Path("x.nc.gz").write_bytes(gzip.compress(FIELD.to_netcdf(engine="scipy")))
    xr.testing.assert_equal(tnd.open_tensor("x.nc.gz"), FIELD)


def write_grib(path, day, levels):
    eccodes = pytest.importorskip("eccodes")
    with Path(path).open("wb") as file:
        for step in (0, 6):
            for kind in levels:
                message = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
                keys = {"dataDate": 20200100 + day, "step": step, "typeOfLevel": kind, "paramId": 130}
                eccodes.codes_set_key_vals(message, keys)
                eccodes.codes_set_values(message, np.arange(31.0 * 16) + 100 * day + step + len(kind))
                eccodes.codes_write(message, file)
                eccodes.codes_release(message)


def test_forecasts_in_grib():
    pytest.importorskip("cfgrib")
    for day in (2, 1):
        write_grib(f"gfs.{3 - day}.f006", day, ["surface", "tropopause"])
    x = tnd.open_tensor("gfs.*", "surface/t")
    assert (x.dims[:2], x.valid_time.dims) == (("time", "step"), ("time", "step"))
    np.testing.assert_allclose(x[..., 0, 1], [[108, 114], [208, 214]])
    assert len(list(Path().iterdir())) == 2
    with pytest.raises(tnd.InputError, match="surface/t, tropopause/t"):
        tnd.open_tensor("gfs.1.f006")
    Path("cut.grib2").write_bytes(Path("gfs.1.f006").read_bytes()[:-20])
    with pytest.raises(tnd.InputError, match=r"cut\.grib2 as GRIB"):
        tnd.open_tensor("cut.grib2", "surface/t")


@pytest.mark.parametrize(
    ("name", "start", "named"),
    [
        ("x.hdf", b"\x0e\x03\x13\x01", "HDF4"),
        ("x.grb", b"GRIB", "GRIB, and needs cfgrib"),
        ("x.fits", b"SIMPLE  =", "FITS"),
        ("x.nii", bytes(344) + b"n+1\0", "NIfTI"),
        ("x.npy", b"\x80\x04", "pickle"),
        ("x.nc", b"<!DOCTYPE html>", "web page"),
        ("x.h5", b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        ("x.mp4", b"\0\0\0\x18ftyp", "video/mp4"),
    ],
)
def test_what_cannot_be_read_is_named(name, start, named, monkeypatch):
    monkeypatch.setitem(sys.modules, "cfgrib", None)
    Path(name).write_bytes(start + bytes(600))
    with pytest.raises(tnd.InputError, match=f"{name}.*{named}"):
        tnd.open_tensor(name)


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=VALUES, compression="gzip")


WRITERS = {
    "x.nc": FIELD.to_netcdf,
    "classic.nc": lambda path: FIELD.to_netcdf(path, format="NETCDF3_64BIT"),
    "x.h5": write_hdf5,
    "x.mat": lambda path: scipy.io.savemat(path, {"v": VALUES}, do_compression=True),
    "plain.mat": lambda path: scipy.io.savemat(path, {"v": VALUES}),
    "x.tif": lambda path: tifffile.imwrite(path, VALUES, compression="zlib", photometric="minisblack"),
    "x.npy": lambda path: np.save(path, VALUES),
    "x.npz": lambda path: np.savez_compressed(path, VALUES),
    "x.png": lambda path: Image.fromarray(np.uint8(VALUES[0] * 255)).save(path),
    "x.jpg": lambda path: Image.fromarray(np.uint8(VALUES[0] * 255)).save(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_cut_anywhere_or_without_its_header_is_refused(name):
    WRITERS[name](name)
    whole = Path(name).read_bytes()
    cuts = [whole[:size] for size in (0, 3, 9, 40, 130, len(whole) // 2, len(whole) * 9 // 10)]
    for number, content in enumerate([*cuts, whole[:8] + b"\xff" * 200 + whole[208:]]):
        Path(f"{number}{name}").write_bytes(content)
        with pytest.raises(tnd.InputError, match=f"{number}{name}"):
            tnd.open_tensor(f"{number}{name}").compute()
