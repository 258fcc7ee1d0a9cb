"""Joins the tensors of many files along one dim, after checking that they belong together."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from tnd.errors import InputError
from tnd.kernels.boxes import Box
from tnd.storage.arrays.labelled import labelled, shown_label
from tnd.storage.arrays.readable import FillingReadable, Readable, readable_of

_NEW_DIM = "file"


class FileTensor(NamedTuple):
    file: str
    x: xr.DataArray


class JoinedArray(FillingReadable):
    """Parts end to end along `mode`. With `stacked`, that is a new first mode. Each part decodes itself."""

    def __init__(self, parts: Sequence[Readable], mode: int, stacked: bool) -> None:
        self._parts, self._mode, self._stacked = parts, mode, stacked
        self.path = parts[0].path
        self.paths = tuple(path for part in parts for path in part.paths)
        lead = (1,) * stacked
        shapes = [lead + part.shape for part in parts]
        self._starts = [0, *accumulate(shape[mode] for shape in shapes)]
        self.shape = _replaced(shapes[0], mode, self._starts[-1])
        self.dtype = np.result_type(*{part.dtype for part in parts})
        units = [lead + unit for unit in max(parts, key=lambda part: np.prod(part.units[-1])).units]
        # Blocks that span the other dims open the fewest files.
        self.units = (_replaced(self.shape, mode, min(units[0][mode], self.shape[mode])), *units)

    def read_into(self, box: Box, out: np.ndarray) -> None:
        side, starts = box[self._mode], self._starts
        for number in range(bisect_right(starts, side.start) - 1, bisect_left(starts, side.stop)):
            low, high = max(side.start, starts[number]), min(side.stop, starts[number + 1])
            target = out[(*[slice(None)] * self._mode, slice(low - side.start, high - side.start))]
            inner = _replaced(box, self._mode, slice(low - starts[number], high - starts[number]))
            target = target[0, ...] if self._stacked else target
            part = self._parts[number]
            if part.dtype == target.dtype:
                part.read_into(inner[self._stacked :], target)
            else:
                target[...] = part.read(inner[self._stacked :])

    def storage(self) -> dict[str, Any]:
        absent = sum(part.absent_chunks() for part in self._parts)
        return {"files": len(self._parts), "absent_chunks": absent or None}


def _replaced(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def join(pieces: list[FileTensor], dim: Hashable | None) -> xr.DataArray:
    """One lazy tensor of all files, along `dim`, or else along the dim that their labels suggest."""
    if dim is not None and any(dim in x.dims for _, x in pieces):
        pieces = [piece if dim in piece.x.dims else _as_one_step(piece, pieces, dim) for piece in pieces]
    for piece in pieces[1:]:
        _require_same_quantity(pieces[0], piece)
    dim = dim or _joining_dim(pieces)
    for piece in pieces[1:]:
        _require_same_grid(pieces[0], piece, dim)
    pieces = _in_order(pieces, dim)
    first = pieces[0].x
    stacked = dim not in first.dims
    dims = (dim, *first.dims) if stacked else first.dims
    values = JoinedArray([readable_of(piece.x) for piece in pieces], dims.index(dim), stacked)
    attrs = {k: v for k, v in first.attrs.items() if all(_same(v, p.x.attrs.get(k)) for p in pieces)}
    x = labelled(values, dims, first.name, attrs)  # type: ignore[arg-type]
    return x.assign_coords(_coordinates(pieces, dim))


def _as_one_step(piece: FileTensor, pieces: list[FileTensor], dim: Hashable) -> FileTensor:
    """A file of one step, such as the last page of a recording, may lack the dim that the others have."""
    x = piece.x
    if next(other.dims.index(dim) for _, other in pieces if dim in other.dims) > 0:
        return piece
    step = labelled(JoinedArray([readable_of(x)], 0, stacked=True), (dim, *x.dims), x.name, x.attrs)  # type: ignore[arg-type]
    return FileTensor(piece.file, step.assign_coords(x.expand_dims([dim]).coords))


def _same(one: Any, other: Any) -> bool:
    return np.shape(one) == np.shape(other) and not _differences(np.asarray(one), np.asarray(other)).any()


def _differences(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    if one.dtype.kind == other.dtype.kind == "f":  # one grid may be stored in two precisions
        narrow = min(one.dtype, other.dtype)
        one, other = one.astype(narrow), other.astype(narrow)
    try:
        return np.asarray((one != other) & ~(pd.isna(one) & pd.isna(other)))
    except TypeError:
        return np.ones(one.shape, bool)


def _is_time(x: xr.DataArray, name: Hashable) -> bool:
    dated = name in x.coords and (x[name].dtype.kind == "M" or hasattr(x[name].values.flat[0], "calendar"))
    return dated or str(name).lower() == "time"


def _joining_dim(pieces: list[FileTensor]) -> Hashable:
    """The dim whose labels differ, or else time, or else a new one."""
    first = pieces[0].x
    changing = [
        name
        for name, coordinate in first.coords.variables.items()
        if (name in first.dims or not coordinate.ndim)
        and any(name in x.coords and not _same(coordinate, x.coords.variables[name]) for _, x in pieces)
    ]
    times = [name for name in dict.fromkeys([*first.dims, *changing]) if _is_time(first, name)]
    along_dims = [name for name in changing if name in first.dims]
    changing_times = [name for name in changing if name in times]
    changing_time_dims = [name for name in along_dims if name in times]
    for choice in (changing_time_dims, changing_times, along_dims, times, changing):
        if len(choice) > 1:
            raise InputError(
                f"{pieces[0].file} and the other files could be joined along {choice[0]!r} or "
                f"{choice[1]!r}; choose with concat_dim"
            )
        if choice:
            return choice[0]
    return _NEW_DIM


def _require_same_quantity(first: FileTensor, other: FileTensor) -> None:
    a, b = first.x, other.x
    facts = {"variable": (a.name, b.name), "dims": (a.dims, b.dims)}
    facts["units"] = (a.attrs.get("units"), b.attrs.get("units"))
    for name in a.coords.keys() & b.coords.keys():
        facts[f"units of {name}"] = tuple(x.coords.variables[name].attrs.get("units") for x in (a, b))  # type: ignore[assignment]
    for what, (expected, found) in facts.items():
        if None not in (expected, found) and expected != found:
            raise InputError(f"{other.file} has the {what} {found!r}, but {first.file} has {expected!r}")


def _require_same_grid(first: FileTensor, other: FileTensor, dim: Hashable) -> None:
    a, b = first.x, other.x

    def differ(what: str, found: object, expected: object) -> InputError:
        values = f"{found} in {other.file}, but {expected} in {first.file}"
        return InputError(f"the grids differ: {what} is {values}")

    for name in a.dims:
        if name != dim and a.sizes[name] != b.sizes[name]:
            raise differ(f"the size of {name}", b.sizes[name], a.sizes[name])
    for name in (*a.dims, dim):
        if (name in a.coords) != (name in b.coords):
            states = ("there" if name in x.coords else "absent" for x in (b, a))
            raise differ(f"the coordinate {name}", *states)
    for name, expected in a.coords.variables.items():
        if (found := b.coords.variables.get(name)) is None:
            continue
        if found.dims != expected.dims:
            raise differ(f"the coordinate {name}", f"along {found.dims}", f"along {expected.dims}")
        if expected.ndim and dim not in expected.dims:
            for at in map(tuple, np.argwhere(_differences(expected.values, found.values))[:1]):
                raise differ(f"{name}[{', '.join(map(str, at))}]", found.values[at], expected.values[at])


def _in_order(pieces: list[FileTensor], dim: Hashable) -> list[FileTensor]:
    """The files sorted by their labels where those are numbers or times, and otherwise as given."""
    if dim not in pieces[0].x.coords:
        return pieces
    labels = [x.coords.variables[dim].values.ravel() for _, x in pieces]
    kinds = [getattr(a[0], "calendar", "number" if a.dtype.kind in "iuf" else a.dtype.kind) for a in labels]
    seen: dict[Any, str] = {}
    advice = "; leave one out, or join along another dim with concat_dim"
    for (file, _), each, kind in zip(pieces, labels, kinds, strict=True):
        if kind != kinds[0]:
            raise InputError(f"{dim} has another type or calendar in {file} than in {pieces[0].file}")
        if pd.isna(each).any():
            raise InputError(f"{dim} has a missing label in {file}")
        if kind in "USO":
            for label in set(each) & seen.keys():
                raise InputError(f"{dim} {label} is in both {seen[label]} and {file}{advice}")
            seen |= dict.fromkeys(each, file)
    if seen:
        return pieces
    order = sorted(range(len(pieces)), key=lambda number: labels[number].min())
    for before, after in pairwise(order):
        if (start := labels[after].min()) <= (end := labels[before].max()):
            raise InputError(
                f"{dim} overlaps: {pieces[before].file} runs to {shown_label(end)}, and {pieces[after].file} "
                f"starts at {shown_label(start)}{advice}"
            )
    falling = {bool(each[0] > each[-1]) for each in labels if len(each) > 1} == {True}
    return [pieces[number] for number in order[:: -1 if falling else 1]]


def _coordinates(pieces: list[FileTensor], dim: Hashable) -> dict[Hashable, xr.Variable]:
    """The coordinates that all files have. A scalar that differs between them comes to run along `dim`."""
    first = pieces[0].x
    joined = {}
    for name, coordinate in first.coords.variables.items():
        found = [x.coords.variables[name].to_base_variable() for _, x in pieces if name in x.coords]
        if len(found) < len(pieces):
            continue
        if not coordinate.ndim and (name == dim or not all(_same(coordinate, each) for each in found)):
            found = [v.set_dims({dim: p.x.sizes.get(dim, 1)}) for v, p in zip(found, pieces, strict=True)]
        joined[name] = xr.Variable.concat(found, dim) if dim in found[0].dims else found[0]
    if dim not in first.dims and dim not in joined:
        names = [PurePath(file).name for file, _ in pieces]
        joined[dim] = xr.Variable(dim, names if len(set(names)) == len(names) else [p.file for p in pieces])
    return joined
