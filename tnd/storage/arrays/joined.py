"""Joins the tensors of many files along one dim, after checking that they belong together."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from tnd.errors import InputError
from tnd.kernels.agreement import differences, same_unit, stated_unit
from tnd.kernels.boxes import Box
from tnd.storage.arrays.chunks.absent import count_absent
from tnd.storage.arrays.labelled import labelled, shown_label
from tnd.storage.arrays.readable import FillingReadable, Readable, readable_of
from tnd.storage.arrays.times import calendar_of, in_one_calendar, is_dated, is_time, times_along

_NEW_DIM = "file"


class FileTensor(NamedTuple):
    file: str
    x: xr.DataArray

    @property
    def coords(self) -> Mapping[Hashable, xr.Variable]:
        return self.x.coords.variables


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
        absent = count_absent(self._parts)
        return {"files": len(self._parts), "absent_chunks": absent or None}


def _replaced(items: tuple[Any, ...], position: int, item: Any) -> tuple[Any, ...]:
    return (*items[:position], item, *items[position + 1 :])


def join(pieces: list[FileTensor], dim: Hashable | None) -> xr.DataArray:
    """One lazy tensor of all files, along `dim`, or else along the dim that their labels suggest."""
    if dim is not None and any(dim in x.dims for _, x in pieces):
        pieces = [piece if dim in piece.x.dims else _as_one_step(piece, pieces, dim) for piece in pieces]
    pieces = _with_one_calendar(pieces)
    _require_same_quantity(pieces)
    # Along a dim that was asked for, such as that of samples, dates need be no axis.
    by_dates = dim is None or is_time(pieces[0].coords, dim)
    dim = dim or _joining_dim(pieces)
    for piece in pieces[1:]:
        _require_same_grid(pieces[0], piece, dim)
    ruling = _ruling_coordinate(pieces, dim) if by_dates else dim
    pieces = _in_order(pieces, ruling)
    first = pieces[0].x
    stacked = dim not in first.dims
    dims = (dim, *first.dims) if stacked else first.dims
    values = JoinedArray([readable_of(piece.x) for piece in pieces], dims.index(dim), stacked)
    attrs = {k: v for k, v in first.attrs.items() if all(_same(v, p.x.attrs.get(k)) for p in pieces)}
    if unit := next(filter(None, (stated_unit(x.attrs.get("units")) for _, x in pieces)), None):
        attrs.setdefault("units", unit)
    x = labelled(values, dims, first.name, attrs)  # type: ignore[arg-type]
    x = x.assign_coords(_coordinates(pieces, dim))
    return (
        x if ruling == dim else x.drop_vars([dim], errors="ignore")
    )  # a counter that starts anew in each file


def _with_one_calendar(pieces: list[FileTensor]) -> list[FileTensor]:
    for name, coordinate in pieces[0].coords.items():
        if is_dated(coordinate) and all(name in piece.coords for piece in pieces):
            found = [piece.coords[name] for piece in pieces]
            if (alike := in_one_calendar(found)) is not found:
                pairs = zip(pieces, alike, strict=True)
                pieces = [FileTensor(file, x.assign_coords({name: dates})) for (file, x), dates in pairs]
    return pieces


def _as_one_step(piece: FileTensor, pieces: list[FileTensor], dim: Hashable) -> FileTensor:
    """A file of one step, such as the last page of a recording, may lack the dim that the others have."""
    x = piece.x
    if next(other.dims.index(dim) for _, other in pieces if dim in other.dims) > 0:
        return piece
    step = labelled(JoinedArray([readable_of(x)], 0, stacked=True), (dim, *x.dims), x.name, x.attrs)  # type: ignore[arg-type]
    return FileTensor(piece.file, step.assign_coords(x.expand_dims([dim]).coords))


def _same(one: Any, other: Any) -> bool:
    return np.shape(one) == np.shape(other) and not differences(np.asarray(one), np.asarray(other)).any()


def _joining_dim(pieces: list[FileTensor]) -> Hashable:
    """The dim whose labels differ, or else time, or else a new one."""
    dims, coords = pieces[0].x.dims, pieces[0].coords

    def changes(name: Hashable) -> bool:
        return any(name in piece.coords and not _same(coords[name], piece.coords[name]) for piece in pieces)

    changing = [name for name in coords if (name in dims or not coords[name].ndim) and changes(name)]
    times = [name for name in dict.fromkeys([*dims, *changing]) if is_time(coords, name)]
    along_dims = [name for name in changing if name in dims]
    changing_times = [name for name in changing if name in times]
    changing_time_dims = [name for name in along_dims if name in times]
    # A forecast has several scalar times, which all come to run along the new dim.
    scalar_times = [name for name in changing_times if name == "time"] or changing_times
    dated_dims = [dim for dim in dims if any(map(changes, times_along(coords, dim)))]
    for choice in (changing_time_dims, scalar_times, along_dims, dated_dims, times, changing):
        if len(choice) > 1:
            raise InputError(
                f"{pieces[0].file} and the other files could be joined along {choice[0]!r} or "
                f"{choice[1]!r}; choose with concat_dim"
            )
        if choice:
            return choice[0]
    return _NEW_DIM


def _require_same_quantity(pieces: list[FileTensor]) -> None:
    """Each fact is held against the first file that states it."""
    stated: dict[str, tuple[str, Any]] = {}
    for file, x in pieces:
        units = {f"units of {name}": each.attrs.get("units") for name, each in x.coords.variables.items()}
        units = {what: stated_unit(unit) for what, unit in {"units": x.attrs.get("units"), **units}.items()}
        for what, found in {"variable": x.name, "dims": x.dims, **units}.items():
            if found is not None:
                first, expected = stated.setdefault(what, (file, found))
                if not (same_unit(expected, found) if what in units else expected == found):
                    raise InputError(f"{file} has the {what} {found!r}, but {first} has {expected!r}")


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
        if dim not in expected.dims and not _may_change(first, name, dim):
            for at in map(tuple, np.argwhere(differences(expected.values, found.values))[:1]):
                raise differ(f"{name}[{', '.join(map(str, at))}]", found.values[at], expected.values[at])


def _may_change(piece: FileTensor, name: Hashable, dim: Hashable) -> bool:
    """Whether a coordinate is no part of the grid: a scalar, or the dates of a forecast's steps."""
    coordinate = piece.coords[name]
    follows_time = name not in piece.x.dims and is_dated(coordinate) and is_time(piece.coords, dim)
    return not coordinate.ndim or follows_time


