"""What a density model does to one part of a table. These run on the workers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tnd.engine.tables.results import TableOutline
from tnd.errors import InputError
from tnd.kernels.chain import draws
from tnd.kernels.chain.exact import Chain
from tnd.storage.tables.base import Part
from tnd.storage.tables.labels import Categories, Encoded, Encoder, as_text, plain

SCORES = pa.schema([("log_prob", pa.float64()), ("n_missing", pa.int32()), ("n_unknown", pa.int32())])

#: A part's rows of the result, and its counts for the summary.
PartResult = tuple[pa.Table, Counter[str]]


def decoded(categories: Sequence[Categories], codes: np.ndarray) -> dict[str, pa.Array]:
    return {column.column: column.decode(line) for column, line in zip(categories, codes, strict=True)}


@dataclass(frozen=True)
class Reader:
    """Reads a table's parts as a chain's codes."""

    chain: Chain
    encoder: Encoder  # in the chain's order
    unknown: str
    outline: TableOutline | None = None

    def read(
        self, part: Part, position: int, extra: Sequence[str] = ()
    ) -> tuple[Encoded, dict[str, pa.Array]]:
        """The codes, with the `extra` columns, and the kept columns."""
        keep = list(self.outline.types) if self.outline else []
        encoded = self.encoder(part, [*extra, *keep])
        occurs = True if encoded.counts is None else encoded.counts > 0
        unknown = {name: rows & occurs for name, rows in encoded.unknown.items() if (rows & occurs).any()}
        if unknown and self.unknown == "error":
            column, rows = min(unknown.items(), key=lambda item: item[1].argmax())
            row = int(rows.argmax()) + (sum(self.outline.lengths[:position]) if self.outline else 0)
            where = f"row {row} (counting from 0)" if self.outline or position == 0 else "some row"
            raise InputError(
                f"column {column!r} has a category that the model has not seen, in {where}; "
                "set unknown to missing to treat such cells as empty, or fit with min_count"
            )
        return encoded, self.outline.typed(encoded.extra[len(extra) :]) if self.outline else {}

    def score(self, part: Part, position: int) -> PartResult:
        encoded, kept = self.read(part, position)
        logs = self.chain.log_prob(encoded.codes)
        unknown = sum(encoded.unknown.values(), np.zeros(len(logs), np.int32))
        missing = -unknown
        for column in encoded.codes:
            if not column.all():
                missing += column == 0
        if self.unknown == "impossible":
            logs[unknown > 0] = -np.inf
        counts = np.ones(len(logs)) if encoded.counts is None else encoded.counts
        figures: Any = Counter(
            rows_with_missing=int((missing > 0).sum()), rows_with_unknown=int((unknown > 0).sum())
        )
        figures.update(weight=float(counts.sum()), log_prob=float(counts[counts > 0] @ logs[counts > 0]))
        return pa.table({**kept, **dict(zip(SCORES.names, (logs, missing, unknown), strict=True))}), figures

    def impute(self, names: Sequence[str], seed: int | None, part: Part, position: int) -> PartResult:
        categories = self.encoder.categories
        pooled = [column.column for column in categories if column.pooled]
        encoded, kept = self.read(part, position, pooled)
        rng = None if seed is None else np.random.default_rng([seed, position])
        filled = draws.fill(self.chain, encoded.codes, rng)
        cells = decoded(categories, filled)
        given = dict(zip(cells, encoded.codes, strict=True))
        for name, own in zip(pooled, encoded.extra, strict=False):  # a rare label stays what it was
            cells[name] = pc.if_else(given[name] > 0, as_text(plain(own), name), cells[name])
        left = filled.size - int(np.count_nonzero(filled))
        figures = Counter(
            cells_filled=filled.size - left - int(np.count_nonzero(encoded.codes)), cells_left_empty=left
        )
        return pa.table({**kept, **{name: cells[name] for name in names}}), figures


def conclude_scores(figures: Counter[str]) -> dict[str, Any]:
    mean = figures["log_prob"] / figures["weight"] if figures["weight"] else np.nan
    counted = {name: figures[name] for name in ("rows_with_missing", "rows_with_unknown")}
    return {"nll": -mean, **counted} if np.isfinite(mean) else counted
