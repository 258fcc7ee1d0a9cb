"""Ingested tables: integer codes in zarr, with each column's labels. See storage/density.md."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import zarr

from tnd.kernels.boxes import whole
from tnd.storage.arrays.zarr_array import ZarrArray
from tnd.storage.files.locations import Location
from tnd.storage.files.url_store import zarr_store
from tnd.storage.output import saved
from tnd.storage.tables.base import Part, Table
from tnd.storage.tables.labels import Categories, from_text
from tnd.storage.tables.rule import key


def categories_record(categories: Sequence[Categories]) -> list[dict[str, Any]]:
    return [asdict(column) for column in categories]


def format_version(categories: Sequence[Categories]) -> int:
    """A reader of version 1 would merge labels that spell one value, such as 250.1 and 250.10."""
    return 2 if any(len(set(map(key, column.labels))) < len(column.labels) for column in categories) else 1


def categories_from(record: Sequence[dict[str, Any]]) -> tuple[Categories, ...]:
    def read(each: dict[str, Any]) -> Categories:
        first = each["column"], tuple(each["labels"]), each["type"], tuple(each["totals"]), each["pooled"]
        marks = each.get("not_missing")
        return Categories(*first, each.get("exact", False), None if marks is None else tuple(marks))

    return tuple(map(read, record))


@dataclass(frozen=True)
class CodedPart(Part):
    path: Location
    categories: tuple[Categories, ...]
    counts: str | None
    #: The type of each column that is kept as text.
    kept: dict[str, str]
    start: int
    rows: int

    def read(self, columns: Sequence[str]) -> Iterator[pa.Array]:
        lines = {column.column: line for line, column in enumerate(self.categories)}
        codes = self._stored("codes") if lines.keys() & set(columns) else np.empty(0)
        kept = self._stored("kept") if self.kept.keys() & set(columns) else np.empty(0)
        for name in columns:
            if name in lines:
                values = self.categories[lines[name]].values
                labels = pa.concat_arrays([pa.nulls(1, values.type), values])
                yield pa.DictionaryArray.from_arrays(codes[lines[name]], labels, safe=False)
            elif name == self.counts:
                yield pa.array(self._stored("counts"))
            else:
                text = kept[list(self.kept).index(name)]
                yield from_text(pa.array(text.astype(object), pa.string(), mask=text == ""), self.kept[name])

    def _stored(self, variable: str) -> np.ndarray:
        array = zarr.open_array(zarr_store(self.path / variable), mode="r")
        box = (*whole(array.shape[:-1]), slice(self.start, self.start + self.rows))
        return ZarrArray(array, str(self.path), complete=True).read(box)


def open_coded(path: Location) -> Table:
    dataset, record = saved.read(path, "table")
    with saved.naming_damage(path):
        categories = categories_from(record["categories"])
        counts, kept = record["counts"], dict(record["kept"])
    rows, size = dataset.sizes["row"], zarr.open_array(zarr_store(path / "codes"), mode="r").chunks[1]
    part = partial(CodedPart, path, categories, counts, kept)
    modelled = [column.column for column in categories]
    return Table(
        columns=tuple(dict.fromkeys([*kept, *modelled, *filter(None, [counts])])),
        parts=[part(start, min(size, rows - start)) for start in range(0, rows, size)],
        format="zarr",
        paths=(str(path),),
        categories=categories,
        counts=counts,
    )
