"""MATLAB's files. Before version 7.3, SciPy reads them; from then on they are HDF5 with conventions."""

import io
import math
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

import numpy as np
import xarray as xr

from tnd.budget import memory_budget
from tnd.errors import InputError, MemoryBudgetError, as_input_error, unknown_name
from tnd.kernels.boxes import Box, Shape, extent
from tnd.storage.arrays.file_arrays import loaded_whole
from tnd.storage.arrays.labelled import check_values, default_dims, labelled, only_array
from tnd.storage.arrays.readable import Readable, copy_into
from tnd.storage.files.locations import Location

_INTEGERS = {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}
#: NumPy's type for each class of numbers.
NUMBERS = {"double": "float64", "single": "float32", "logical": "bool", **_INTEGERS}
#: The types that a file's elements can have: numbers, an array, compressed data, and text.
_ARRAY, _COMPRESSED, _ELEMENTS = 14, 15, {*range(1, 8), 9, *range(12, 19)}


def order_of(shape: Shape) -> int:
    """To MATLAB, a vector and a number are matrices too."""
    return sum(size > 1 for size in shape)


def class_of(item: Any) -> str | None:
    """Of a dataset or a group in a file of version 7.3. None where MATLAB did not write it."""
    if (name := item.attrs.get("MATLAB_class")) is None:
        return None
    special = next((word for word in ("empty", "sparse") if f"MATLAB_{word}" in item.attrs), None)
    return special or (name.decode() if isinstance(name, bytes) else str(name))


class Reversed(Readable):
    """MATLAB's arrays run along their first dim, so HDF5 holds their transpose."""

    def __init__(self, stored: Readable) -> None:
        self._stored, self.path, self.paths = stored, stored.path, stored.paths
        self.shape, self.dtype = stored.shape[::-1], stored.dtype
        self.units = tuple(unit[::-1] for unit in stored.units)

    def read(self, box: Box) -> np.ndarray:
        out = np.empty(extent(box), self.dtype)
        copy_into(out, self._stored.read(box[::-1]).T)
        return out

    def storage(self) -> dict[str, Any]:
        facts = self._stored.storage()
        return facts | {"chunks": facts["chunks"][::-1]} if facts else facts


@contextmanager
def _opened(path: Location) -> Iterator[IO[bytes]]:
    # SciPy reports damage by whatever error it leads to.
    with as_input_error(f"cannot read {path} as a MATLAB file", Exception), path.open("rb") as file:
        yield file


def _check_elements(file: IO[bytes]) -> None:
    """SciPy crashes on an element of an unknown type. Compressed ones are left to their checksums."""
    file.seek(0)
    header = file.read(128)
    if 0 in header[:4]:  # version 4 has no elements
        return
    order = "<" if header.endswith(b"IM") else ">"
    while len(tag := file.read(8)) == 8:
        kind, size = struct.unpack(f"{order}II", tag)
        if kind & 0xFFFF not in _ELEMENTS:
            raise ValueError(f"it is damaged at byte {file.tell() - 8}")
        # An array's elements follow at once, and a small element lies in its tag.
        if kind != _ARRAY and kind <= 0xFFFF:
            file.seek(size if kind == _COMPRESSED else size + -size % 8, io.SEEK_CUR)


def _load(path: Location, name: str, kind: str) -> np.ndarray:
    """A variable of the class `kind`, or the field of a struct that a name such as `scan/counts` gives."""
    from scipy.io import loadmat
    from scipy.sparse import issparse

    variable, *fields = name.split("/")

    def load(as_declared: bool) -> Any:
        with _opened(path) as file:
            value = loadmat(file, variable_names=[variable], mat_dtype=as_declared)[variable]
        for field in fields:
            if field not in (known := _fields(value)):
                raise unknown_name("field", field, known)
            value = value[field].item()
        return value

    value = load(as_declared=False)
    if issparse(value):
        _require_room(path, name, value.shape, value.dtype)
        value = value.toarray()
    elif fields and getattr(value, "dtype", np.dtype(object)).kind in "iu":
        # Whole doubles are stored as small integers. To restore those, SciPy would drop imaginary parts.
        with warnings.catch_warnings(action="ignore", category=np.exceptions.ComplexWarning):
            value = load(as_declared=True)
    if known := _fields(value):
        choice = ", ".join(f"{name}/{field}" for field in known)
        raise InputError(f"{name} in {path} is a struct; choose one of {choice} with variable")
    value = np.asarray(value)
    check_values(value.shape, value.dtype, default_dims(value.ndim), f"{name} in {path}")
    dtype = np.dtype(NUMBERS.get(kind, value.dtype))
    return value.astype(np.promote_types(dtype, "c8") if value.dtype.kind == "c" else dtype, copy=False)


def _fields(value: Any) -> tuple[str, ...]:
    return (value.dtype.names or ()) if isinstance(value, np.ndarray) and value.size == 1 else ()


def _require_room(path: Location, name: str, shape: Shape, dtype: Any) -> None:
    if (nbytes := math.prod(shape) * np.dtype(dtype).itemsize) > memory_budget():
        raise MemoryBudgetError(
            f"{name} in {path} can only be loaded whole, and its {nbytes / 2**20:,.0f} MiB are over the "
            "memory budget; raise that, or save it from MATLAB as a full array with -v7.3"
        )


def open_mat(path: Location, variable: str | None, dims: Sequence[str] | None) -> xr.DataArray:
    """A vector with the name of one of `dims` is its coordinate."""
    from scipy.io import whosmat

    with _opened(path) as file:
        listed = {name: (shape, kind) for name, shape, kind in whosmat(file) if not name.startswith("__")}
        _check_elements(file)
    orders = {name: order_of(shape) for name, (shape, kind) in listed.items() if kind in (*NUMBERS, "sparse")}
    if variable is None:
        structs = {name: 2 for name, (_, kind) in listed.items() if kind in ("struct", "object")}
        variable = only_array(orders if max(orders.values(), default=0) > 1 else orders | structs, None, path)
    shape, kind = listed[only_array(dict.fromkeys(listed, 2), variable.partition("/")[0], path)]
    if kind in NUMBERS:
        _require_room(path, variable, shape, NUMBERS[kind])
    values = loaded_whole(path, partial(_load, path, variable, kind))
    names = dims if dims and len(dims) == values.ndim else default_dims(values.ndim)
    vectors = [dim for dim in names if dim != variable and orders.get(dim) == 1]
    raw = xr.Dataset({dim: (dim, _load(path, dim, listed[dim][1]).ravel()) for dim in vectors})
    return labelled(values, names, variable.rpartition("/")[2], raw=raw)
