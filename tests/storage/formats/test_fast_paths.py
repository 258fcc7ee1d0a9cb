"""Where tnd reads bytes past a format's library, it gets that library's values for any layout."""

import ctypes
import tempfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st

import tnd
from tnd.storage.arrays.file_arrays import RawArray
from tnd.storage.arrays.readable import readable_of
from tnd.storage.formats.hdf5_file import Hdf5Chunks

many = settings(max_examples=150)
shapes = st.lists(st.integers(1, 7), min_size=2, max_size=4).map(tuple)


def numbers(shape, dtype):
    return np.random.default_rng(0).integers(1, 120, shape).astype(dtype)


def boxes(shape):
    ends = (st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True) for size in shape)
    return st.tuples(*(pair.map(lambda pair: slice(*sorted(pair))) for pair in ends))


def assert_reads_as(path, expected, draw):
    x = tnd.open_tensor(path)
    np.testing.assert_array_equal(x.values, expected)
    box = draw(boxes(expected.shape))
    np.testing.assert_array_equal(readable_of(x).read(box), expected[box])


@many
@given(data=st.data(), shape=shapes)
def test_hdf5(data, shape):
    def choose(*choices):
        return data.draw(st.sampled_from(choices))

    dtype = choose("u1", "<i2", ">i4", "<f2", "<f4", ">f8", "<u8")
    layout = {"fillvalue": choose(None, 7)}
    if choose(True, True, True, False):
        layout |= {
            "chunks": tuple(data.draw(st.integers(1, size)) for size in shape),
            "maxshape": tuple(choose(size, size, None, size + 5) for size in shape),
            "compression": choose(None, "gzip", "gzip", "lzf"),
            "shuffle": choose(False, True),
            "fletcher32": choose(False, False, False, True),
        }
    file_layout = {"libver": choose("latest", "earliest", "v110"), "userblock_size": choose(0, 0, 0, 512)}
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(path := Path(folder, "x.h5"), "w", **file_layout) as file:
            dataset = file.create_dataset("x", shape, dtype, **layout)
            written = choose((), data.draw(boxes(shape)))
            dataset[written] = numbers(shape, dtype)[written]
            if dataset.chunks:
                dataset.resize(
                    [
                        choose(size, 1, limit or size + 3)
                        for size, limit in zip(shape, dataset.maxshape, strict=True)
                    ]
                )
        with h5py.File(path) as file:
            expected = file["x"][()]
        assert_reads_as(path, expected, data.draw)


@pytest.mark.parametrize("unlimited", range(3))
def test_hdf5_of_the_latest_version_with_one_unlimited_dim(unlimited):
    values = numbers((6, 8, 10), "f4")
    limits = [None if mode == unlimited else size for mode, size in enumerate(values.shape)]
    with h5py.File("x.h5", "w", libver="latest") as file:
        file.create_dataset("x", data=values, chunks=(2, 2, 5), maxshape=limits)
        file["plain"] = values
    x = tnd.open_tensor("x.h5", "x")
    np.testing.assert_array_equal(x, values)
    assert isinstance(readable_of(x), Hdf5Chunks) == (unlimited == 0)
    assert isinstance(readable_of(tnd.open_tensor("x.h5", "plain")), RawArray)


def test_hdf5_whose_chunks_at_the_edges_are_not_filtered():
    values = numbers((5, 7), "f4")
    layout = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    layout.set_chunk((4, 4))
    # h5py has no call for it.
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(layout.id), 2) == 0
    layout.set_deflate(4)
    with h5py.File("x.h5", "w", libver="latest") as file:
        space = h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_FLOAT, space, layout))[...] = values
    np.testing.assert_array_equal(tnd.open_tensor("x.h5"), values)


@settings(max_examples=60)
@given(data=st.data(), shape=shapes)
def test_netcdf(data, shape):
    def choose(*choices):
        return data.draw(st.sampled_from(choices))

    dtype = np.dtype(choose("i2", "i4", "u4", "i8", "f4", "f8"))
    layout = {"zlib": choose(False, True), "shuffle": choose(False, True), "fill_value": choose(None, 121)}
    if choose(True, False):
        layout["chunksizes"] = [data.draw(st.integers(1, size)) for size in shape]
    with tempfile.TemporaryDirectory() as folder:
        with netCDF4.Dataset(path := Path(folder, "x.nc"), "w") as file:
            dims = [
                file.createDimension(f"d{m}", choose(size, size, None)).name for m, size in enumerate(shape)
            ]
            written = choose(tuple(map(slice, shape)), data.draw(boxes(shape)))
            values = np.ma.masked_less(numbers(shape, dtype), 20)
            file.createVariable("x", dtype, dims, **layout)[written] = values[written]
        with netCDF4.Dataset(path) as file:
            expected = file["x"][:].astype(float).filled(np.nan)
        assert_reads_as(path, expected, data.draw)


@many
@given(data=st.data())
def test_tiff(data):
    def choose(*choices):
        return data.draw(st.sampled_from(choices))

    dtype = np.dtype(choose("u1", "u2", "i2", "i4", "f2", "f4", "f8", "c8", "?"))
    planar = None if dtype.kind == "b" else choose(None, None, "contig", "separate")
    plane, depth = (choose(1, 16, 21, 32), choose(2, 16, 35)), choose((), (), (3,))
    samples = {None: (*depth, *plane), "contig": (*depth, *plane, 3), "separate": (3, *depth, *plane)}
    shape = (*choose((), (1,), (3,), (2, 2)), *samples[planar])
    layout = {
        "photometric": choose("minisblack", "rgb") if planar else "minisblack",
        "planarconfig": planar,
        "volumetric": bool(depth),
        "byteorder": choose("<", ">"),
        "bigtiff": choose(False, True),
        "compression": choose(None, None, "zlib", "lzw", "zstd", "packbits"),
        "metadata": choose({}, None),
    }
    if layout["compression"] in ("zlib", "lzw", "zstd") and dtype.kind in "iuf":
        layout["predictor"] = choose(False, True)
    if choose(False, True):
        layout["tile"] = (*(choose(1, 2) for _ in depth), 16, choose(16, 32))
    else:
        layout["rowsperstrip"] = choose(None, 1, 5)
    with tempfile.TemporaryDirectory() as folder:
        values = numbers(shape, "u1") % 2 > 0 if dtype.kind == "b" else numbers(shape, dtype)
        tifffile.imwrite(path := Path(folder, "x.tif"), values, **layout)
        assert_reads_as(path, tifffile.imread(path), data.draw)
