"""Real zarr stores for tests, and the fits to try on them."""

from collections import Counter
from functools import partial

import dask
import numpy as np
import zarr
from zarr.storage import LocalStore, WrapperStore

import tnd

FITS = {
    "svd": tnd.svd,
    "hooi": tnd.tucker,
    "hosvd": partial(tnd.tucker, method="hosvd"),
    "sthosvd": partial(tnd.tucker, method="sthosvd"),
    "hooi-sweeps": partial(tnd.tucker, method="hooi-sweeps"),
    "tt": tnd.tt,
    "cp": tnd.cp,
    "als": partial(tnd.cp, method="als"),
}


def budget(size):
    """Two threads share this memory, however many cores there are."""
    return dask.config.set({"tnd.memory": size if isinstance(size, str) else int(size), "num_workers": 2})


def stored(path, values, chunks, **settings):
    """The values, written as a zarr array and opened again."""
    zarr.create_array(path, data=values, chunks=chunks, **settings)
    return tnd.open_tensor(path)


class CountingStore(WrapperStore):
    """Counts the reads of each chunk."""

    def __init__(self, store, reads=None):
        super().__init__(store)
        self.reads = Counter() if reads is None else reads

    def _with_store(self, store):
        return type(self)(store, self.reads)

    async def get(self, key, prototype, byte_range=None):
        if key.startswith("c/"):
            self.reads[key] += 1
        return await self._store.get(key, prototype, byte_range)


def counted(path, values, chunks):
    """The opened tensor, and how often each of its chunks has been fetched."""
    zarr.create_array(path, data=values, chunks=chunks)
    store = CountingStore(LocalStore(path, read_only=True))
    return tnd.open_tensor(store), store.reads


def assert_same_parts(first, second, tolerance):
    for a, b in zip(first.parts, second.parts, strict=True):
        np.testing.assert_allclose(
            a.array, b.array, rtol=0, atol=tolerance * np.abs(np.asarray(a.array)).max()
        )
