"""The fitted density model, and the questions that it answers exactly."""

import math
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.budget import memory_budget
from tnd.engine.tables.passes import map_table
from tnd.engine.tables.results import RowResult, outline_table
from tnd.errors import InputError, MemoryBudgetError, unknown_name
from tnd.kernels.chain import draws
from tnd.kernels.chain.exact import Chain, row_slices
from tnd.models.base import FitInfo, Model
from tnd.models.density.rows import SCORES, PartResult, Reader, conclude_scores, decoded
from tnd.options.density import ImputeOptions, SampleOptions, ScoreOptions
from tnd.options.tables import TableOptions
from tnd.storage.files.changes import watching
from tnd.storage.tables.base import Table, rows_per_part
from tnd.storage.tables.coded import categories_from, categories_record, format_version
from tnd.storage.tables.labels import Categories, Encoder, code_type, text_of
from tnd.storage.tables.opening import open_table

_LARGEST_MARGINAL = 10_000_000


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class DensityModel(Model):
    """A joint distribution over categorical columns. Log-probabilities are in nats.

    Tables may be paths, `open_table` results, frames or 2-D arrays, and their columns are matched by name.
    Each question also takes `open_table`'s options. A table in memory gives pandas or NumPy results, and any
    other gives dask ones.
    """

    kind = "density"
    description = "a density model"

    #: "positive", "born", "complex-born", "lps", "complex-lps" or "hmm".
    model: str
    rank: int
    chain: Chain
    #: In the chain's order.
    chain_categories: tuple[Categories, ...]
    #: In the table's order.
    columns: tuple[str, ...]
    #: The training table's labels for a missing cell and its column of counts, which later tables share.
    missing: tuple[str, ...] = ()
    counts: str | None = None
    info: FitInfo

    @property
    def column_order(self) -> tuple[str, ...]:
        return tuple(column.column for column in self.chain_categories)

    @property
    def categories(self) -> dict[str, pd.Index]:
        """Each column's labels."""
        labels = {column.column: pd.Index(column.values.to_pandas()) for column in self.chain_categories}
        return {name: labels[name] for name in self.columns}

    def _position(self, name: object) -> int:
        if str(name) not in self.column_order:
            raise unknown_name("column", name, self.columns[:50])
        return self.column_order.index(str(name))

    def _reader(self, table: Table, unknown: str, counts: str | None = None) -> Reader:
        return Reader(self.chain, Encoder.of(table, self.chain_categories, self.missing, counts), unknown)

    def _counts(self, table: Table, options: ScoreOptions) -> str | None:
        return options.counts or table.counts or (self.counts and table.spelling(self.counts))

    def _conditions(self, given: Mapping[Any, Any]) -> np.ndarray:
        """The codes of a row that has the given labels, and is otherwise missing."""
        codes = np.zeros(len(self.columns), code_type(self.chain_categories))
        for name, label in given.items():
            column = self.chain_categories[position := self._position(name)]
            # Otherwise a mistyped label would silently count as the pooled category.
            text = text_of(label, column.column)
            if (code := replace(column, pooled=False).code(text, is_value=not isinstance(label, str))) <= 0:
                raise InputError(
                    f"the label given for column {name!r} is not one of its {len(column)} categories"
                )
            codes[position] = code
        if given and self.chain.log_prob(codes[:, None])[0] == -np.inf:
            raise InputError("the labels given have probability zero together")
        return codes

    def scoring(self, source: Any, options: ScoreOptions) -> RowResult:
        table = open_table(source)
        reader = self._reader(table, options.unknown, self._counts(table, options))
        if taken := set(map(table.find, options.keep)) & set(SCORES.names):
            raise InputError(f"keep cannot name {min(taken)!r}, which is a column of the result")
        found = outline_table(table, options.keep)
        compute = replace(reader, outline=found).score
        scores = RowResult.of_table(
            table, compute, found, SCORES, numbered=not options.keep, conclude=conclude_scores
        )
        return scores.least("log_prob", options.lowest) if options.lowest else scores

    def score(
        self,
        table: Any,
        keep: Sequence[str] | str = (),
        unknown: str = "impossible",
        lowest: int | None = None,
        **reading: Any,
    ) -> Any:
        """A frame of the `keep` columns, `log_prob`, `n_missing` and `n_unknown` for each row.

        The lowest scores are the anomalies. Missing cells are summed out. A row with a category that was
        not seen in training scores -inf, unless `unknown` is "missing" or "error". `lowest` gives a pandas
        frame of only that many rows, the least likely first.
        """
        options = ScoreOptions.parse({"keep": keep, "unknown": unknown, "lowest": lowest})
        return self.scoring(open_table(table, **reading), options).frame()

    def log_prob(self, table: Any, unknown: str = "impossible", **reading: Any) -> Any:
        """The log-probability of each row's observed cells, as an array."""
        options = ScoreOptions.parse({"unknown": unknown})
        return self.scoring(open_table(table, **reading), options).array("log_prob")

    @watching()
    def nll(self, table: Any, unknown: str = "error", counts: str | None = None, **reading: Any) -> float:
        """The negated mean of `log_prob`, weighted by the rows' counts if the table has them."""
        options = ScoreOptions.parse({"unknown": unknown, "counts": counts})
        table = open_table(table, **reading)
        reader = self._reader(table, options.unknown, self._counts(table, options))
        figures: Counter[str] = Counter()
        for part in map_table(lambda rows, at: reader.score(rows, at)[1], table, "scoring"):
            figures.update(part)
        if not figures["weight"]:
            raise InputError(f"{table.name} has no rows")
        return -figures["log_prob"] / figures["weight"]

    def imputing(self, source: Any, options: ImputeOptions) -> RowResult:
        table = open_table(source)
        reader = self._reader(table, options.unknown)
        modelled = set(reader.encoder.spellings.values())
        found = outline_table(table, [name for name in options.keep if table.find(name) not in modelled])
        seed = _or_fresh(options.seed) if options.draw else None
        compute = partial(replace(reader, outline=found).impute, self.columns, seed)
        notes = {"seed": seed} if options.draw else {}
        return RowResult.of_table(table, compute, found, self._schema, notes=notes)

    def impute(self, table: Any, keep: Sequence[str] | str = (), **options: Any) -> Any:
        """The `keep` columns and the model's, with each missing cell set to its likeliest category.

        `draw=True` (with `seed=`) draws a row's missing cells jointly instead, for multiple imputation.
        `unknown="missing"` also replaces categories that were not seen in training.
        """
        reading = {name: options.pop(name) for name in options.keys() & TableOptions.model_fields}
        return self.imputing(
            open_table(table, **reading), ImputeOptions.parse({"keep": keep, **options})
        ).frame()

    @property
    def _schema(self) -> pa.Schema:
        types = {column.column: column.decode(np.ones(0, np.uint8)).type for column in self.chain_categories}
        return pa.schema([(name, types[name]) for name in self.columns])

    def _sample_part(self, given: np.ndarray, seed: int, rows: int, position: int) -> PartResult:
        codes = draws.sample(self.chain, given, rows, np.random.default_rng([seed, position]))
        cells = decoded(self.chain_categories, codes)
        return pa.table({name: cells[name] for name in self.columns}), Counter()

    def sampling(self, options: SampleOptions) -> RowResult:
        seed = _or_fresh(options.seed)
        compute = partial(self._sample_part, self._conditions(options.given), seed)
        starts = [*range(0, options.rows, rows_per_part(len(self.columns), 8)), options.rows]
        return RowResult(np.diff(starts).tolist(), compute, starts, self._schema, notes={"seed": seed})

    def sample(
        self, rows: int, given: Mapping[Any, Any] | None = None, seed: int | None = None, lazy: bool = False
    ) -> Any:
        """Independent exact draws, as a frame; with `given`, from the conditional distribution."""
        result = self.sampling(SampleOptions.parse({"rows": rows, "given": given or {}, "seed": seed}))
        if not lazy and 24 * result.starts[-1] * len(self.columns) > memory_budget():
            raise MemoryBudgetError(
                f"{rows:,} rows do not fit in the memory budget; pass lazy=True to stream them"
            )
        return (result if lazy else replace(result, index=pd.RangeIndex(result.starts[-1]))).frame()

    def marginal(self, columns: Sequence[str] | str, given: Mapping[Any, Any] | None = None) -> xr.DataArray:
        """The probabilities of `columns`, with the others summed out; with `given`, conditional ones."""
        names = [str(name) for name in ([columns] if isinstance(columns, str | int) else columns)]
        positions = [self._position(name) for name in names]
        conditions = self._conditions(given or {})
        if not names or len(set(names)) < len(names) or conditions[positions].any():
            raise InputError("name one or more columns, each once, and none of those in given")
        shape = [len(self.chain_categories[position]) for position in positions]
        if math.prod(shape) > _LARGEST_MARGINAL:
            raise InputError(f"this marginal has over {_LARGEST_MARGINAL:,} cells; name fewer columns")
        logs = np.empty(math.prod(shape))
        for cells in row_slices(len(logs), len(conditions) + 8 * len(shape), 2**25):
            codes = conditions[:, None].repeat(cells.stop - cells.start, axis=1)
            codes[positions] = np.array(np.unravel_index(np.arange(cells.start, cells.stop), shape)) + 1
            logs[cells] = self.chain.log_prob(codes)
        probabilities = np.exp(logs - self.chain.log_prob(conditions[:, None])).reshape(shape)
        labels = self.categories
        return xr.DataArray(probabilities, {name: labels[name] for name in names}, names, "probability")

    def kl(self, counts: Any) -> float:
        """KL(p ‖ model), where p is a non-negative tensor with a dim for each column, scaled to sum to 1."""
        from tnd.models.density.pmf import divergence

        return divergence(self.chain, self.categories, self.column_order, counts)

    def plot(self, columns: Sequence[str] | str | None = None) -> Any:
        """A figure of the marginals of `columns` (by default the first ten) and their mutual information."""
        return self.sheet(columns=columns).figure()

    def summary(self) -> dict[str, Any]:
        parameters = sum(core.size * (1 + np.iscomplexobj(core)) for core in self.chain.cores)
        figures = {"model": self.model, "rank": self.rank, "columns": len(self.columns)}
        return {**figures, "parameters": parameters, **self.info.summary()}

    def _format_version(self) -> int:
        return format_version(self.chain_categories)

    def to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        def padded(core: np.ndarray) -> np.ndarray:
            return np.pad(core, [(0, 0), (0, 0), *((0, self.rank - size) for size in core.shape[2:])])

        cores = np.concatenate([padded(core) for core in self.chain.cores])
        pairs = [(column.column, label) for column in self.chain_categories for label in column.labels]
        owners, labels = (np.array(texts, object) for texts in zip(*pairs, strict=True))
        dataset = xr.Dataset(
            {"cores": (("category", "purification", "left", "right"), cores)},
            {"column": ("category", owners), "label": ("category", labels)},
        )
        fields = {name: getattr(self, name) for name in ("model", "columns", "missing", "counts")}
        return dataset, {**fields, "categories": categories_record(self.chain_categories)}

    @classmethod
    def from_saved(cls, dataset: xr.Dataset, structure: dict[str, Any], info: FitInfo) -> Self:
        categories = categories_from(structure["categories"])
        if dataset.sizes["category"] != sum(map(len, categories)):
            raise ValueError("its cores do not match its categories")
        ends = np.cumsum([len(column) for column in categories])
        cores = np.split(dataset["cores"].values, ends[:-1])
        cores[0] = cores[0][:, :, :1]
        cores[-1] = cores[-1][:, :, :, :1]
        return cls(
            model=structure["model"],
            rank=dataset.sizes["left"],
            chain=Chain(cores, squared=structure["model"] not in ("positive", "hmm")),
            chain_categories=categories,
            columns=tuple(structure["columns"]),
            missing=tuple(structure["missing"]),
            counts=structure["counts"],
            info=info,
        )


def _or_fresh(seed: int | None) -> int:
    return secrets.randbits(48) if seed is None else seed
