"""The operations on learned embeddings, and their Python function."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tnd.api.density import ROWS_OUTPUT, TABLE
from tnd.api.operation import MODEL, MODEL_OUTPUT, InputKind, Operation
from tnd.options.embedding import EmbeddingOptions, PredictOptions

if TYPE_CHECKING:
    from tnd.models.embedding.model import EmbeddingModel

_STEPS = "tnd.api.embedding_steps"

# The fit opens its input itself: how a table is read depends on `channel`, and frames take its options too.
_CELLS = InputKind("table or tensor", f"{_STEPS}:existing", many=True)

EMBED = Operation(
    "embed",
    "Learn a vector for each index, and a network that predicts cells.",
    {"input": _CELLS},
    EmbeddingOptions,
    f"{_STEPS}:fit_embedding",
    MODEL_OUTPUT,
    f"{_STEPS}:plan",
)
PREDICT = Operation(
    "predict",
    "Write an embedding's values at the cells that a table lists.",
    {"model": MODEL, "input": TABLE},
    PredictOptions,
    f"{_STEPS}:predict",
    ROWS_OUTPUT,
)

fit_embedding: "Callable[..., EmbeddingModel]" = EMBED.function(
    "fit_embedding",
    """Learn a vector for each index of each dim, with a network that predicts a cell from its vectors.

    `input` is a tensor with NaN for missing cells (a DataArray, a dask or NumPy array, or a path), an image
    file, or a long table (a path or a frame) whose column of values `variable` names. The idea is from
    Roy Lederman's DeepTensor.
    """,
)
