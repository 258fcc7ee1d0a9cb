"""Options that say where the work runs."""

from pydantic import Field

from tnd.options.base import Count, Options


class ClusterOptions(Options):
    cluster: str = Field("threads", description="threads, local, or the address of a dask scheduler.")
    workers: Count | None = Field(None, description="The number of threads, or of local worker processes.")
    memory: int | str | None = Field(
        None, description="The run's total memory, such as 2GiB. Default: half of what is available."
    )
