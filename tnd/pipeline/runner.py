"""Runs a pipeline, be it a YAML file or a Python script."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tnd.errors import InputError
from tnd.options.yaml_file import read_small
from tnd.pipeline.file import Pipeline, read_pipeline
from tnd.pipeline.parameters import Settings, parse_settings
from tnd.pipeline.script import Script


def run(
    path: str | os.PathLike[str],
    *,
    set: Settings = (),
    overwrite: bool = False,
    dry_run: bool = False,
    **cluster: Any,
) -> Mapping[str, Any]:
    """Run the steps of a pipeline that are not done yet, and return each step's result by name.

    `set` changes parameters and options, as in `{"year": 2021, "fit.rank": 8}`. `overwrite` does every step
    anew. `dry_run` returns each step's state and plan instead. `cluster`, `workers` and `memory` replace the
    file's own.
    """
    file, text = read_file(path)
    return perform(load(file, text, set, cluster), overwrite, dry_run)


def read_file(path: str | os.PathLike[str]) -> tuple[Path, bytes]:
    file = Path(path).expanduser().absolute()
    return file, read_small(file, "pipeline")


def load(path: Path, text: bytes, settings: Settings, cluster: Mapping[str, Any]) -> Pipeline | Script:
    given = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in cluster.items()
        if value is not None
    }
    if path.suffix == ".py":
        return Script(path, text, parse_settings(settings), given)
    return read_pipeline(path, text, settings, given)


def perform(pipeline: Pipeline | Script, overwrite: bool, dry_run: bool = False) -> Mapping[str, Any]:
    pipeline.cluster.profile()
    if isinstance(pipeline, Script):
        refuse_for_script(overwrite, dry_run)
        pipeline.run()
        return {}
    from tnd.pipeline.execution import Execution

    execution = Execution(pipeline, overwrite)
    return execution.preview() if dry_run else execution.run()


def refuse_for_script(overwrite: bool, dry_run: bool = False) -> None:
    if dry_run or overwrite:
        raise InputError(
            f"a script has no steps, so {'dry-run' if dry_run else 'overwrite'} does not apply to it"
        )
