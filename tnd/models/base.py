"""What every fitted model has: a record of its fit, a summary, and a way to be saved."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from importlib.metadata import version
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, ClassVar, Self

import xarray as xr

from tnd.errors import InputError
from tnd.plots.markup import format_summary, notebook_view
from tnd.storage.arrays.opened import stamps_behind
from tnd.storage.files import changes
from tnd.storage.files.locations import locate
from tnd.storage.output import replacement, saved
from tnd.storage.output.destination import Destination, require_store_name

if TYPE_CHECKING:
    from tnd.plots.sheet import Sheet


@cache
def _library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("tnd", "numpy", "dask", "xarray", "zarr")}


def _digests_of_inputs() -> tuple[str, ...]:
    return tuple(digest for stamp in changes.watched() for digest in stamp.digests)


@dataclass(frozen=True, kw_only=True)
class FitInfo:
    """How a fit went."""

    method: str
    #: ‖x − model‖ / ‖x‖ after any centring, for a decomposition.
    relative_error: float | None = None
    #: The final value of the objective, for a model that minimises something else.
    loss: float | None = None
    #: Full reads of the source.
    passes: int
    seconds: float
    #: "converged", "exact" (a direct method) or the limit that ended the fit, such as "max_iter".
    stop_reason: str
    #: The error or loss after each iteration.
    history: tuple[float, ...] = field(default=(), repr=False)
    #: Further figures for the summary, such as the RMS error.
    details: dict[str, Any] = field(default_factory=dict, repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    #: The paths that the data was read from.
    inputs: tuple[str, ...] = field(default=(), repr=False)
    #: Of their sizes and times, by which the data is known after it has been moved.
    input_digests: tuple[str, ...] = field(default_factory=_digests_of_inputs, repr=False)
    versions: dict[str, str] = field(default_factory=_library_versions, repr=False)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        # A later tnd may record more, within the same format version.
        known = {each.name: record[each.name] for each in fields(cls) if each.name in record}
        known |= {"history": tuple(record["history"]), "inputs": tuple(record["inputs"])}
        return cls(**{**known, "input_digests": tuple(record.get("input_digests", ()))})

    def summary(self) -> dict[str, Any]:
        figures = {"method": self.method, "relative_error": self.relative_error, "loss": self.loss}
        figures |= self.details
        figures |= {"passes": self.passes, "seconds": self.seconds, "stop_reason": self.stop_reason}
        return {name: value for name, value in figures.items() if value is not None}


class Model(ABC):
    #: The name under which this type is saved, and which `load_model` knows.
    kind: ClassVar[str]
    #: How an error asks for this type.
    description: ClassVar[str]
    info: FitInfo

    def _format_version(self) -> int:
        return saved.FIRST_VERSION

    @abstractmethod
    def summary(self) -> dict[str, Any]:
        """The figures that describe the model, as JSON values."""

    @abstractmethod
    def to_saved(self) -> tuple[xr.Dataset, dict[str, Any]]:
        """The arrays, and whatever else `from_saved` needs."""

    @classmethod
    @abstractmethod
    def from_saved(cls, dataset: xr.Dataset, structure: dict[str, Any], info: FitInfo) -> Self: ...

    def sheet(self, **choices: Any) -> "Sheet":
        """The panels that `plot` and reports draw. matplotlib is imported only here."""
        return resolve_name(f"tnd.plots.{self.kind}:{self.kind}")(self, **choices)

    @classmethod
    def require(cls, model: Any, advice: str = "") -> Self:
        """`model`, which must be of this type."""
        if not isinstance(model, cls):
            kind = getattr(model, "kind", type(model).__name__)
            raise InputError(f"this needs {cls.description}, not one of the kind {kind}{advice}")
        return model

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Load a saved model of this type."""
        return read_model(path, lambda kind: cls)

    def sparing_inputs(self, destination: Destination) -> Destination:
        """`destination`, made to refuse the data that the model was fitted to."""
        inputs = tuple(dict.fromkeys([*destination.inputs, *self.info.inputs]))
        return replace(destination, inputs=inputs, digests=(*destination.digests, *self.info.input_digests))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Save as a zarr group. `overwrite` replaces an earlier model, and never anything else."""
        require_store_name(path)
        dataset, structure = self.to_saved()
        record = {"model": self.kind, "structure": structure, "info": asdict(self.info)}
        destination = Destination(path, "model", overwrite, self.info.inputs)
        with destination.made_from(stamps_behind(dataset)).staged_store() as staging:
            saved.write(staging, dataset, "model", {**record, "format_version": self._format_version()})

    def __repr__(self) -> str:
        return f"<tnd.{type(self).__name__}>\n{format_summary(self.summary(), '  ')}"

    def _repr_html_(self) -> str:
        return notebook_view(f"tnd.{type(self).__name__}", self.summary())


def read_model(path: str | os.PathLike[str], type_of: Callable[[str], type[Model]]) -> Any:
    """The model saved at `path`, as the type that `type_of` gives for its kind."""
    location = locate(path)
    marker = changes.InputStamp([replacement.latest_complete(location) / "zarr.json"])
    dataset, record = saved.read(location, "model")
    model_type = type_of(record["model"])
    if record["model"] != model_type.kind:
        raise InputError(f"{path} holds a model of the kind {record['model']}, not {model_type.kind}")
    with saved.naming_damage(path):
        model = model_type.from_saved(dataset, record["structure"], FitInfo.from_record(record["info"]))
    marker.check()  # or it could have parts of two models
    return model
