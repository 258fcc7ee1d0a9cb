"""Tells a file's format by its first bytes, and by its suffix."""

import mimetypes
import re

from tnd.storage.files.locations import Location

SUFFIXES = {
    "NetCDF": (".nc", ".nc3", ".nc4", ".cdf", ".netcdf"),
    "HDF5": (".h5", ".hdf5", ".hdf", ".he5", ".nxs"),
    "MATLAB": (".mat",),
    "GRIB": (".grib", ".grib1", ".grib2", ".grb", ".grb2"),
    "TIFF": (".tif", ".tiff", ".btf", ".tf8"),
    ".npy": (".npy",),
    ".npz": (".npz",),
    "image": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".pgm", ".ppm"),
}
BY_SUFFIX = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}

_START_BYTES = 520
_READ = {
    "NetCDF": rb"CDF[\x01\x02\x05]",
    "HDF5": rb"(.{512})?\x89HDF",  # MATLAB 7.3 puts a header first
    "MATLAB": rb"MATLAB 5\.0 MAT-file",
    "GRIB": rb"GRIB...[\x01\x02]",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    ".npy": rb"\x93NUMPY",
    "image": rb"\x89PNG|\xff\xd8\xff",
}
#: What else users hand over, in the words of an error.
_OTHERS = {
    "HDF4, which tnd does not read; h4toh5 converts it to HDF5": rb"\x0e\x03\x13\x01",
    "NASA's CDF, which is not NetCDF": rb"\xcd[\xf2\xf3]..(\0\0\xff\xff|\xcc\xcc\0\x01)",
    "BUFR": rb"BUFR",
    "FITS": rb"SIMPLE  =",
    "DICOM": rb".{128}DICM",
    "NIfTI": rb".{344}n[+i]1\0|.{4}n[+i]2\0",
    "MRC": rb".{208}MAP ",
    "NRRD": rb"NRRD000",
    "Zeiss CZI": rb"ZISRAWFILE",
    "a Python pickle, which is never loaded": rb"\x80[\x02-\x05]",
    "a SQLite database": rb"SQLite format 3",
    "a PDF": rb"%PDF",
    "a web page, as a failed download leaves": rb"(?i)\s*<(!doctype html|html)",
    "a pointer of Git LFS; git lfs pull fetches the data": rb"version https://git-lfs",
    "a zip archive": rb"PK\x03\x04",
    "compressed with gzip": rb"\x1f\x8b",
    "compressed with bzip2": rb"BZh[1-9]1AY",
    "compressed with xz": rb"\xfd7zXZ",
    "empty": rb"\Z",
}


def start_of(file: Location) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_START_BYTES)


def _matching(patterns: dict[str, bytes], start: bytes) -> str | None:
    return next((name for name, pattern in patterns.items() if re.match(pattern, start, re.DOTALL)), None)


def array_format(start: bytes) -> str | None:
    """The name in `SUFFIXES` of the format that begins like this."""
    return _matching(_READ, start)


def other_format(start: bytes) -> str | None:
    """What a file is that begins like this, where it is none of `SUFFIXES`."""
    return _matching(_OTHERS, start)


def type_by_suffix(file: Location) -> str:
    known, _ = mimetypes.guess_type(file.name)
    return f"of the type {known or file.suffix}" if file.suffix else "of an unknown format"
