"""Checks a pipeline, writes the job's folder, and starts its process."""

import json
import os
import re
import secrets
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from datetime import time as time_of_day
from pathlib import Path
from typing import Any

from dask.utils import parse_timedelta

from tnd.errors import InputError
from tnd.options.yaml_file import parse_yaml
from tnd.pipeline import runner
from tnd.pipeline.file import Pipeline
from tnd.pipeline.jobs import launch
from tnd.pipeline.jobs.job import ENDED, LAUNCH, REQUEST, SOURCE, Job, jobs_folder, timestamp
from tnd.pipeline.parameters import Settings, parse_settings
from tnd.redaction import redacted
from tnd.storage.files.heartbeat import heartbeat_record
from tnd.storage.files.locations import remove, write_json, write_whole


def submit(
    path: str | os.PathLike[str],
    *,
    set: Settings = (),
    overwrite: bool = False,
    begin: str | datetime | timedelta | None = None,
    after: "str | Job | None" = None,
    **cluster: Any,
) -> Job:
    """Start a pipeline as a job that outlives this process, and return at once.

    It takes the options of `run`, and two more.
    `begin` is a time (`"22:00"`, `"2030-01-31T22:00"`) or a delay (`"+2h"`). With `after`, the job waits
    until that one is done, and fails if that one fails.
    """
    file, text = runner.read_file(path)
    pipeline = runner.load(file, text, set, cluster)
    start = None if begin is None else parse_begin(begin)
    earlier = Job(after) if isinstance(after, str) else after
    if earlier and (state := earlier.status().state) in ENDED and state != "done":
        raise InputError(f"the job {earlier.id} is {state}, so one that comes after it would never run")
    if not isinstance(pipeline, Pipeline):
        runner.refuse_for_script(overwrite)
    elif start is None and earlier is None:  # otherwise its inputs may be yet to come
        pipeline.require_sources()
    _require_no_secrets(parse_settings(_as_json(set)), "the settings")
    if isinstance(pipeline, Pipeline):
        _require_no_secrets(parse_yaml(text, str(file)), f"the values in {file}")
    start_process = launch.launcher(pipeline.cluster)
    request = {
        "path": str(file),
        "set": _as_json(set),
        "overwrite": overwrite,
        "cluster": pipeline.cluster.model_dump(exclude_unset=True),
        "where": pipeline.cluster.cluster,
        "folder": str(Path.cwd()),
        "begin": start,
        "after": earlier and earlier.id,
        "submitted": timestamp(),
        "submitter": heartbeat_record(),
    }
    folder = jobs_folder() / f"{datetime.now():%y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    if isinstance(folder, Path):
        folder.mkdir(mode=0o700, parents=True)
    try:
        write_whole(folder / SOURCE, text)  # so that the file can be edited for the next job
        write_json(folder / REQUEST, request)
        job = Job(folder.name)
        started = start_process(job)
    except BaseException:
        remove(folder)
        raise
    write_json(folder / LAUNCH, started)
    return job


def _require_no_secrets(values: Any, what: str) -> None:
    """Also where no step would use one, as in a default that a setting replaces."""
    if redacted(repr(values)) != repr(values):
        raise InputError(
            f"{what} are kept in the job's folder, so no URL among them can hold a password, a token or a "
            "query; pass it in the environment"
        )


def _as_json(settings: Settings) -> Any:
    plain = dict(settings) if isinstance(settings, Mapping) else settings
    try:
        return json.loads(json.dumps(plain, default=os.fspath))
    except (TypeError, ValueError):
        raise InputError("a job's settings must be numbers, texts, paths, lists and mappings") from None


def parse_begin(begin: str | datetime | timedelta) -> float:
    """Seconds since the epoch. A time without a zone is local, and a time of day is the next such."""
    now = datetime.now()
    try:
        if isinstance(begin, timedelta):
            start = time.time() + begin.total_seconds()
        elif isinstance(begin, datetime):
            start = begin.timestamp()
        elif delay := re.fullmatch(r"(?:now)?\+([\d.]+ ?[a-z]+)", begin):
            start = time.time() + parse_timedelta(delay[1])
        elif re.fullmatch(r"\d\d?:\d\d(:\d\d)?", begin):
            today = datetime.combine(now, time_of_day(*map(int, begin.split(":"))))  # type: ignore[arg-type]
            start = (today if today > now else today + timedelta(days=1)).timestamp()
        else:
            start = time.time() if begin == "now" else datetime.fromisoformat(begin).timestamp()
        timestamp(start)
    except (ValueError, KeyError, TypeError, OverflowError, OSError):
        raise InputError(
            f"begin cannot be {begin!r}: give 22:00, 2030-01-31T22:00 or a delay such as +2h"
        ) from None
    if start < time.time() - 60:
        raise InputError(f"begin is in the past: {timestamp(start)}")
    return start
