"""Files and stores as their writers leave them."""

import asyncio
import json
import os
import pickle

import netCDF4
import numcodecs
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from zarr.codecs import (
    BloscCodec,
    BytesCodec,
    Crc32cCodec,
    GzipCodec,
    ShardingCodec,
    TransposeCodec,
    ZstdCodec,
)
from zarr.storage import LocalStore, WrapperStore

import tnd
from tests.support.stores import budget, counted, stored
from tnd.engine.tensors.cache import layout_of
from tnd.engine.tensors.writing import chunk_shape
from tnd.storage.arrays.file_arrays import VariableArray
from tnd.storage.arrays.labelled import default_dims
from tnd.storage.arrays.opened import OpenArray
from tnd.storage.arrays.readable import lazy_array

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Numcodecs codecs")
VALUES = np.arange(7 * 9 * 11, dtype=np.float32).reshape(7, 9, 11)
LAYOUTS = {
    "default": {},
    "raw": {"compressors": None},
    "checksum": {"compressors": ZstdCodec(checksum=True)},
    "blosc": {"compressors": BloscCodec()},
    "gzip": {"compressors": GzipCodec()},
    "big-endian": {"serializer": BytesCodec(endian="big")},
    "transposed": {"filters": [TransposeCodec(order=(2, 0, 1))]},
    "shards": {"shards": (6, 8, 10)},
    "raw shards": {"shards": (6, 8, 10), "compressors": None},
    "index first": {"shards": {"shape": (6, 8, 10), "index_location": "start"}},
    "transposed shards": {"shards": (6, 8, 10), "filters": [TransposeCodec(order=(1, 2, 0))]},
    "shards for zarr to decode": {
        "shards": {"shape": (6, 8, 10), "index_location": "start"},
        "compressors": [ZstdCodec(), zarr.codecs.CRC32()],
    },
    "crc": {"compressors": [ZstdCodec(), Crc32cCodec()]},
    "lz4": {"compressors": zarr.codecs.LZ4()},
    "delta": {"filters": [zarr.codecs.Delta(dtype="f4")]},
    "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
    "v2": {"zarr_format": 2},
    "v2 blosc": {"zarr_format": 2, "compressors": numcodecs.Blosc()},
    "v2 raw": {"zarr_format": 2, "compressors": None},
    "v2 zlib": {"zarr_format": 2, "compressors": numcodecs.Zlib()},
    "v2 raw fortran": {"zarr_format": 2, "order": "F", "compressors": None},
    "v2 fortran": {"zarr_format": 2, "order": "F"},
    "v2 filter": {"zarr_format": 2, "filters": [numcodecs.Delta("f4")]},
}


@pytest.fixture(scope="module", params=LAYOUTS)
def any_layout(request, tmp_path_factory):
    return stored(tmp_path_factory.mktemp("layout"), VALUES, (3, 4, 5), **LAYOUTS[request.param])


@given(index=basic_indices(VALUES.shape, allow_newaxis=True))
def test_any_selection_of_any_layout(any_layout, index):
    assert any_layout.dims == ("dim_0", "dim_1", "dim_2")
    np.testing.assert_array_equal(any_layout.data[index].compute(), VALUES[index], strict=True)


@given(rows=st.lists(st.integers(-7, 6), min_size=1, max_size=5))
def test_lists_of_indices(any_layout, rows):
    np.testing.assert_array_equal(any_layout[rows, 2, ::-2], VALUES[rows, 2, ::-2])


@pytest.mark.parametrize("layout", ["default", "raw", "big-endian", "transposed", "v2 raw fortran"])
def test_parts_of_chunks_that_are_decoded_in_pieces(tmp_path, layout):
    values = np.random.default_rng(0).random((50, 130, 90))
    x = stored(tmp_path, values, (33, 120, 70), **LAYOUTS[layout])
    np.testing.assert_array_equal(x, values)
    np.testing.assert_array_equal(x[20:40, 7:125, 60:].values, values[20:40, 7:125, 60:])


@pytest.mark.parametrize(
    "settings", [{"compressors": None}, {"shards": (200, 150, 100)}], ids=["raw", "shard"]
)
def test_a_giant_chunk_is_split_where_its_format_allows(tmp_path, settings):
    values = np.random.default_rng(0).random((200, 150, 100))
    x = stored(tmp_path, values, (settings.get("shards") and (20, 50, 50)) or values.shape, **settings)
    with budget(values.nbytes / 2):
        assert tnd.tt(x, rank=1).info.relative_error == pytest.approx(0.5, rel=0.01)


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
pytestmark = [pytestmark, pytest.mark.filterwarnings("ignore:The data type")]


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


