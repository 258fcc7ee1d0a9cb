"""Temporary files for formats that cannot be read a box at a time as they are."""

import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path

import dask.config

from tnd.errors import ClusterError
from tnd.storage.files.heartbeat import heartbeat_record, is_alive
from tnd.storage.files.locations import read_json, write_json

_PREFIX, _OWNER = "tnd-scratch-", "owner.json"


@cache
def _clear_abandoned(home: Path) -> None:
    """Remove the folders of this machine's processes that were killed."""
    for folder in home.glob(f"{_PREFIX}*"):
        with suppress(OSError):  # another user's
            if is_alive(read_json(folder / _OWNER)) is False:
                shutil.rmtree(folder)


class Scratch:
    """A folder that lasts as long as this object does. Copies sent to workers only read it."""

    def __init__(self, source: object) -> None:
        self._source = str(source)
        home = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
        _clear_abandoned(home)
        self._folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
        write_json(self._folder / _OWNER, heartbeat_record())
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def __truediv__(self, name: str) -> Path:
        if not self._folder.is_dir():
            raise ClusterError(
                f"a worker cannot see {self._folder}, where {self._source} was unpacked; ingest it without "
                "a cluster, or set DASK_TEMPORARY_DIRECTORY to a folder that all machines share"
            )
        return self._folder.absolute() / name
