"""Factorize labelled tensors that are too large for memory.

Names are imported on first use, so that `import tnd` loads no heavy library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tnd.errors import ClusterError as ClusterError
from tnd.errors import InputError as InputError
from tnd.errors import MemoryBudgetError as MemoryBudgetError
from tnd.errors import TndError as TndError

if TYPE_CHECKING:
    from tnd.api.density import fit_density as fit_density
    from tnd.api.density import fit_pmf as fit_pmf
    from tnd.api.embedding import fit_embedding as fit_embedding
    from tnd.api.ingest import ingest as ingest
    from tnd.api.loading import load_model as load_model
    from tnd.api.presenting import report as report
    from tnd.api.tensors import cp as cp
    from tnd.api.tensors import evaluate as evaluate
    from tnd.api.tensors import generate as generate
    from tnd.api.tensors import select_rank as select_rank
    from tnd.api.tensors import svd as svd
    from tnd.api.tensors import tt as tt
    from tnd.api.tensors import tucker as tucker
    from tnd.engine.progress import show_progress as show_progress
    from tnd.evaluation.rank import RankSelection as RankSelection
    from tnd.models.decompositions.conversion import from_tensorly as from_tensorly
    from tnd.models.decompositions.cp import CpModel as CpModel
    from tnd.models.decompositions.svd import SvdModel as SvdModel
    from tnd.models.decompositions.tt import TtModel as TtModel
    from tnd.models.decompositions.tucker import TuckerModel as TuckerModel
    from tnd.models.density.model import DensityModel as DensityModel
    from tnd.models.embedding.model import EmbeddingModel as EmbeddingModel
    from tnd.pipeline.jobs.job import Job as Job
    from tnd.pipeline.jobs.job import list_jobs as list_jobs
    from tnd.pipeline.jobs.submit import submit as submit
    from tnd.pipeline.runner import run as run
    from tnd.pipeline.script import params as params
    from tnd.storage.tables.base import Table as Table
    from tnd.storage.tables.opening import open_table as open_table
    from tnd.storage.tensors import open_tensor as open_tensor

_EXPORTS = {
    "api.density": ["fit_density", "fit_pmf"],
    "api.embedding": ["fit_embedding"],
    "api.ingest": ["ingest"],
    "api.loading": ["load_model"],
    "api.presenting": ["report"],
    "api.tensors": ["cp", "evaluate", "generate", "select_rank", "svd", "tt", "tucker"],
    "engine.progress": ["show_progress"],
    "evaluation.rank": ["RankSelection"],
    "models.decompositions.conversion": ["from_tensorly"],
    "models.decompositions.cp": ["CpModel"],
    "models.density.model": ["DensityModel"],
    "models.embedding.model": ["EmbeddingModel"],
    "models.decompositions.svd": ["SvdModel"],
    "models.decompositions.tt": ["TtModel"],
    "models.decompositions.tucker": ["TuckerModel"],
    "pipeline.jobs.job": ["Job", "list_jobs"],
    "pipeline.jobs.submit": ["submit"],
    "pipeline.runner": ["run"],
    "pipeline.script": ["params"],
    "storage.tables.base": ["Table"],
    "storage.tables.opening": ["open_table"],
    "storage.tensors": ["open_tensor"],
}
_HOMES = {name: f"tnd.{module}" for module, names in _EXPORTS.items() for name in names}

__all__ = ["ClusterError", "InputError", "MemoryBudgetError", "TndError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("tnd")
    if name not in _HOMES:
        raise AttributeError(f"module 'tnd' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
