"""Ingested tables: integer codes in zarr, with each column's labels. See storage/density.md."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from tnd.storage.arrays.zarr_array import ZarrArray
from tnd.storage.files.locations import Location
from tnd.storage.files.url_store import zarr_store
from tnd.storage.output import saved
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.labels import Categories, from_text


def categories_record(categories: Sequence[Categories]) -> list[dict[str, Any]]:
    return [asdict(column) for column in categories]


def categories_from(record: Sequence[dict[str, Any]]) -> tuple[Categories, ...]:
    return tuple(
        Categories(each["column"], tuple(each["labels"]), each["type"], tuple(each["totals"]), each["pooled"])
        for each in record
    )


@dataclass(frozen=True)
class CodedStore:
    path: Location
    categories: tuple[Categories, ...]
    counts: str | None
    #: The type of each column that is kept as text.
    kept: dict[str, str]

    def read(self, variable: str, rows: slice) -> np.ndarray:
        array = zarr.open_array(zarr_store(self.path / variable), mode="r")
        lines = [slice(0, size) for size in array.shape[:-1]]
        return ZarrArray(array, str(self.path), complete=True).read((*lines, rows))


@dataclass(frozen=True)
class CodedPart(Part):
    store: CodedStore
    start: int
    rows: int

    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        store, rows = self.store, slice(self.start, self.start + self.rows)
        lines = {column.column: line for line, column in enumerate(store.categories)}
        codes = store.read("codes", rows) if lines.keys() & set(columns) else np.empty(0)
        kept = store.read("kept", rows) if store.kept.keys() & set(columns) else np.empty(0)
        for name in columns:
            if name in lines:
                values = store.categories[lines[name]].values
                labels = pa.concat_arrays([pa.nulls(1, values.type), values])
                yield pa.DictionaryArray.from_arrays(codes[lines[name]], labels, safe=False)
            elif name == store.counts:
                yield pa.array(store.read("counts", rows))
            else:
                texts = kept[list(store.kept).index(name)]
                yield from_text(
                    pa.array(texts.astype(object), pa.string(), mask=texts == ""), store.kept[name]
                )


def open_coded(path: Location) -> Table:
    dataset, record = saved.read(path, "table")
    with saved.naming_damage(path):
        store = CodedStore(
            path, categories_from(record["categories"]), record["counts"], dict(record["kept"])
        )
    rows, size = dataset.sizes["row"], zarr.open_array(zarr_store(path / "codes"), mode="r").chunks[1]
    modelled = [column.column for column in store.categories]
    return Table(
        columns=tuple(dict.fromkeys([*store.kept, *modelled, *filter(None, [store.counts])])),
        parts=[CodedPart(store, start, min(size, rows - start)) for start in range(0, rows, size)],
        format="zarr",
        paths=(str(path),),
        categories=store.categories,
        counts=store.counts,
    )
