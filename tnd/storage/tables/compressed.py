"""Unpacks a compressed text file once for all readers, since it can only be read from its start."""

import bz2
import gzip
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any

import pyarrow as pa

from tnd.errors import InputError
from tnd.storage.files.locations import Location
from tnd.storage.files.scratch import Scratch

#: The name of the text in its folder.
TEXT = "text"


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    # macOS adds a hidden twin of each file.
    members = [m for m in archive.infolist() if not (m.is_dir() or m.filename.rpartition("/")[2][0] == ".")]
    if len(members) != 1:
        raise zipfile.BadZipFile(f"it holds {len(members)} files, not one")
    return archive.open(members[0])


_OPENERS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),  # zstandard would end quietly at a cut
    ".zip": _only_member,
}


def text_file(path: Location, unpacked: Scratch | None) -> Location:
    return path if unpacked is None else unpacked / TEXT


def unpack(path: Location) -> Scratch | None:
    """A folder that holds the file's text, or None for a file that is not compressed."""
    if (opener := _OPENERS.get(path.suffix.lower())) is None:
        return None
    scratch = Scratch(path)
    try:
        with path.open("rb") as file, opener(file) as text, (scratch / TEXT).open("wb") as copy:
            shutil.copyfileobj(text, copy, 2**20)
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot unpack {path}: {error}") from error
    return scratch
