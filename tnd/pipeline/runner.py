"""Runs a pipeline's steps in order, on one cluster."""

import os
from pathlib import Path
from typing import Any

from tnd.api.call import Call
from tnd.cluster.connect import connect
from tnd.options.cluster import ClusterOptions
from tnd.pipeline.file import Pipeline, in_step, read_pipeline


def run(path: str | os.PathLike[str], *, overwrite: bool = False, **cluster: Any) -> dict[str, Any]:
    """Run a pipeline file, and return each step's result by name.

    `cluster`, `workers` and `memory` replace the file's own settings. `overwrite` replaces earlier results.
    """
    pipeline = read_pipeline(Path(path).expanduser())
    # Another cluster has no use for the file's number of workers.
    settings = cluster if "cluster" in cluster else {**pipeline.cluster, **cluster}
    options = ClusterOptions.parse(settings)
    calls = _checked_calls(pipeline, overwrite)
    results: dict[str, Any] = {}
    with connect(options):
        for name, step in pipeline.steps.items():
            given = {key: results[ref] if isinstance(ref, str) else ref for key, ref in step.inputs.items()}
            with in_step(name):
                results[name] = calls[name].run(given)
    return results


def _checked_calls(pipeline: Pipeline, overwrite: bool) -> dict[str, Call]:
    paths = [ref for step in pipeline.steps.values() for ref in step.inputs.values() if isinstance(ref, Path)]
    calls = {}
    for name, step in pipeline.steps.items():
        stored = step.operation.output
        with in_step(name):
            output = pipeline.output / f"{name}{stored.suffix}" if stored else None
            calls[name] = Call(step.operation, step.values, output, overwrite)
            calls[name].destination({str(path): path for path in paths})
    return calls
