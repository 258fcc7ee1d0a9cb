"""The operations on tensors and their decompositions, and their Python functions."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tnd.api.operation import MEASURES_OUTPUT, MODEL, MODEL_OUTPUT, TENSOR, TENSOR_OUTPUT, Operation, Output
from tnd.options.base import Options
from tnd.options.data import EvaluateOptions, GenerateOptions, WriteOptions
from tnd.options.decomposition import (
    CpOptions,
    SelectRankOptions,
    SvdOptions,
    TransformOptions,
    TruncateOptions,
    TtOptions,
    TuckerOptions,
)
from tnd.options.presenting import ReconstructOptions
from tnd.options.selection import SelectOptions

if TYPE_CHECKING:
    import xarray as xr

    from tnd.evaluation.rank import RankSelection
    from tnd.models.decompositions.cp import CpModel
    from tnd.models.decompositions.svd import SvdModel
    from tnd.models.decompositions.tt import TtModel
    from tnd.models.decompositions.tucker import TuckerModel


def _decomposition(name: str, description: str, options: type[Options]) -> Operation:
    method = f"tnd.decomposition.{name}:METHOD"
    return Operation(
        name, description, {"input": TENSOR}, options, f"{method}.fit", MODEL_OUTPUT, f"{method}.plan"
    )


SVD = _decomposition("svd", "Truncated SVD of an unfolding (PCA, EOFs).", SvdOptions)
TUCKER = _decomposition("tucker", "Tucker decomposition, by rank or by error.", TuckerOptions)
TT = _decomposition("tt", "Tensor-train decomposition, by rank or by error.", TtOptions)
CP = _decomposition("cp", "CP (PARAFAC) decomposition.", CpOptions)
EVALUATE = Operation(
    "evaluate",
    "Measure a decomposition's error on a tensor, in one pass.",
    {"model": MODEL, "input": TENSOR},
    EvaluateOptions,
    "tnd.evaluation.measures:evaluate",
    MEASURES_OUTPUT,
)
RECONSTRUCT = Operation(
    "reconstruct",
    "Write the tensor that a model stands for, or a part of it.",
    {"model": MODEL},
    ReconstructOptions,
    "tnd.api.results:unchanged",
    Output(
        "tensor",
        ".zarr",
        "tnd.api.results:write_reconstruction",
        replaceable="tnd.storage.formats.netcdf_output:is_own_tensor",
        formats={"netcdf": ".nc"},
    ),
)
SELECT_RANK = Operation(
    "select-rank",
    "Fit CP at several ranks, judge each on held-out data, and suggest one.",
    {"input": TENSOR},
    SelectRankOptions,
    "tnd.evaluation.rank:select_rank",
    MEASURES_OUTPUT,
    "tnd.evaluation.rank:plan",
)
TRANSFORM = Operation(
    "transform",
    "Write the scores of new samples on a fitted decomposition.",
    {"model": MODEL, "input": TENSOR},
    TransformOptions,
    "tnd.api.results:transform",
    TENSOR_OUTPUT,
)
IMPUTE_TENSOR = Operation(
    "impute",
    "Write a tensor with its missing cells filled in.",
    {"model": MODEL, "input": TENSOR},
    WriteOptions,
    "tnd.api.results:impute",
    TENSOR_OUTPUT,
)
TRUNCATE = Operation(
    "truncate",
    "Lower the rank of an SVD, Tucker or TT model, without the data.",
    {"model": MODEL},
    TruncateOptions,
    "tnd.api.results:truncate",
    MODEL_OUTPUT,
    heavy=False,
)
GENERATE = Operation(
    "generate",
    "Write a synthetic tensor of known CP rank.",
    {},
    GenerateOptions,
    "tnd.evaluation.synthetic:generate",
    TENSOR_OUTPUT,
)
OPEN = Operation(
    "open",
    "Open a tensor, and describe it.",
    {"path": TENSOR},
    Options,
    "tnd.api.results:unchanged",
    heavy=False,
)
SELECT = Operation(
    "select",
    "Take part of a tensor by its labels, without copying it.",
    {"input": TENSOR},
    SelectOptions,
    "tnd.api.results:select",
    heavy=False,
)

svd: "Callable[..., SvdModel]" = SVD.function(
    "svd",
    """Truncated SVD of the matrix whose rows are the dims `rows` and whose columns are the other dims.

    With `center=True` this is PCA. `input` is a DataArray, a dask array, a NumPy array or a path.
    The method is block Krylov iteration (Musco and Musco, 2015).
    """,
)
tucker: "Callable[..., TuckerModel]" = TUCKER.function(
    "tucker",
    """Tucker decomposition: a small core, and an orthonormal factor for each compressed dim.

    `input` is a DataArray, a dask array, a NumPy array or a path.
    """,
)
tt: "Callable[..., TtModel]" = TT.function(
    "tt",
    """Tensor-train decomposition by TT-SVD (Oseledets, 2011): one three-way core for each dim.

    `input` is a DataArray, a dask array, a NumPy array or a path.
    """,
)
cp: "Callable[..., CpModel]" = CP.function(
    "cp",
    """CP decomposition: a weighted sum of `rank` outer products of unit vectors.

    `input` is a DataArray, a dask array, a NumPy array or a path.
    """,
)
evaluate: "Callable[..., xr.Dataset]" = EVALUATE.function(
    "evaluate",
    "The relative, RMS and largest error of `model` on `input`, and its compression ratio, from one pass.",
)
select_rank: "Callable[..., RankSelection]" = SELECT_RANK.function(
    "select_rank",
    """Fit CP at several ranks and from several starts on shared passes, and suggest a rank.

    The result has a `table` of errors and diagnostics, the `suggested` rank, and all the `models`.
    """,
)
generate: "Callable[..., xr.DataArray]" = GENERATE.function(
    "generate", "A lazy synthetic tensor: a CP model with Gaussian factors, plus Gaussian noise."
)
