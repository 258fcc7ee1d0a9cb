"""Keeps dask from warning about the size of what has to travel anyway, such as a million labels."""

import dask


def large_graphs() -> dask.config.set:
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"})
