"""The operations as Python functions."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tnd.api import catalog
from tnd.api.operation import Call

if TYPE_CHECKING:
    import xarray as xr

    from tnd.evaluation.rank import RankSelection
    from tnd.models.decompositions.cp import CpModel
    from tnd.models.decompositions.svd import SvdModel
    from tnd.models.decompositions.tt import TtModel
    from tnd.models.decompositions.tucker import TuckerModel
    from tnd.models.density.model import DensityModel
    from tnd.models.embedding.model import EmbeddingModel

_INPUT_NOTE = "\n\n`input` is a DataArray, a dask array, a NumPy array or a path."

svd: "Callable[..., SvdModel]" = catalog.SVD.function(
    "svd",
    """Truncated SVD of the matrix whose rows are the dims `rows` and whose columns are the other dims.

    With `center=True` this is PCA. `input` is a DataArray, a dask array, a NumPy array or a path.
    The method is block Krylov iteration (Musco and Musco, 2015).
    """,
)
tucker: "Callable[..., TuckerModel]" = catalog.TUCKER.function(
    "tucker",
    "Tucker decomposition: a small core, and an orthonormal factor for each compressed dim." + _INPUT_NOTE,
)
tt: "Callable[..., TtModel]" = catalog.TT.function(
    "tt",
    "Tensor-train decomposition by TT-SVD (Oseledets, 2011): one three-way core for each dim." + _INPUT_NOTE,
)
cp: "Callable[..., CpModel]" = catalog.CP.function(
    "cp",
    "CP decomposition: a weighted sum of `rank` outer products of unit vectors." + _INPUT_NOTE,
)
evaluate: "Callable[..., xr.Dataset]" = catalog.EVALUATE.function(
    "evaluate",
    "The relative, RMS and largest error of `model` on `input`, and its compression ratio, from one pass.",
)
select_rank: "Callable[..., RankSelection]" = catalog.SELECT_RANK.function(
    "select_rank",
    """Fit a decomposition at several ranks, judge each on held-out data, and suggest one.

    The result has a `table` of errors and diagnostics, the `suggested` rank, and all the `models`.
    """,
)
generate: "Callable[..., xr.DataArray]" = catalog.GENERATE.function(
    "generate", "A lazy synthetic tensor: a CP model with Gaussian factors, plus Gaussian noise."
)
fit_density: "Callable[..., DensityModel]" = catalog.DENSITY.function(
    "fit_density",
    """Learn the joint distribution of a table's categorical columns (Glasser et al., NeurIPS 2019).

    `input` is a path, an `open_table` result, a pandas or dask frame, or a 2-D array. Empty cells are
    summed out. The model and its samples can reveal training rows.
    """,
)
fit_pmf: "Callable[..., DensityModel]" = catalog.PMF.function(
    "fit_pmf",
    """Fit a density model to a non-negative tensor, scaled to sum to 1. Each dim becomes a column.

    `input` is a DataArray, a dask array, a NumPy array or a path. `info.loss` is KL(tensor ‖ model).
    """,
)
fit_embedding: "Callable[..., EmbeddingModel]" = catalog.EMBED.function(
    "fit_embedding",
    """Learn a vector for each index of each dim, with a network that predicts a cell from its vectors.

    `input` is a tensor with NaN for missing cells (a DataArray, a dask or NumPy array, or a path), an image
    file, or a long table (a path or a frame) whose column of values `variable` names. The idea is from
    Roy Lederman's DeepTensor.
    """,
)


def ingest(source: Any, output: str | os.PathLike[str], *, overwrite: bool = False, **options: Any) -> Any:
    """Copy a tensor or a table (a path, an array or a frame) to zarr in bounded memory, and open that.

    A tensor is opened as by `open_tensor`, with its options, and `chunks` sets the chunk sizes. An
    interrupted copy of files goes on where it stopped, unless they have changed.

    With `variable` or `dim_names`, a CSV or Parquet file is a long table of a tensor's cells. Any other table
    becomes integer codes: `columns`, `exclude` and `counts` choose columns as for `fit_density`, and `keep`
    names those, such as an id, that ride along as they are.
    """
    return Call(catalog.INGEST, options, output, overwrite).run({"input": source})


def report(
    input: Any, output: str | os.PathLike[str], *, title: str | None = None, overwrite: bool = False
) -> None:
    """Write one self-contained HTML page.

    `input` is a model, what `evaluate`, `select_rank` or `run` returned, a dict of such results by name, or
    the path of a saved result or of a pipeline's output folder.
    """
    Call(catalog.REPORT, {"title": title}, output, overwrite).run({"input": input})