@pytest.mark.parametrize("steps", [2, 4])
def test_integers_that_netcdf_never_wrote_are_missing(tmp_path, steps):
    with netCDF4.Dataset(tmp_path / "x.nc", "w") as file:
        file.createDimension("time"), file.createDimension("x", 2)
        file.createVariable("time", "i4", "time")[:] = range(4)
        file.createVariable("v", "u2", ("time", "x"))[:steps] = [[1, 65535 if steps == 4 else 2]] * steps
    expected = [[1, 65535]] * 4 if steps == 4 else [[1, 2]] * 2 + [[np.nan] * 2] * 2
    np.testing.assert_array_equal(tnd.open_tensor(tmp_path / "x.nc"), expected)


def test_a_server_that_ignores_ranges_is_not_believed(tmp_path):
    class Whole(WrapperStore):
        async def get(self, key, prototype, byte_range=None):
            return await self._store.get(key, prototype)

    stored(tmp_path, VALUES, (3, 4, 5), **LAYOUTS["index first"])
    with pytest.raises(tnd.TndError, match="cannot send a part"):
        tnd.open_tensor(Whole(LocalStore(tmp_path, read_only=True))).compute()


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


def test_absent_chunks_of_other_stores_are_counted(tmp_path, cli):
    stored(tmp_path / "x.zarr", VALUES, (3, 4, 5))
    (tmp_path / "x.zarr/c/1/1/1").unlink()
    assert cli("info", tmp_path / "x.zarr")["absent_chunks"] == 1
    assert cli("svd", tmp_path / "x.zarr", "--rank", 1, "-o", tmp_path / "m.zarr")["absent_chunks"] == 1
    assert tnd.open_tensor(tmp_path / "x.zarr")[4, 5, 6] == 0


def test_tnds_own_stores_hold_every_chunk_and_miss_none_silently(tmp_path):
    x = tnd.ingest(np.zeros((4, 4)), tmp_path / "x.zarr", chunks=(2, 2))
    (tmp_path / "x.zarr/values/c/1/1").unlink()
    with pytest.raises(tnd.InputError, match="missing"):
        x.compute()
    with pytest.raises(tnd.InputError, match="missing"):
        tnd.open_tensor(tmp_path / "x.zarr")


