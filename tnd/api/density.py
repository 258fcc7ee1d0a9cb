"""The operations on tables and density models, and their Python functions."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tnd.api.operation import MODEL, MODEL_OUTPUT, TENSOR, InputKind, Operation, Output
from tnd.api.tensors import IMPUTE_TENSOR
from tnd.options.density import DensityOptions, ImputeOptions, PmfOptions, SampleOptions, ScoreOptions
from tnd.options.tables import TableOptions

if TYPE_CHECKING:
    from tnd.models.density.model import DensityModel

_STEPS = "tnd.api.density_steps"

TABLE = InputKind("table", "tnd.storage.tables.opening:open_table", TableOptions)
ROWS_OUTPUT = Output(
    "table", ".parquet", f"{_STEPS}:write_rows", replaceable="tnd.storage.tables.output:is_own_rows"
)

DENSITY = Operation(
    "density",
    "Learn the joint distribution of a table of categories.",
    {"input": TABLE},
    DensityOptions,
    f"{_STEPS}:fit_density",
    MODEL_OUTPUT,
    f"{_STEPS}:plan_density",
)
PMF = Operation(
    "pmf",
    "Fit a density model to a non-negative tensor, by KL.",
    {"input": TENSOR},
    PmfOptions,
    f"{_STEPS}:fit_pmf",
    MODEL_OUTPUT,
    f"{_STEPS}:plan_pmf",
)
SCORE = Operation(
    "score",
    "Write each row's log-probability; the lowest are anomalies.",
    {"model": MODEL, "input": TABLE},
    ScoreOptions,
    f"{_STEPS}:score",
    ROWS_OUTPUT,
)
SAMPLE = Operation(
    "sample",
    "Write rows drawn from a density model.",
    {"model": MODEL},
    SampleOptions,
    f"{_STEPS}:sample",
    ROWS_OUTPUT,
)
IMPUTE = Operation(
    "impute",
    "Write a table, or for a decomposition a tensor, with its missing cells filled in.",
    {"model": MODEL, "input": TABLE},
    ImputeOptions,
    f"{_STEPS}:impute",
    ROWS_OUTPUT,
    on_tensor_models=IMPUTE_TENSOR,
)

fit_density: "Callable[..., DensityModel]" = DENSITY.function(
    "fit_density",
    """Learn the joint distribution of a table's categorical columns (Glasser et al., NeurIPS 2019).

    `input` is a path, an `open_table` result, a pandas or dask frame, or a 2-D array. Empty cells are
    summed out. The model and its samples can reveal training rows.
    """,
)
fit_pmf: "Callable[..., DensityModel]" = PMF.function(
    "fit_pmf",
    """Fit a density model to a non-negative tensor, scaled to sum to 1. Each dim becomes a column.

    `input` is a DataArray, a dask array, a NumPy array or a path. `info.loss` is KL(tensor ‖ model).
    """,
)
