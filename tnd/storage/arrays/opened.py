"""A tensor's values as the engine takes them, and where they come from."""

from dataclasses import dataclass, field
from typing import Any, Self

import dask.array as da
import numpy as np

from tnd.storage.arrays.readable import Readable, readables_behind

Data = np.ndarray | Readable | da.Array


@dataclass(frozen=True)
class OpenArray:
    values: np.ndarray | da.Array
    #: Every store that the values draw on, by the name of the dask array in front of it.
    stores: dict[str, Readable] = field(default_factory=dict)
    #: The files and stores that are read, as far as they are known.
    paths: tuple[str, ...] = ()

    @classmethod
    def of(cls, x: Any) -> Self:
        """From an array of xarray, dask or NumPy."""
        return cls(x.data if hasattr(x, "dims") else x, readables_behind(x), paths_behind(x))

    @property
    def name(self) -> str | None:
        """That of the dask array, by which checkpoints know it."""
        return self.values.name if isinstance(self.values, da.Array) else None

    @property
    def data(self) -> Data:
        """The store itself, where the dask array does nothing but read it; otherwise the values."""
        return self.stores.get(self.name or "", self.values)


def paths_behind(x: Any) -> tuple[str, ...]:
    paths: list[Any] = [path for readable in readables_behind(x).values() for path in readable.paths]
    paths.append(getattr(x, "encoding", {}).get("source"))
    return tuple(dict.fromkeys(str(path) for path in paths if path))