def first_chunk(store):
    return min(file for file in store.rglob("*") if file.is_file() and file.name[-1].isdigit())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_damaged_chunk_is_an_error(tmp_path, layout, refused):
    x = stored(tmp_path / "x", VALUES, (3, 4, 5), **LAYOUTS[layout])
    stored(tmp_path / "other", VALUES, (2, 4, 5), **LAYOUTS[layout])
    chunk = first_chunk(tmp_path / "x")
    good, foreign = chunk.read_bytes(), first_chunk(tmp_path / "other").read_bytes()
    for content in (good[:-9], good[: len(good) // 2], b"", b"<html>404</html>", foreign):
        chunk.write_bytes(content)
        with pytest.raises(tnd.InputError, match="damaged chunk"):
            x.compute()
    assert "x has a damaged chunk in [0:7" in refused(
        "svd", tmp_path / "x", "--rank", 1, "-o", tmp_path / "m"
    )


@pytest.mark.parametrize("remote", [False, True])
def test_a_damaged_shard_whose_index_has_no_checksum_is_an_error(tmp_path, remote):
    shards = ShardingCodec(chunk_shape=(3, 4, 5), index_codecs=[BytesCodec()])
    stored(tmp_path, VALUES, (6, 8, 10), serializer=shards, compressors=None)
    x = tnd.open_tensor(WrapperStore(LocalStore(tmp_path, read_only=True)) if remote else tmp_path)
    good = first_chunk(tmp_path).read_bytes()
    for content in (good[:-3], good[:-200], good + bytes(16)):
        first_chunk(tmp_path).write_bytes(content)
        with pytest.raises(tnd.InputError, match="damaged chunk"):
            x[:3, :4, :5].compute()


def test_a_slice_of_a_damaged_chunk_is_an_error_too(tmp_path):
    x = tnd.ingest(np.random.default_rng(0).random((600, 600)), tmp_path / "x.zarr")
    contents = bytearray((chunk := tmp_path / "x.zarr/values/c/0/0").read_bytes())
    contents[5000] ^= 1
    chunk.write_bytes(contents)
    with pytest.raises(tnd.InputError, match="damaged chunk"):
        x[:2].compute()


@pytest.mark.parametrize("layout", ["shards", "index first"])
def test_absent_shards_and_absent_chunks_in_shards_hold_the_fill_value(tmp_path, layout):
    values = VALUES.copy()
    values[:3, :4] = values[6:] = 7
    stored(tmp_path, values, (3, 4, 5), fill_value=7, **LAYOUTS[layout])
    for place in (tmp_path, WrapperStore(LocalStore(tmp_path, read_only=True))):
        np.testing.assert_array_equal(tnd.open_tensor(place), values)


def test_requests_overlap_and_the_chunks_of_a_shard_share_one(tmp_path):
    class Slow(WrapperStore):
        async def get(self, key, prototype, byte_range=None):
            waiting.append(key)
            depths.append(len(waiting))
            await asyncio.sleep(0.05)
            waiting.remove(key)
            return await self._store.get(key, prototype, byte_range)

    stored(tmp_path, VALUES, (1, 3, 11), shards=(1, 9, 11))
    waiting, depths = [], []
    x = tnd.open_tensor(Slow(LocalStore(tmp_path, read_only=True)))
    depths.clear()
    np.testing.assert_array_equal(x, VALUES)
    assert len(depths) == 2 * 7  # an index and the values of each shard
    assert max(depths) > 3


@pytest.mark.parametrize("name", ["x", "time"])
@pytest.mark.parametrize("text", [{}, {"dtype": "|O", "fill_value": None, "filters": [{"id": "vlen-utf8"}]}])
def test_a_pickle_in_zarr_is_never_loaded(tmp_path, name, text, monkeypatch):
    monkeypatch.setattr("numcodecs.pickles.ALLOW_UNSAFE_PICKLE_DECODE", True, raising=False)

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    store = tmp_path / "x.zarr"
    xr.DataArray(VALUES[0], {"time": range(9)}, ("time", "y"), "x").to_zarr(store, zarr_format=2)
    described = json.loads((store / name / ".zarray").read_text())
    (store / name / ".zarray").write_text(json.dumps(described | text | {"compressor": {"id": "pickle"}}))
    first_chunk(store / name).write_bytes(pickle.dumps(Trap()))
    with pytest.raises(tnd.InputError, match=r"'pickle'|pickled"):
        tnd.open_tensor(store).compute()
    assert not (tmp_path / "sprung").exists()


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    x = stored(tmp_path, np.random.default_rng(0).random((40, 40)), (40, 40), **LAYOUTS["checksum"])
    contents = bytearray((tmp_path / "c/0/0").read_bytes())
    contents[len(contents) // 2] ^= 1
    (tmp_path / "c/0/0").write_bytes(contents)
    with pytest.raises(tnd.InputError, match="damaged chunk"):
        tnd.svd(x, rank=1)


@each_format
def test_ingest_keeps_values_and_labels(tmp_path, kind):
    write(climate().to_dataset(), tmp_path / "data", kind)
    x = tnd.ingest(tmp_path / "data", tmp_path / "x.zarr", chunks={"time": 2})
    xr.testing.assert_identical(x.compute(), climate())
    assert zarr.open_array(tmp_path / "x.zarr/t2m").chunks == (2, 9, 11)
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "x.zarr")["t2m"], climate())


def test_ingest_merges_small_chunks_and_reads_each_once(tmp_path):
    values = np.random.default_rng(0).random((600, 64, 64))
    x, reads = counted(tmp_path / "slices", values, (1, 64, 64))
    copy = tnd.ingest(x, tmp_path / "x.zarr")
    assert set(reads.values()) == {1}
    assert zarr.open_array(tmp_path / "x.zarr/values").chunks == (300, 64, 64)
    np.testing.assert_array_equal(copy, values)


@pytest.mark.parametrize("shape", [(3,) * 14 + (2,) * 6, (330, 320, 310), (26,) * 6, (10**7, 100)])
def test_default_chunks_need_little_padding(shape):
    x = xr.Variable(default_dims(len(shape)), np.broadcast_to(np.float32(1), shape))
    lazy = lazy_array(VariableArray(x, None))
    for data in (x.data, OpenArray.of(lazy).data, 2 * lazy):
        chunk = chunk_shape(layout_of(data), list(x.dims), None)
        assert np.prod(np.ceil(np.divide(shape, chunk)) * chunk) < 1.15 * x.size
        assert 2**22 < 4 * np.prod(chunk) <= 2**25


@pytest.mark.parametrize("cluster", [False, True])
def test_ingest_turns_slices_into_pencils(tmp_path, cluster, request):
    values = np.random.default_rng(0).random((200, 64, 64))
    x = stored(tmp_path / "slices", values, (10, 64, 64))
    if cluster:
        request.getfixturevalue("client")
    with budget(values.nbytes):
        np.testing.assert_array_equal(tnd.ingest(x, tmp_path / "x.zarr", chunks=(200, 7, 7)), values)