def _ruling_coordinate(pieces: list[FileTensor], dim: Hashable) -> Hashable:
    """What orders the files: the dim's labels, or times beside them that tell more of its indices apart."""
    coords = pieces[0].coords
    beside = [name for name in times_along(coords, dim) if all(name in piece.coords for piece in pieces)]
    if not beside or (dim in coords and (is_dated(coords[dim]) or coords[dim].dtype.kind not in "iuf")):
        return dim
    names = [dim, *beside] if dim in coords else beside
    return max(names, key=lambda name: len({str(label) for p in pieces for label in p.coords[name].values}))


def _in_order(pieces: list[FileTensor], dim: Hashable) -> list[FileTensor]:
    """The files sorted by their labels where those are numbers or times, and otherwise as given."""
    if dim not in pieces[0].coords:
        return pieces
    found = [piece.coords[dim] for piece in pieces]
    labels = [each.values.ravel() for each in found]
    kinds = [
        calendar_of(each) or ("number" if each.dtype.kind in "iuf" else each.dtype.kind) for each in found
    ]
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
    """The coordinates that all files have. One that differs between them comes to run along `dim`."""
    first = pieces[0].x
    joined = {}
    for name, coordinate in first.coords.variables.items():
        found = [x.coords.variables[name].to_base_variable() for _, x in pieces if name in x.coords]
        if len(found) < len(pieces):
            continue
        is_free = dim not in coordinate.dims and _may_change(pieces[0], name, dim)
        if is_free and (name == dim or not all(_same(coordinate, each) for each in found)):
            pairs = zip(found, pieces, strict=True)
            found = [each.set_dims({dim: x.sizes.get(dim, 1), **each.sizes}) for each, (_, x) in pairs]
        joined[name] = xr.Variable.concat(found, dim) if dim in found[0].dims else found[0]
    if dim not in first.dims and dim not in joined:
        names = [PurePath(file).name for file, _ in pieces]
        joined[dim] = xr.Variable(dim, names if len(set(names)) == len(names) else [p.file for p in pieces])
    return joined
