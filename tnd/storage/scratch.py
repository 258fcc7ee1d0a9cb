"""Temporary files for formats that cannot be read a box at a time as they are."""

import shutil
import tempfile
import weakref
from pathlib import Path

import dask.config

from tnd.errors import ClusterError


class Scratch:
    """A folder that lasts as long as this object does. Copies sent to workers only read it."""

    def __init__(self, source: object) -> None:
        self._source = str(source)
        self._folder = Path(tempfile.mkdtemp(prefix="tnd-", dir=dask.config.get("temporary-directory", None)))
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def __truediv__(self, name: str) -> Path:
        if not self._folder.is_dir():
            raise ClusterError(
                f"a worker cannot see {self._folder}, where {self._source} was unpacked; ingest it without "
                "a cluster, or set DASK_TEMPORARY_DIRECTORY to a folder that all machines share"
            )
        return self._folder.absolute() / name
