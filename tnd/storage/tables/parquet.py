"""Parquet files, alone or in a folder, with any key=value folders as columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs
from toolz import partition_all

from tnd.errors import InputError, as_input_error
from tnd.storage.files.locations import Location
from tnd.storage.files.urls import Url
from tnd.storage.tables.base import Part, Table, rows_per_part
from tnd.storage.tables.folder_keys import Keys
from tnd.storage.tables.labels import ordinary

#: Few columns and rows are decoded at a time, so that a wide table fits in memory.
_COLUMNS_A_READ = 8
_BATCH_ROWS = 2**17
_BUFFER_BYTES = 2**18
#: Spark's times reach the year 9999, and in nanoseconds they would wrap around after 2262.
_INT96: dict[str, Any] = {"coerce_int96_timestamp_unit": "us"}


class _UrlHandler(fs.FSSpecHandler):
    """Lets Arrow read whole URLs. It holds no file system, so no credential travels with a part."""

    def __init__(self) -> None:
        super().__init__(None)

    def get_type_name(self) -> str:
        return "tnd"

    def get_file_info(self, paths: list[str]) -> list[fs.FileInfo]:
        return [fs.FileInfo(path, fs.FileType.File, size=Url(path).stat().st_size) for path in paths]

    def open_input_file(self, path: str) -> pa.PythonFile:
        return pa.PythonFile(Url(path).open("rb"), mode="r")


@dataclass(frozen=True)
class ParquetPart(Part):
    """`rows` rows of some row groups, after the first `skip`."""

    fragment: ds.ParquetFileFragment
    schema: pa.Schema
    keys: Keys
    groups: tuple[int, ...]
    skip: int
    rows: int

    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        for some in partition_all(_COLUMNS_A_READ, columns):
            table = pa.Table.from_batches(self._batches(some, _BATCH_ROWS), self._schema_of(some))
            yield from [table[name].combine_chunks() for name in some]

    def pieces(self, columns: Sequence[str], rows: int) -> Iterator[Part]:
        return map(_DecodedPart, self._batches(columns, rows))

    def _batches(self, columns: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        passed = 0
        with as_input_error(f"cannot read {self.fragment.path} as Parquet", pa.ArrowException, OSError):
            for batch in self._decoded(self._schema_of(columns), rows):
                low, high = max(0, self.skip - passed), self.skip + self.rows - passed
                if high <= 0:
                    break
                if low < len(batch):
                    yield batch.slice(low, high - low)
                passed += len(batch)

    def _schema_of(self, columns: Sequence[str]) -> pa.Schema:
        return pa.schema(map(self.schema.field, dict.fromkeys(columns)))

    def _key(self, name: str, rows: int) -> pa.Array:
        label = pa.scalar(self.keys.get(name), pa.string())
        return pa.repeat(label.cast(self.schema.field(name).type), rows)

    def _decoded(self, schema: pa.Schema, rows: int) -> Iterator[pa.RecordBatch]:
        """The row groups in batches. Unlike the fragment's scanner, this does not decode ahead."""
        names = [name for name in schema.names if name in self.fragment.physical_schema.names]
        is_remote = self.fragment.filesystem.type_name != "local"  # there, each read costs a request
        buffering = {"pre_buffer": is_remote, "buffer_size": 0 if is_remote else _BUFFER_BYTES}
        with self.fragment.open() as source:
            file = pq.ParquetFile(source, metadata=self.fragment.metadata, **buffering, **_INT96)
            for batch in file.iter_batches(rows, self.groups, names, use_threads=False) if self.rows else ():
                cells = (batch[n] if n in names else self._key(n, len(batch)) for n in schema.names)
                yield pa.record_batch(list(map(pa.Array.cast, cells, schema.types)), schema)


@dataclass(frozen=True)
class _DecodedPart(Part):
    batch: pa.RecordBatch

    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        return map(self.batch.column, columns)


def _cut(fragment: ds.ParquetFileFragment, schema: pa.Schema, keys: Keys) -> Iterator[ParquetPart]:
    """The file in parts: small row groups are joined, and very large ones are split."""
    most = rows_per_part(len(schema))
    part = partial(ParquetPart, fragment, schema, keys)
    run: list[int] = []
    rows = 0
    for group in fragment.row_groups:
        if run and rows + group.num_rows > most:
            yield part(tuple(run), 0, rows)
            run, rows = [], 0
        if group.num_rows <= 2 * most:
            run, rows = [*run, group.id], rows + group.num_rows
            continue
        for skip in range(0, group.num_rows, 2 * most):
            yield part((group.id,), skip, min(2 * most, group.num_rows - skip))
    if run or not fragment.row_groups:
        yield part(tuple(run), 0, rows)


def open_parquet(path: Location, files: Mapping[Location, Keys], key_types: Mapping[str, str]) -> Table:
    """The table in `files`, which `path` stands for. A key that is also a column in them adds nothing."""
    with as_input_error(f"cannot read {path} as Parquet", pa.ArrowException, OSError):
        filesystem = fs.PyFileSystem(_UrlHandler()) if isinstance(path, Url) else fs.LocalFileSystem()
        reader = ds.ParquetFileFormat(ds.ParquetReadOptions(**_INT96))
        fragments = [reader.make_fragment(str(file), filesystem) for file in files]
        schemas = [pa.schema((f.name, ordinary(f.type)) for f in each.physical_schema) for each in fragments]
        for fragment, own in zip(fragments, schemas, strict=True):
            if (set(own.names) ^ set(schemas[0].names)) - key_types.keys():
                raise InputError(f"{fragment.path} and {fragments[0].path} have different columns")
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        schema = pa.schema([*schema, *(key for key in key_types.items() if key[0] not in schema.names)])
        keyed = zip(fragments, files.values(), strict=True)
        parts = [part for fragment, keys in keyed for part in _cut(fragment, schema, keys)]
    columns = tuple(name for name in schema.names if name not in ("__index_level_0__", "__null_dask_index__"))
    return Table(columns=columns, parts=parts, format="parquet", paths=(str(path),))
