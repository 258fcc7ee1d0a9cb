"""A non-negative tensor as a distribution: its totals, its labels as categories, and its KL from a chain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr

from tnd.engine.passes import Pass, PassSpec, Sums, Total, position
from tnd.engine.tensors.source import Source
from tnd.errors import InputError
from tnd.kernels.block_statistics import BadCellError
from tnd.kernels.boxes import Box, others
from tnd.kernels.chain.exact import Chain
from tnd.labels.tensor import Labels
from tnd.storage.tables.labels import Categories, as_text, type_name
from tnd.storage.tables.rule import spelled


@dataclass(frozen=True)
class Totals:
    total: float
    entropy: float
    margins: list[np.ndarray]
    #: The results of the further work that shared the pass.
    further: Sums


def _totals(block: np.ndarray) -> Sums:
    positive = block[block > 0]
    margins = [block.sum(axis=others(block.ndim, (mode,))) for mode in range(block.ndim)]
    return [np.array(np.count_nonzero(block < 0)), np.array(positive @ np.log(positive)), *margins]


def measure(source: Source, labels: Labels, further: Sequence[Pass] = ()) -> Totals:
    """The sum, the entropy and the margins, from one pass that also does the `further` work."""
    if source.dtype.kind == "c":
        raise InputError("probabilities cannot be complex")
    source.promote()
    spec = PassSpec([Total(), Total(), *(Total((mode,)) for mode in range(source.order))])
    try:
        negative, x_log_x, *sums = source.run(Pass.join([Pass(_totals, [], spec), *further]))
    except BadCellError as error:
        raise labels.explain(error) from None
    if negative:
        raise InputError(
            f"{int(negative):,} of the tensor's cells are negative; probabilities or counts are needed"
        )
    if not (total := float(sums[0].sum())):
        raise InputError("the tensor is zero everywhere")
    return Totals(total, float(np.log(total) - x_log_x / total), sums[: source.order], sums[source.order :])


def dim_categories(labels: Labels) -> list[Categories]:
    categories = []
    for dim, size in zip(labels.dims, labels.shape, strict=True):
        index = labels.coords[dim].to_index() if dim in labels.coords else pd.RangeIndex(size)
        plain = index.dtype.kind in "biufM" and not isinstance(index, pd.MultiIndex)
        values = pa.array(index if plain else [str(label) for label in index])
        texts = tuple(as_text(values, dim).to_pylist())
        if len({*map(spelled, texts)} - {None}) < size:
            raise InputError(
                f"dim {dim!r} has empty or repeated labels; drop its coordinate or make them distinct"
            )
        categories.append(Categories(str(dim), texts, type_name(values.type), exact=not plain))
    return categories


def _log_likelihood(chain: Chain, modes: list[int], block: np.ndarray, box: Box) -> Sums:
    cells = np.nonzero(block > 0)
    codes = np.stack([cells[mode] + (box[mode].start + 1) for mode in modes])
    codes = codes.astype(np.min_scalar_type(max(map(len, chain.cores))))
    return [np.array(block[cells] @ chain.log_prob(codes))]


def divergence(
    chain: Chain, categories: Mapping[str, pd.Index], order: Sequence[str], counts: object
) -> float:
    """KL(p ‖ chain) = −Σ p·log chain − H(p), where p is `counts` scaled to sum to 1."""
    dims = tuple(categories)
    labels = Labels(dims, tuple(map(len, categories.values())), xr.Coordinates(dict(categories)))
    kernel = partial(_log_likelihood, chain, [dims.index(name) for name in order])
    totals = measure(
        Source.of(labels.match(counts)), labels, [Pass(kernel, [position(len(dims))], PassSpec([Total()]))]
    )
    return max(0.0, float(-totals.further[0] / totals.total - totals.entropy))
