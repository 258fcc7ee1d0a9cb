"""Options that say where the work runs, and the profile files that describe a cluster."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tnd.errors import InputError, unknown_name
from tnd.options.base import Count, Options, as_sequence
from tnd.redaction import without_secrets

QUEUES = ("slurm", "pbs")
_NAMED = ("threads", "local", *QUEUES)


class ClusterOptions(Options):
    cluster: str = Field(
        "threads", description="threads, local, slurm, pbs, a dask scheduler's address, or a profile file."
    )
    workers: Count | None = Field(None, description="The number of threads, or of worker processes to start.")
    memory: int | str | None = Field(
        None,
        description="The memory for the run's arrays, such as 2GiB. Python and its libraries take 160 to "
        "500 MiB more, except in local workers, which share this. Default: half of what is available.",
    )

    @property
    def is_address(self) -> bool:
        return bool(re.fullmatch(r"\w+://.+|[^/\\]*:\d+", self.cluster))

    @property
    def _path(self) -> Path:
        return Path(os.path.expanduser(self.cluster))  # noqa: PTH111 (Path's raises for an unknown ~name)

    @model_validator(mode="after")
    def _without_secrets(self) -> Self:
        address = self.cluster if "://" in self.cluster else f"tcp://{self.cluster}"
        if self.is_address and without_secrets(address) != address:
            raise ValueError(
                "a cluster's address cannot hold a password, a token or a query, since it is logged and "
                "saved; for tls://, name your certificates in dask's configuration"
            )
        return self

    def anchored(self, folder: Path) -> Self:
        """With a profile's path made absolute."""
        if self.cluster in _NAMED or self.is_address:
            return self
        return self.model_copy(update={"cluster": str(folder / self._path)})

    def profile(self) -> "Profile | None":
        """The cluster to start, if any."""
        if self.is_address and self.workers is not None:
            raise InputError("workers applies to clusters that tnd starts; a running cluster has its own")
        if self.cluster == "threads" or self.is_address:
            return None
        given = self.model_dump(include={"workers", "memory"}, exclude_none=True)
        if self.cluster in _NAMED:
            return Profile.parse({"type": self.cluster, **given})
        path = self._path
        if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for a name that is too long)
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


_Lines = Annotated[tuple[str, ...], BeforeValidator(as_sequence)]


class QueueSettings(Options):
    """Those of dask-jobqueue's arguments that tnd itself uses."""

    cores: Count = Field(description="The cores of a job of workers, 1 or more.")
    processes: Count | None = Field(None, description="The worker processes in a job, 1 or more.")
    memory: int | str = Field(description="The memory of a job of workers, such as 16GiB.")
    python: str | None = Field(None, description="The path of Python, or a command that starts it.")
    shebang: str | None = Field(None, description="The first line of a job's script.")
    log_directory: str | None = Field(None, description="The folder of the workers' logs.")
    shared_temp_directory: str | None = Field(None, description="The folder of the workers' keys.")
    scheduler_options: dict[str, Any] = Field({}, description="A mapping of arguments for the scheduler.")
    job_script_prologue: _Lines = Field((), description="A list of lines of shell.")
    job_extra_directives: _Lines | dict[str, Any] = Field((), description="A list of options for the queue.")
    job_directives_skip: _Lines = Field((), description="A list of options to leave out.")
    worker_extra_args: Annotated[tuple[str | int | float, ...], BeforeValidator(as_sequence)] = Field(
        (), description="A list of arguments for dask's worker."
    )


class Profile(Options):
    type: str = Field(description="local, slurm, pbs, or a dask cluster class as module:Class.")
    workers: Count | None = Field(None, description="The number of worker processes.")
    adapt: Annotated[Adapt | None, _nested(Adapt)] = Field(
        None, description="Scale with the load, as {minimum: 1, maximum: 8}."
    )
    memory: int | str | None = Field(
        None, description="The memory for the driver's arrays; for local, the workers' too."
    )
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
