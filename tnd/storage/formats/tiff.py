"""TIFF stacks. tifffile finds the planes once; a read then decodes only the strips or tiles that it needs.

tifffile's own way to read a part, its zarr store, takes 1.4 to 4 times as long to open and stream a stack.
"""

import logging
import math
import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import xarray as xr

from tnd.errors import InputError, install_command, library
from tnd.kernels.boxes import Box, Shape, extent, split, within
from tnd.storage.arrays.chunks.array import chunk_grid
from tnd.storage.arrays.labelled import labelled, only_array
from tnd.storage.arrays.readable import Readable, contiguous_unit, native, readable_of
from tnd.storage.files.locations import Location
from tnd.storage.formats.cf.cf_encoding import holds, number_in
from tnd.storage.formats.cf.packing import unpack

_AXES = {"S": "sample", "I": "page", "Q": "page"}


@contextmanager
def _opened(path: Location, **settings: Any) -> Iterator[Any]:
    tifffile = library("tifffile", path)
    try:
        with _raising_logged_errors(path), ExitStack() as stack:
            source = path if isinstance(path, Path) else stack.enter_context(path.open("rb"))
            yield stack.enter_context(tifffile.TiffFile(source, **settings))
    except InputError:
        raise
    except Exception as error:  # each codec has its own
        advice = f"; {install_command('tiff')}" if "imagecodecs" in str(error) else ""
        raise InputError(f"cannot read {path} as TIFF: {error}{advice}") from error


_listening = threading.local()


def _catch(record: logging.LogRecord) -> bool:
    errors = getattr(_listening, "errors", None)
    if errors is not None and (record.levelno >= logging.ERROR or "corrupted file" in record.getMessage()):
        errors.append(record.getMessage())
    return errors is None


@contextmanager
def _raising_logged_errors(path: Location) -> Iterator[None]:
    """Where a file is cut short, tifffile only logs that, and goes on with fewer planes."""
    logging.getLogger("tifffile").addFilter(_catch)  # once, and it lets others' records pass
    errors = _listening.errors = []
    try:
        yield
    finally:
        _listening.errors = None
    if errors:
        raise InputError(f"{path} is damaged or cut short: {errors[0]}")


@dataclass(frozen=True, slots=True)
class _Plane:
    file: Location
    #: Where the page is that says how this plane is encoded; None where its bytes are its values.
    keyframe: int | None
    offsets: Any
    counts: Any = None
    jpegtables: bytes | None = None


def _segment_of(page: Any) -> Shape:
    """The shape of a page's strips or tiles."""
    _, _, length, width, samples = page.shaped
    tile = (page.tiledepth, page.tilelength, page.tilewidth)
    return (1, *(tile if page.is_tiled else (1, min(page.rowsperstrip or length, length), width)), samples)


def _nodata(page: Any) -> Any:
    """The number in GDAL's tag. tifffile makes 0 of many, such as 32767 or -9999.0 among integers."""
    with suppress(ValueError):
        number = number_in(str(page.tags.valueof("GDAL_NODATA")).replace(",", ".")).item()
        if page.dtype.kind in "fc" or (page.dtype.kind in "iu" and holds(page.dtype, number)):
            with np.errstate(over="ignore"):
                return page.dtype.type(number)
    return None


