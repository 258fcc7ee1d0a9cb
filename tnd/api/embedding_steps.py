"""What the embedding operations run. Only fitting loads JAX."""

from typing import Any

from tnd.api.loading import with_init_loaded
from tnd.engine.tables.results import RowResult
from tnd.labels.observations import outline
from tnd.models.embedding.cells import predicting
from tnd.models.embedding.model import EmbeddingModel
from tnd.options.embedding import EmbeddingOptions, PredictOptions
from tnd.storage.tables.opening import open_table
from tnd.storage.tensor_files import files_of


def existing(path: Any) -> Any:
    files_of(path)
    return path


def plan(source: Any, options: EmbeddingOptions) -> dict[str, Any]:
    network = options.model_dump(include={"rank", "combine", "hidden"})
    return {"model": "embedding", **network, **outline(source, options, options.channel)}


def fit_embedding(source: Any, options: EmbeddingOptions) -> EmbeddingModel:
    from tnd.embedding import fit

    return fit.fit_embedding(source, with_init_loaded(options))


def predict(model: Any, table: Any, options: PredictOptions) -> RowResult:
    return predicting(EmbeddingModel.require(model), open_table(table), options)
