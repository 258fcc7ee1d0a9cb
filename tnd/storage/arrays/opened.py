"""A tensor's values as the engine takes them, and where they come from."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import dask
import dask.array as da
import numpy as np
import zarr

from tnd.errors import InputError, MemoryBudgetError
from tnd.redaction import without_secrets
from tnd.storage.arrays.readable import Readable, constants_behind, readables_behind
from tnd.storage.files.changes import InputStamp, glance, watch

Data = np.ndarray | Readable | da.Array


@dataclass(frozen=True)
class OpenArray:
    values: np.ndarray | da.Array
    #: Every store that the values draw on, by the name of the dask array in front of it.
    stores: dict[str, Readable] = field(default_factory=dict)
    #: The files and stores that are read, as far as they are known.
    paths: tuple[str, ...] = ()
    stamps: tuple[InputStamp, ...] = ()

    @classmethod
    def of(cls, x: Any) -> Self:
        """From an array of xarray, dask or NumPy."""
        watch(stamps := stamps_behind(x))
        return cls(x.data if hasattr(x, "dims") else x, readables_behind(x), paths_behind(x), stamps)

    @property
    def name(self) -> str | None:
        """That of the dask array, by which checkpoints know it."""
        return self.values.name if isinstance(self.values, da.Array) else None

    @property
    def data(self) -> Data:
        """The store itself, where the dask array does nothing but read it; otherwise the values."""
        return self.stores.get(self.name or "", self.values)


def paths_behind(x: Any) -> tuple[str, ...]:
    paths: list[Any] = [path for readable in readables_behind(x).values() for path in _whole_paths(readable)]
    paths.append(getattr(x, "encoding", {}).get("source"))
    return tuple(dict.fromkeys(without_secrets(str(path)) for path in paths if path))


def _whole_paths(readable: Readable) -> list[str]:
    """Its paths, with each store that was opened in place of the folder of its one array."""
    opened = set(readable.provenance.files) if readable.provenance else set()

    def whole(path: str) -> str:
        store = path
        while store and store not in opened:
            store = store.rpartition("/")[0]
        return store or path

    return [*map(whole, readable.paths)]


def stamps_behind(x: Any) -> tuple[InputStamp, ...]:
    """The stamps of all that a lazy array reads. What xarray or dask opened on a disk is stamped now."""
    constants = list(constants_behind(x))
    stamps = [each for readable in readables_behind(x).values() for each in readable.stamps]
    stamps += [node for node in constants if isinstance(node, InputStamp)]
    if not stamps and constants:
        source = getattr(x, "encoding", {}).get("source") or ""
        places = [*filter(None, map(_zarr_folder, constants)), *[source] * Path(source).is_file()]
        stamps += [InputStamp(places)] if places else []
    return tuple(dict.fromkeys(stamps))


def _zarr_folder(node: Any) -> Path | None:
    while type(node).__module__.startswith("xarray."):  # its wrappers for lazy indexing and decoding
        node = getattr(node, "array", getattr(node, "_array", None))
    is_local = isinstance(node, zarr.Array) and isinstance(node.store, zarr.storage.LocalStore)
    return node.store.root / node.path if is_local else None


def checked(array: da.Array, stamps: Sequence[InputStamp]) -> da.Array:
    """For a lazy part of a model, which outlives its opening: no block comes from files that have changed."""
    if dask.config.get("array.query-planning", False):  # its arrays can be neither contracted nor reshaped
        raise MemoryBudgetError(
            "the model's long factor does not fit the memory budget, and cannot stay lazy under dask's "
            "array.query-planning; raise the budget, or turn that setting off"
        )
    if not stamps:
        return array
    # As tasks of their own, they reach a worker once, and `stamps_behind` finds them.
    shared = [dask.delayed(each, f"tnd-stamp-{uuid.uuid4().hex}", traverse=False) for each in stamps]
    return da.map_blocks(_checked_block, array, *shared, meta=np.empty((0,) * array.ndim, array.dtype))


def _checked_block(block: np.ndarray, *stamps: InputStamp) -> np.ndarray:
    try:
        glance(stamps)
    except InputError as error:
        raise InputError(f"the model's long factor is not in memory, and {error}") from None
    return block
