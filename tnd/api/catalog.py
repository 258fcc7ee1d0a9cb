"""Every operation. Each is a command and a pipeline step; adding one needs no change to either."""

from dataclasses import replace

from tnd.api.operation import MODEL, InputKind, Operation, Output
from tnd.options import data, decomposition, density, embedding, tables
from tnd.options.base import Options
from tnd.options.tables import OpenDataOptions

TENSOR = InputKind("tensor", "tnd.storage.tensors:open_tensor", OpenDataOptions, many=True)
TABLE = InputKind("table", "tnd.storage.tables.opening:open_table", tables.TableOptions)
_DENSITY_MODEL = replace(MODEL, check="tnd.models.density.model:DensityModel.require")
_EMBEDDING = replace(MODEL, check="tnd.models.embedding.model:EmbeddingModel.require")
_DATA = InputKind("tensor or table", "tnd.api.loading:open_data", OpenDataOptions, many=True)
_ANYTHING = InputKind("tensor, table or model", "tnd.api.loading:open_anything", OpenDataOptions, many=True)
_SUBJECT = InputKind("model, summary, tensor, table or run", "tnd.api.report_steps:open_subject")
# The fit opens its input itself: how a table is read depends on `channel`, and frames take its options too.
_CELLS = InputKind("table or tensor", "tnd.api.embedding_steps:existing", many=True)

MODEL_OUTPUT = Output("model", ".zarr", "tnd.api.results:write_model")
TENSOR_OUTPUT = Output("tensor", ".zarr", "tnd.api.results:write_tensor")
MEASURES_OUTPUT = Output("summary", ".json", "tnd.api.results:write_summary", required=False)
ROWS_OUTPUT = Output(
    "table", ".parquet", "tnd.api.results:write_rows", "tnd.storage.tables.output:is_own_rows"
)


def _decomposition(name: str, description: str, options: type[Options]) -> Operation:
    method = f"tnd.decomposition.{name}:METHOD"
    return Operation(
        name, description, {"input": TENSOR}, options, f"{method}.fit", MODEL_OUTPUT, f"{method}.plan"
    )


