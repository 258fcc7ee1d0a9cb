"""MATLAB's files give the arrays that MATLAB shows."""

import pickle
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

import tnd
from tnd.storage.arrays import file_arrays

VALUES = np.arange(2 * 5 * 3).reshape(2, 5, 3)
CLASSES = {"float64": "double", "float32": "single", "bool": "logical"}
SAMPLES = Path(scipy.io.matlab.__file__).parent / "tests/data"


def save_73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            if isinstance(values, str):
                stored, kind = np.array([[ord(letter) for letter in values]] * 2, "u2"), "char"
            else:
                stored, kind = np.atleast_2d(values), CLASSES.get(values.real.dtype.name, values.dtype.name)
            if stored.dtype.kind == "c":
                stored = stored.view([("real", stored.real.dtype), ("imag", stored.real.dtype)])
            stored = stored.astype("u1") if kind == "logical" else stored
            file.create_dataset(name, data=stored.T, compression="gzip").attrs["MATLAB_class"] = np.bytes_(
                kind
            )
        file["#refs#/a"] = np.ones((2, 2))
    with Path(path).open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")


def save_7(path, arrays):
    scipy.io.savemat(path, arrays, do_compression=True)


@pytest.mark.parametrize("save", [scipy.io.savemat, save_7, save_73])
@pytest.mark.parametrize("dtype", ["f8", "f4", "i1", "u2", "i8", "?", "c8", "c16"])
def test_each_numeric_type_in_each_version(save, dtype):
    values = (VALUES * (1 - 2j) if dtype[0] == "c" else VALUES).astype(dtype)
    save("x.mat", {"X": values, "nm": np.arange(5.0) + 400, "note": "text"})
    x = pickle.loads(pickle.dumps(tnd.open_tensor("x.mat", dim_names=["sample", "nm", "time"])))
    np.testing.assert_array_equal(x.values, values, strict=dtype != "?")
    np.testing.assert_array_equal(x.sel(nm=slice(401, 402)), values[:, 1:3])
    with pytest.raises(tnd.InputError, match="numbers"):
        tnd.open_tensor("x.mat", "note")


def test_structs_and_sparse_matrices():
    save_7("x.mat", {"scan": {"counts": VALUES, "inner": {"dark": VALUES[0] / 2}}})
    np.testing.assert_array_equal(tnd.open_tensor("x.mat", "scan/counts"), VALUES)
    np.testing.assert_array_equal(tnd.open_tensor("x.mat", "scan/inner/dark"), VALUES[0] / 2)
    with pytest.raises(tnd.InputError, match="one of scan/counts, scan/inner"):
        tnd.open_tensor("x.mat")
    save_7("x.mat", {"S": scipy.sparse.csc_array(VALUES[0] / 2)})
    np.testing.assert_array_equal(tnd.open_tensor("x.mat"), VALUES[0] / 2)


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="SciPy is installed without its test data")
def test_files_that_matlab_itself_wrote():
    expected = np.arange(1.0, 25).reshape(2, 3, 4, order="F")  # stored as bytes, as whole doubles are
    for version in ("6.1_SOL2", "7.4_GLNX86"):
        np.testing.assert_array_equal(
            tnd.open_tensor(SAMPLES / f"test3dmatrix_{version}.mat").values, expected, strict=True
        )
    angles = np.pi / 4 * np.arange(9)[None]
    for version in ("double_4.2c_SOL2", "hdf5_7.4_GLNX86"):
        np.testing.assert_allclose(tnd.open_tensor(SAMPLES / f"test{version}.mat"), angles, strict=True)


def test_an_element_of_an_unknown_type_is_refused():
    scipy.io.savemat("x.mat", {"X": np.ones((3, 3))})
    with Path("x.mat").open("r+b") as file:
        file.seek(176)  # the type of the values
        file.write(b"M")
    with pytest.raises(tnd.InputError, match="damaged at byte 176"):
        tnd.open_tensor("x.mat")


def test_a_large_array_is_unpacked_once_or_refused(monkeypatch):
    save_7("x.mat", {"X": VALUES})
    monkeypatch.setattr(file_arrays, "LARGEST_WHOLE", 100)
    x = tnd.open_tensor("x.mat")
    monkeypatch.setattr(scipy.io, "loadmat", None)
    np.testing.assert_array_equal(x, VALUES)
    monkeypatch.setattr("tnd.storage.formats.matlab.memory_budget", lambda: 100)
    with pytest.raises(tnd.InputError, match=r"over the memory budget.*-v7\.3"):
        tnd.open_tensor("x.mat")
