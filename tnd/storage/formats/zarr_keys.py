"""Finds the chunks of zarr 2 arrays that nest them in folders without saying so, as OME-Zarr 0.2 does."""

from dataclasses import replace
from typing import Any

import zarr

from tnd.storage.arrays.chunks.fetching import submit


def with_true_separator(array: zarr.Array, likely: str = ".") -> zarr.Array:
    """Under the wrong keys, every chunk would read as the fill value. `likely` holds if no chunk shows."""
    metadata: Any = array.metadata
    if metadata.zarr_format != 2 or metadata.dimension_separator != "." or array.ndim < 2:
        return array
    if (submit(_separator(array, likely)).result() or likely) == ".":
        return array
    return zarr.Array(zarr.AsyncArray(replace(metadata, dimension_separator="/"), array.store_path))


async def _separator(array: zarr.Array, likely: str) -> str | None:
    for separator in dict.fromkeys(f"{likely}./"):
        if await (array.store_path / separator.join("0" * array.ndim)).exists():
            return separator
    if array.store.supports_listing:
        async for name in array.store.list_dir(array.path):
            if name[0].isdecimal():
                return "/" if name.isdecimal() else "."
    return None