SVD = _decomposition("svd", "Truncated SVD of an unfolding (PCA, EOFs).", decomposition.SvdOptions)
TUCKER = _decomposition("tucker", "Tucker decomposition, by rank or by error.", decomposition.TuckerOptions)
TT = _decomposition("tt", "Tensor-train decomposition, by rank or by error.", decomposition.TtOptions)
CP = _decomposition("cp", "CP (PARAFAC) decomposition.", decomposition.CpOptions)
EVALUATE = Operation(
    "evaluate",
    "Measure a decomposition's error on a tensor, in one pass.",
    {"model": MODEL, "input": TENSOR},
    data.EvaluateOptions,
    "tnd.evaluation.measures:evaluate",
    MEASURES_OUTPUT,
)
RECONSTRUCT = Operation(
    "reconstruct",
    "Write the tensor that a model stands for, or a part of it.",
    {"model": MODEL},
    data.ReconstructOptions,
    output=Output(
        "tensor",
        ".zarr",
        "tnd.api.results:write_reconstruction",
        "tnd.storage.formats.netcdf_output:is_own_tensor",
        formats={"netcdf": ".nc"},
    ),
)
SELECT_RANK = Operation(
    "select-rank",
    "Fit a decomposition at several ranks, judge each on held-out data, and suggest one.",
    {"input": TENSOR},
    decomposition.SelectRankOptions,
    "tnd.evaluation.rank:select_rank",
    MEASURES_OUTPUT,
    "tnd.evaluation.rank:plan",
)
TRANSFORM = Operation(
    "transform",
    "Write the scores of new samples on a fitted decomposition.",
    {"model": MODEL, "input": TENSOR},
    decomposition.TransformOptions,
    "tnd.api.results:transform",
    TENSOR_OUTPUT,
)
IMPUTE_TENSOR = Operation(
    "impute",
    "Write a tensor with its missing cells filled in.",
    {"model": MODEL, "input": TENSOR},
    data.WriteOptions,
    "tnd.api.results:impute",
    TENSOR_OUTPUT,
)
TRUNCATE = Operation(
    "truncate",
    "Lower the rank of an SVD, Tucker or TT model, without the data.",
    {"model": MODEL},
    decomposition.TruncateOptions,
    "tnd.api.results:truncate",
    MODEL_OUTPUT,
    heavy=False,
)
GENERATE = Operation(
    "generate",
    "Write a synthetic tensor of known CP rank.",
    {},
    data.GenerateOptions,
    "tnd.evaluation.synthetic:generate",
    TENSOR_OUTPUT,
)
OPEN = Operation("open", "Open a tensor, and describe it.", {"path": TENSOR}, heavy=False)
SELECT = Operation(
    "select",
    "Take part of a tensor by its labels, without copying it.",
    {"input": TENSOR},
    data.SelectOptions,
    "tnd.api.results:select",
    heavy=False,
)
DENSITY = Operation(
    "density",
    "Learn the joint distribution of a table of categories.",
    {"input": TABLE},
    density.DensityOptions,
    "tnd.density.fit:fit_density",
    MODEL_OUTPUT,
    "tnd.density.plans:plan_density",
    loads_init=True,
)
PMF = Operation(
    "pmf",
    "Fit a density model to a non-negative tensor, by KL.",
    {"input": TENSOR},
    density.PmfOptions,
    "tnd.density.pmf:fit_pmf",
    MODEL_OUTPUT,
    "tnd.density.plans:plan_pmf",
    loads_init=True,
)
SCORE = Operation(
    "score",
    "Write each row's log-probability; the lowest are anomalies.",
    {"model": _DENSITY_MODEL, "input": TABLE},
    density.ScoreOptions,
    "tnd.models.density.model:DensityModel.scoring",
    ROWS_OUTPUT,
)
SAMPLE = Operation(
    "sample",
    "Write rows drawn from a density model.",
    {"model": _DENSITY_MODEL},
    density.SampleOptions,
    "tnd.models.density.model:DensityModel.sampling",
    ROWS_OUTPUT,
)
IMPUTE = Operation(
    "impute",
    "Write a table, or for a decomposition a tensor, with its missing cells filled in.",
    {"model": _DENSITY_MODEL, "input": TABLE},
    density.ImputeOptions,
    "tnd.models.density.model:DensityModel.imputing",
    ROWS_OUTPUT,
    on_tensor_models=IMPUTE_TENSOR,
)
EMBED = Operation(
    "embed",
    "Learn a vector for each index, and a network that predicts cells.",
    {"input": _CELLS},
    embedding.EmbeddingOptions,
    "tnd.embedding.fit:fit_embedding",
    MODEL_OUTPUT,
    "tnd.api.embedding_steps:plan",
    loads_init=True,
)
PREDICT = Operation(
    "predict",
    "Write an embedding's values at the cells that a table lists.",
    {"model": _EMBEDDING, "input": TABLE},
    embedding.PredictOptions,
    "tnd.models.embedding.cells:predicting",
    ROWS_OUTPUT,
)
INGEST = Operation(
    "ingest",
    "Copy a tensor to a well-chunked zarr store, or a table to integer codes in zarr.",
    {"input": _DATA},
    tables.IngestOptions,
    output=Output(_DATA.name, ".zarr", "tnd.api.ingest_steps:write", "tnd.api.ingest_steps:is_own_data"),
)
INFO = Operation("info", "Describe a tensor, a table or a saved model.", {"input": _ANYTHING}, heavy=False)
EXPORT = Operation(
    "export",
    "Write a decomposition's factors as a folder of CSV files.",
    {"model": MODEL},
    output=Output(
        "folder of factors",
        ".factors",
        "tnd.api.results:write_factors",
        "tnd.storage.tables.csv_folder:is_own_folder",
    ),
    heavy=False,
)
REPORT = Operation(
    "report",
    "Write one HTML page on a model, stored measures or a pipeline's run.",
    {"input": _SUBJECT},
    data.ReportOptions,
    "tnd.api.report_steps:report",
    Output("report", ".html", "tnd.plots.report:Page.write", "tnd.plots.report:is_own_page"),
    heavy=False,
)

_FITS = (SVD, TUCKER, TT, CP, SELECT_RANK, DENSITY, PMF, EMBED)
_USES = (EVALUATE, RECONSTRUCT, TRANSFORM, TRUNCATE, SCORE, SAMPLE, IMPUTE, PREDICT, EXPORT, REPORT)
_ON_DATA = (INGEST, INFO, GENERATE, OPEN, SELECT)

OPERATIONS: dict[str, Operation] = {operation.name: operation for operation in (*_FITS, *_USES, *_ON_DATA)}
