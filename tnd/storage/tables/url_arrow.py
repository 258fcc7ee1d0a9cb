"""Lets Arrow read files at a URL."""

from typing import Any

import pyarrow as pa
from pyarrow import fs

from tnd.storage.files.urls import Url


class _Handler(fs.FSSpecHandler):
    """Paths are whole URLs. It holds no file system, so no credential travels with a part of a table."""

    def __init__(self) -> None:
        super().__init__(None)

    def get_type_name(self) -> str:
        return "tnd"

    def get_file_info(self, paths: list[str]) -> list[Any]:
        return [fs.FileInfo(path, fs.FileType.File, size=Url(path).stat().st_size) for path in paths]

    def open_input_file(self, path: str) -> Any:
        return pa.PythonFile(Url(path).open("rb"), mode="r")


def url_filesystem() -> Any:
    return fs.PyFileSystem(_Handler())