class TiffArray(Readable):
    """Planes in C order, with tifffile's five axes: separate samples, depth, y, x, interleaved samples."""

    def __init__(self, path: Location, shape: Shape, planes: list[_Plane], keyframe: Any) -> None:
        self.path, self.shape, self._planes = str(path), shape, planes
        self.nodata = _nodata(keyframe)
        self._stored = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
        self.dtype, self._plane = native(self._stored), tuple(keyframe.shaped)
        inner = [axis for axis, size in enumerate(self._plane) if size > 1]
        long = [mode for mode, size in enumerate(shape) if size > 1]
        #: The mode of the tensor that each axis of a plane is, unless it has size 1.
        self._modes = dict(zip(reversed(inner), reversed(long), strict=False))
        self._outer = [mode for mode in long if mode not in self._modes.values()]
        fitting = [shape[mode] for mode in self._modes.values()] == [self._plane[a] for a in reversed(inner)]
        if not fitting or math.prod(shape) != len(planes) * math.prod(self._plane):
            found = f"{len(planes)} planes of {keyframe.shape}"
            raise InputError(f"{path} has {found}, which do not make {shape}")
        smallest = (
            contiguous_unit(self._plane, self.dtype) if planes[0].keyframe is None else _segment_of(keyframe)
        )
        self.units = (self._in_modes(self._plane), self._in_modes(tuple(map(min, smallest, self._plane))))

    def _in_modes(self, sizes: Shape) -> Shape:
        by_mode = {mode: sizes[axis] for axis, mode in self._modes.items()}
        return tuple(by_mode.get(mode, 1) for mode in range(self.ndim))

    def read(self, box: Box) -> np.ndarray:
        part = tuple(box[self._modes[axis]] if axis in self._modes else slice(0, 1) for axis in range(5))
        numbers = np.zeros(1, np.intp)
        for mode in self._outer:
            numbers = np.add.outer(numbers * self.shape[mode], range(box[mode].start, box[mode].stop)).ravel()
        out = np.empty((len(numbers), *extent(part)), self.dtype)
        by_page: dict[tuple[Location, int | None], list[tuple[_Plane, np.ndarray]]] = {}
        for number, target in zip(numbers, out, strict=True):
            plane = self._planes[number]
            by_page.setdefault((plane.file, plane.keyframe), []).append((plane, target))
        for (file, keyframe), wanted in by_page.items():
            if keyframe is None:
                self._read_raw(file, wanted, part)
            else:
                self._decode(file, keyframe, wanted, part)
        return out.reshape(extent(box))

    def _read_raw(self, file: Location, wanted: list[tuple[_Plane, np.ndarray]], part: Box) -> None:
        rows = part[2]
        with file.open("rb") as stream:
            for (plane, out), sample, depth in product(wanted, *(range(s.start, s.stop) for s in part[:2])):
                start = np.ravel_multi_index((sample, depth, rows.start, 0, 0), self._plane)
                stream.seek(plane.offsets + int(start) * self._stored.itemsize)
                target = out[sample - part[0].start, depth - part[1].start]
                direct = self._stored.isnative and target.shape[1:] == self._plane[3:]
                values = target if direct else np.empty((len(target), *self._plane[3:]), self._stored)
                if stream.readinto(values.reshape(-1).view(np.uint8).data) != values.nbytes:
                    raise InputError(f"{file} is cut short")
                if not direct:
                    target[...] = values[:, part[3], part[4]]

    def _decode(self, file: Location, at: int, wanted: list[tuple[_Plane, np.ndarray]], part: Box) -> None:
        # As a plain TIFF, so that tifffile does not look for the other planes again.
        with _opened(file, is_ome=False, is_lsm=False, is_scanimage=False) as tiff:
            stream = tiff.filehandle
            stream.seek(at)
            page = tiff.pages.first if at == tiff.pages.first.offset else type(tiff.pages.first)(tiff, 0)
            decode = partial(page.decode, jpegheader=page.jpegheader)
            for (plane, out), (number, source, target) in product(wanted, self._segments(page, part)):
                if not (plane.counts[number] and plane.offsets[number]):
                    out[target] = self.nodata or 0
                    continue
                stream.seek(int(plane.offsets[number]))
                content = stream.read(int(plane.counts[number]))
                values, _, _ = decode(content, number, jpegtables=plane.jpegtables)
                out[target] = values[source[1:]]

    def _segments(self, page: Any, part: Box) -> Iterator[tuple[int, Box, Box]]:
        """For each strip or tile in `part`: its number, its wanted part, and where that goes."""
        segment = _segment_of(page)
        grid = chunk_grid(self._plane, segment)
        for piece in split(part, segment):
            index = [side.start // step for side, step in zip(piece, segment, strict=True)]
            corner = tuple(slice(i * step, None) for i, step in zip(index, segment, strict=True))
            yield int(np.ravel_multi_index(index, grid)), within(piece, corner), within(piece, part)


def _file_of(page: Any, path: Location, tiff: Any) -> Location:
    if page.parent is tiff:
        return path
    return path.parent / os.path.relpath(page.parent.filehandle.path, tiff.filehandle.dirname)


def _is_raw(page: Any, like: Any) -> bool:
    """Whether its bytes are its values, in the byte order of the page `like`."""
    is_stored = all(page.dataoffsets) and all(page.databytecounts)
    return bool(is_stored and page.keyframe.is_final and page.parent.byteorder == like.parent.byteorder)


def _planes(path: Location, tiff: Any, series: Any) -> Iterator[_Plane]:
    keyframe = series.keyframe
    if series.transform is not None:
        raise InputError(f"{path} is a TIFF of the kind {series.kind}, whose scaled values tnd does not read")
    if not series.is_multifile and series.dataoffset is not None and _is_raw(keyframe, keyframe):
        file = _file_of(keyframe, path, tiff)
        if series.dataoffset + series.nbytes > keyframe.parent.filehandle.size:
            raise InputError(f"{file} is cut short")
        for number in range(series.size // keyframe.size):  # ImageJ lists only the first of these
            yield _Plane(file, None, series.dataoffset + number * keyframe.nbytes)
        return
    for number, page in enumerate(series):
        if page is None:
            raise InputError(f"{path} lacks plane {number} of {len(series)}; is one of its files missing?")
        file = _file_of(page, path, tiff)
        if (page.keyframe.shaped, page.keyframe.dtype) != (keyframe.shaped, keyframe.dtype):
            raise InputError(f"plane {number} of {path} has another shape or type than the first, in {file}")
        offsets, counts = np.array(page.dataoffsets, np.int64), np.array(page.databytecounts, np.int64)
        if (offsets + counts).max() > page.parent.filehandle.size:
            raise InputError(f"{file} is cut short")
        if len(offsets) == 1 and _is_raw(page, keyframe):
            yield _Plane(file, None, int(offsets[0]))
        else:
            is_alike = page.parent is keyframe.parent and page.hash == keyframe.hash
            described = keyframe if is_alike else page.keyframe
            yield _Plane(file, described.offset, offsets, counts, page.jpegtables)


def _dims(axes: str) -> list[str]:
    names = [_AXES.get(axis, axis.lower()) for axis in axes]
    return [f"{name}_{at}" if names.count(name) > 1 else name for at, name in enumerate(names)]


def _ome_labels(xml: str, image: int, sizes: dict[str, int]) -> xr.Dataset:
    pixels = ElementTree.fromstring(xml).findall("{*}Image/{*}Pixels[{*}TiffData]")[image]
    steps = {dim: (f"PhysicalSize{dim.upper()}", "µm") for dim in "zyx"} | {"t": ("TimeIncrement", "s")}
    coordinates: dict[str, Any] = {}
    for dim, (key, unit) in steps.items():
        if dim in sizes and (step := float(pixels.get(key, 0))) > 0:
            coordinates[dim] = (dim, np.arange(sizes[dim]) * step, {"units": pixels.get(f"{key}Unit", unit)})
    channels = [channel.get("Name") for channel in pixels.findall("{*}Channel")]
    if len(set(channels) - {None}) == len(channels) == sizes.get("c"):
        coordinates["c"] = ("c", channels)
    return xr.Dataset(coordinates)


def _chosen_series(found: Sequence[Any], variable: str | None, path: Location) -> list[int]:
    """The series to read. Planes that were appended one by one come as a series each, and are one stack."""
    alike = len({(series.shape, series.dtype, series.keyframe.hash) for series in found}) == 1
    if variable is None and alike and found[0].kind != "ome":
        return list(range(len(found)))
    if variable and variable.isdecimal() and int(variable) < len(found):
        return [int(variable)]
    names = [series.name for series in found]
    names = names if len(set(names) - {""}) == len(found) else [str(number) for number in range(len(found))]
    return [names.index(only_array(dict.fromkeys(names, 2), variable, path))]


def _describing_file(path: Location, tiff: Any) -> Location | None:
    """The file that has the metadata of an OME-TIFF set, where this one holds only planes."""
    if "BinaryOnly" not in (xml := tiff.ome_metadata or ""):
        return None
    reference = ElementTree.fromstring(xml).find("{*}BinaryOnly")
    return None if reference is None else path.parent / reference.get("MetadataFile", "")


def open_tiff(path: Location, variable: str | None, given: Collection[Location] = ()) -> xr.DataArray:
    """A file of an OME-TIFF set opens the whole set, if the file that describes it is among those `given`."""
    with _opened(path) as tiff:
        if (described_in := _describing_file(path, tiff)) is None or described_in not in given:
            return _open_series(path, tiff, variable)
    x = open_tiff(described_in, variable)
    return x if str(path) in readable_of(x).paths else open_tiff(path, variable)


def _open_series(path: Location, tiff: Any, variable: str | None) -> xr.DataArray:
    numbers = _chosen_series(tiff.series, variable, path)
    first = tiff.series[numbers[0]]
    stacked = len(numbers) > 1
    shape = (len(numbers), *first.shape) if stacked else tuple(first.shape)
    dims = _dims("I" * stacked + first.axes)
    planes = [plane for number in numbers for plane in _planes(path, tiff, tiff.series[number])]
    values = TiffArray(path, shape, planes, first.keyframe)
    raw = None
    if first.kind == "ome":
        raw = _ome_labels(tiff.ome_metadata, numbers[0], dict(zip(dims, shape, strict=True)))
        # The files of the other images are opened too, and are no further pieces to join.
        pages = {page.parent: page for series in tiff.series for page in series if page is not None}
        values.paths = tuple(
            dict.fromkeys(map(str, [path, *(_file_of(p, path, tiff) for p in pages.values())]))
        )
    return labelled(
        unpack(values, {} if values.nodata is None else {"_FillValue": values.nodata}), dims, raw=raw
    )
