"""The chunks of zarr arrays in every layout: whole, absent and damaged."""

import asyncio
import json
import os
import pickle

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
from tests.support.stores import budget, stored

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore:Numcodecs codecs", "ignore:The data type"
)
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


def test_a_server_that_ignores_ranges_is_not_believed(tmp_path):
    class Whole(WrapperStore):
        async def get(self, key, prototype, byte_range=None):
            return await self._store.get(key, prototype)

    stored(tmp_path, VALUES, (3, 4, 5), **LAYOUTS["index first"])
    with pytest.raises(tnd.TndError, match="cannot send a part"):
        tnd.open_tensor(Whole(LocalStore(tmp_path, read_only=True))).compute()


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


def test_chunks_behind_a_linked_folder_are_not_absent(tmp_path, cli):
    zarr.create_array(tmp_path / "x.zarr", data=np.ones((4, 4)), chunks=(2, 2))
    (tmp_path / "x.zarr/c/1").rename(tmp_path / "elsewhere")
    (tmp_path / "x.zarr/c/1").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/0").unlink()
    assert cli("info", tmp_path / "x.zarr")["absent_chunks"] == 1


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    stored(tmp_path, np.random.default_rng(0).random((40, 40)), (40, 40), **LAYOUTS["checksum"])
    contents = bytearray((tmp_path / "c/0/0").read_bytes())
    contents[len(contents) // 2] ^= 1
    (tmp_path / "c/0/0").write_bytes(contents)
    with pytest.raises(tnd.InputError, match="damaged chunk"):
        tnd.svd(tnd.open_tensor(tmp_path), rank=1)
