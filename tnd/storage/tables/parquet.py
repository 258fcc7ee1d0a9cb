"""Parquet files, alone or in a folder, with any key=value folders as columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.dataset as ds

from tnd.errors import InputError
from tnd.storage.locations import Location
from tnd.storage.tables.base import Part, rows_per_part
from tnd.storage.tables.url_arrow import url_filesystem
from tnd.storage.urls import Url

_COLUMNS_A_READ = 8


@dataclass(frozen=True)
class ParquetPart(Part):
    """`rows` rows of some row groups, after the first `skip`."""

    fragment: ds.ParquetFileFragment
    schema: pa.Schema
    groups: tuple[int, ...]
    skip: int
    rows: int

    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        try:
            fragment = self.fragment.subset(row_group_ids=list(self.groups))
            for start in range(0, len(columns), _COLUMNS_A_READ):
                yield from self._read(fragment, columns[start : start + _COLUMNS_A_READ])
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {self.fragment.path} as Parquet: {error}") from error

    def _read(self, fragment: ds.ParquetFileFragment, columns: Sequence[str]) -> list[pa.Array]:
        names, batches, passed = list(dict.fromkeys(columns)), [], 0
        for batch in fragment.to_batches(schema=self.schema, columns=names, use_threads=False):
            low, high = max(0, self.skip - passed), self.skip + self.rows - passed
            if high <= 0:
                break
            if low < len(batch):
                batches.append(batch.slice(low, high - low))
            passed += len(batch)
        table = pa.Table.from_batches(batches, pa.schema(map(self.schema.field, names)))
        return [table[name].combine_chunks() for name in columns]


def _cut(fragment: ds.ParquetFileFragment, schema: pa.Schema) -> Iterator[ParquetPart]:
    most = rows_per_part(len(schema))
    run: list[int] = []
    rows = 0
    for group in fragment.row_groups:
        if run and rows + group.num_rows > most:
            yield ParquetPart(fragment, schema, tuple(run), 0, rows)
            run, rows = [], 0
        if group.num_rows <= 2 * most:
            run, rows = [*run, group.id], rows + group.num_rows
            continue
        for skip in range(0, group.num_rows, 2 * most):
            yield ParquetPart(fragment, schema, (group.id,), skip, min(2 * most, group.num_rows - skip))
    if run or not fragment.row_groups:
        yield ParquetPart(fragment, schema, tuple(run), 0, rows)


def open_parquet(
    files: Sequence[Location], folder: Location | None
) -> tuple[tuple[str, ...], list[ParquetPart]]:
    try:
        keyed = {"partitioning": "hive", "partition_base_dir": str(folder)} if folder else {}
        filesystem = url_filesystem() if isinstance(files[0], Url) else None
        dataset = ds.dataset([str(file) for file in files], format="parquet", filesystem=filesystem, **keyed)
        fragments = list(dataset.get_fragments())
        for fragment in fragments:
            if set(fragment.physical_schema.names) != set(fragments[0].physical_schema.names):
                raise InputError(f"{fragment.path} and {fragments[0].path} have different columns")
        schemas = [dataset.schema, *(fragment.physical_schema for fragment in fragments)]
        schema = pa.unify_schemas(schemas, promote_options="permissive").remove_metadata()
        parts = [part for fragment in fragments for part in _cut(fragment, schema)]
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"cannot read {folder or files[0]} as Parquet: {error}") from error
    return tuple(
        name for name in schema.names if name not in ("__index_level_0__", "__null_dask_index__")
    ), parts
