"""tnd's own zarr stores: an xarray dataset, and a marker that is written last. See storage/README.md."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xarray as xr
import zarr
from zarr.abc.store import Store
from zarr.codecs import ZstdCodec
from zarr.storage import LocalStore

from tnd.errors import InputError, TndError
from tnd.kernels.boxes import Shape
from tnd.storage.arrays.readable import lazy_array
from tnd.storage.arrays.zarr_array import ZarrArray
from tnd.storage.files.locations import Location
from tnd.storage.files.url_store import zarr_store
from tnd.storage.output import encoding, replacement

#: A result has the oldest version that describes it, so that older releases open it. All can be read.
FIRST_VERSION, FORMAT_VERSION = 1, 2
MARKER = "tnd"
#: Without the checksum, a flipped bit in a chunk of measurements would read as another number.
COMPRESSORS = (ZstdCodec(checksum=True),)


def write(
    path: Location,
    dataset: xr.Dataset,
    kind: str,
    record: dict[str, Any],
    chunks: dict[str, Shape] | None = None,
    fill: Callable[[zarr.Group], None] | None = None,
) -> None:
    """Write a new store. With `fill`, the variables named in `chunks` are left for it to write."""
    plain, notes = encoding.encode(dataset)
    left = dict(chunks or {}) if fill else {}
    written = plain.drop_vars(left)
    settings = {name: {"_FillValue": None, "compressors": COMPRESSORS} for name in written.variables}
    store = _store(path)
    with warnings.catch_warnings(), zarr.config.set({"array.write_empty_chunks": True}):
        # Without consolidated metadata plain xarray warns; with it, zarr does.
        warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
        # Until the real marker replaces this one, the store does not pass for someone else's zarr.
        written.assign_attrs({**dataset.attrs, MARKER: "unfinished"}).to_zarr(
            store, mode="w-", zarr_format=3, consolidated=False, write_empty_chunks=True, encoding=settings
        )
        group = zarr.open_group(store, mode="r+")
        for name, shape in left.items():
            variable = plain.variables[name]
            group.create_array(
                name,
                shape=variable.shape,
                dtype=variable.dtype,
                chunks=shape,
                compressors=COMPRESSORS,
                dimension_names=[str(dim) for dim in variable.dims],
                attributes=variable.attrs,
            )
        if fill:
            fill(group)
        marker: dict[str, Any] = {"format_version": FIRST_VERSION, "kind": kind, "labels": notes}
        group.attrs[MARKER] = {**marker, **encoding.to_json(record)}
        zarr.consolidate_metadata(store)


def _store(location: Location, complete: bool = False) -> Any:
    # xarray turns a path into text, which zarr takes for a chain of URLs if it holds ::.
    return LocalStore(location) if isinstance(location, Path) else zarr_store(location, complete=complete)


def _latest_store(location: Location | Store) -> Any:
    if isinstance(location, Store):
        return location
    return _store(replacement.latest_complete(location), complete=True)


def marker(location: Location | Store) -> dict[str, Any] | None:
    """The marker of a finished store of tnd's, or None for anything else."""
    try:
        group = zarr.open_group(_latest_store(location), mode="r", zarr_format=3, use_consolidated=False)
    except TndError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    found = group.attrs.get(MARKER)
    return found if isinstance(found, dict) and {"format_version", "kind"} <= found.keys() else None


@contextmanager
def naming_damage(location: object) -> Iterator[None]:
    """Turn the errors that a damaged store of tnd's causes into an `InputError` that names it."""
    try:
        yield
    except TndError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{location} is damaged: {cause}") from error


def read(location: Location | Store, kind: str | None) -> tuple[xr.Dataset, dict[str, Any]]:
    """The lazy dataset and the record of a finished store, which must be of `kind` if that is given."""
    store = _latest_store(location)
    found = marker(store)
    if found is None:
        if not isinstance(location, Store) and not location.exists():
            raise InputError(f"{location} does not exist")
        raise InputError(
            f"{location} is not a {kind or 'result'} saved by tnd, or its saving did not finish, or its "
            "zarr.json is damaged"
        )
    with naming_damage(location):
        if found["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{location} has format version {found['format_version']}, and this tnd reads up to "
                f"{FORMAT_VERSION}; upgrade tnd"
            )
        if kind is not None and found["kind"] != kind:
            raise InputError(f"{location} holds a {found['kind']}, not a {kind}")
        if found["kind"] == "model" and not isinstance(found["model"], str):
            raise TypeError("its type of model is no name")
        # xarray warns as it falls back on cftime for distant dates, which is what was saved.
        with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
            dataset = encoding.decode(_stored(store, str(location), found["labels"]), found["labels"])
        return dataset, encoding.from_json({key: value for key, value in found.items() if key != "labels"})


def _stored(store: Any, path: str, notes: dict[str, Any]) -> xr.Dataset:
    consolidated = isinstance(store, Store) and not store.supports_listing
    arrays = dict(zarr.open_group(store, mode="r", zarr_format=3, use_consolidated=consolidated).arrays())
    readers = {name: ZarrArray(array, path, complete=True) for name, array in arrays.items()}
    for name in notes["variables"]:
        if name not in readers or readers[name].absent_chunks():
            raise InputError(f"{path} is damaged: chunks of {name!r} are missing")
    stored = xr.open_zarr(store, consolidated=consolidated, zarr_format=3, mask_and_scale=False)
    # These may be read much later, and zarr would then fail in its own words, or fill in a lost chunk.
    for name in notes["variables"].keys() - notes["coords"]:
        if readers[name].coding is not None and readers[name].dtype == stored[name].dtype:
            stored.variables[name].data = lazy_array(readers[name], readers[name].chunks)
    return stored
