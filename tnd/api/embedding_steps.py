"""What `embed` checks and plans without loading JAX."""

from typing import Any

from tnd.labels.observations import outline
from tnd.options.embedding import EmbeddingOptions
from tnd.storage.tensors import files_of


def existing(path: Any) -> Any:
    files_of(path)
    return path


def plan(source: Any, options: EmbeddingOptions) -> dict[str, Any]:
    network = options.model_dump(include={"rank", "combine", "hidden"})
    return {"model": "embedding", **network, **outline(source, options, options.channel)}
