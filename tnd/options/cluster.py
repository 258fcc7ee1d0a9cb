"""Options that say where the work runs, and the profile files that describe a cluster."""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tnd.errors import InputError, unknown_name
from tnd.options.base import Count, Options

QUEUES = ("slurm", "pbs")
_NAMED = ("threads", "local", *QUEUES)


class ClusterOptions(Options):
    cluster: str = Field(
        "threads", description="threads, local, slurm, pbs, a dask scheduler's address, or a profile file."
    )
    workers: Count | None = Field(None, description="The number of threads, or of worker processes to start.")
    memory: int | str | None = Field(
        None, description="The run's total memory, such as 2GiB. Default: half of what is available."
    )

    @property
    def is_address(self) -> bool:
        return bool(re.fullmatch(r"\w+://.+|[^/\\]*:\d+", self.cluster))

    def anchored(self, folder: Path) -> Self:
        """With a profile's path made absolute."""
        if self.cluster in _NAMED or self.is_address:
            return self
        return self.model_copy(update={"cluster": str(folder / Path(self.cluster).expanduser())})

    def profile(self) -> "Profile | None":
        """The cluster to start, if any."""
        if self.is_address and self.workers is not None:
            raise InputError("workers applies to clusters that tnd starts; a running cluster has its own")
        if self.cluster == "threads" or self.is_address:
            return None
        given = self.model_dump(include={"workers", "memory"}, exclude_none=True)
        if self.cluster in _NAMED:
            return Profile.parse({"type": self.cluster, **given})
        path = Path(self.cluster).expanduser()
        if not path.is_file():
            raise InputError(
                f"cluster {self.cluster!r} is no profile file and no address such as tcp://host:8786, "
                f"and it is an {unknown_name('name', path.name, _NAMED)}"
            )
        return _read_profile(path, given)


def _nested(options: type[Options]) -> BeforeValidator:
    return BeforeValidator(lambda value: options.parse(value) if isinstance(value, dict) else value)


class Adapt(Options):
    minimum: Count = Field(1, description="The fewest workers, 1 or more.")
    maximum: Count = Field(description="The most workers, 1 or more.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.minimum > self.maximum:
            raise ValueError("minimum is above maximum")
        return self


class Driver(Options):
    cores: Count = Field(1, description="Its cores.")
    memory: int | str | None = Field(None, description="Its memory. Default: that of a job of workers.")
    walltime: int | str | None = Field(None, description="Its time limit. Default: that of the workers.")
    queue: str | None = Field(None, description="Its partition. Default: that of the workers.")
    directives: tuple[str, ...] | None = Field(
        None, description="A list of further sbatch options. Default: those of the workers."
    )


class Profile(Options):
    type: str = Field(description="local, slurm, pbs, or a dask cluster class as module:Class.")
    workers: Count | None = Field(None, description="The number of worker processes.")
    adapt: Annotated[Adapt | None, _nested(Adapt)] = Field(
        None, description="Scale with the load, as {minimum: 1, maximum: 8}."
    )
    memory: int | str | None = Field(None, description="The driver's memory budget; for local, the run's.")
    options: dict[str, Any] = Field({}, description="A mapping of arguments for the cluster class.")
    driver: Annotated[Driver, _nested(Driver)] = Field(
        default_factory=lambda: Driver.parse({}),
        description="The Slurm job that `tnd submit` runs the steps in.",
    )
    tls: bool = Field(True, description="Whether connections between hosts must use TLS.")
    wait: float = Field(3600, gt=0, description="The seconds to wait while there is no worker.")

    @field_validator("options")
    @classmethod
    def _as_arguments(cls, options: dict[str, Any]) -> dict[str, Any]:
        """dask's configuration files spell them with hyphens."""
        return {name.replace("-", "_"): value for name, value in options.items()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.type not in _NAMED[1:] and not re.fullmatch(r"[\w.]+[.:]\w+", self.type):
            raise ValueError(f"{unknown_name('type', self.type, _NAMED[1:])} (or give module:Class)")
        if self.workers is not None and self.adapt is not None:
            raise ValueError("give either workers or adapt")
        if self.type == "local" and self.options:
            raise ValueError("local takes no options; for those, use the type distributed:LocalCluster")
        if self.type != "slurm" and "driver" in self.model_fields_set:
            raise ValueError("driver applies only to slurm")
        return self


def _read_profile(path: Path, given: dict[str, Any]) -> Profile:
    from tnd.options.yaml_file import parse_yaml, read_small

    document = parse_yaml(read_small(path, "profile"), f"the profile {path}")
    if not isinstance(document, dict):
        raise InputError(f"the profile {path} must be a mapping with the key 'type'")
    try:
        return Profile.parse({**document, **given, **({"adapt": None} if "workers" in given else {})})
    except InputError as error:
        raise InputError(f"the profile {path}: {error}") from error
