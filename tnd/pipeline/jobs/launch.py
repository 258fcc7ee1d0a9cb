"""Starts a job's process, the driver: here, beside a dask worker, or through sbatch."""

import math
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tnd.budget import parse_memory
from tnd.cluster import jobqueue, slurm
from tnd.cluster.checks import check_installation, wait_for_workers
from tnd.options.cluster import ClusterOptions, Driver
from tnd.pipeline.jobs.job import ENDED, REQUEST, Job, local_log
from tnd.storage.files.heartbeat import heartbeat_record
from tnd.storage.files.locations import Location

# -P keeps a stray module in the working directory from being imported.
_DRIVER = ["-P", "-m", "tnd.pipeline.jobs.driver"]
_WORKER_SECONDS = 10


def launcher(cluster: ClusterOptions) -> Callable[[Job], dict[str, Any]]:
    """The function that starts a job on this cluster, and returns how to find its process."""
    profile = cluster.profile()
    if cluster.is_address:
        return partial(_on_scheduler, cluster.cluster)
    if profile and profile.type != "local":
        from tnd.cluster.managed import class_and_arguments

        kind, options = class_and_arguments(profile)
        if profile.type == "slurm":
            return partial(_through_sbatch, profile.driver, kind, options)
    return lambda job: _spawn(job.folder)


def _spawn(folder: Location, *arguments: str, environment: dict[str, str] | None = None) -> dict[str, Any]:
    """Start the driver in a session of its own, so that it outlives the terminal and this process."""
    with local_log(folder).open("ab") as log:
        process = subprocess.Popen(
            [sys.executable, *_DRIVER, str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
    started = {"process": heartbeat_record(process.pid)}
    threading.Thread(target=process.wait, daemon=True).start()
    return started


def _spawn_beside_worker(folder: Location, dask_worker: Any) -> dict[str, Any]:
    """Start the driver with the worker's scheduler address and certificates."""
    files = jobqueue.key_files(dask_worker.security)
    environment = {jobqueue.tls_variable("client", role): path for role, path in files.items()}
    return _spawn(folder, dask_worker.scheduler.address, environment=environment)


def _on_scheduler(address: str, job: Job) -> dict[str, Any]:
    """Start the driver beside a worker. A task could be forgotten, run twice, or die with its worker."""
    from tnd.api.shared_storage import check_shared_storage
    from tnd.cluster.connect import join

    with join(address, set_as_default=False) as client:
        wait_for_workers(client, _WORKER_SECONDS)
        check_installation(client)
        advice = "set TND_JOBS to a folder or a URL that all machines share"
        check_shared_storage(client, [job.folder / REQUEST], advice)
        worker = min(client.nthreads())
        return client.run(_spawn_beside_worker, job.folder, workers=[worker])[worker]


def _through_sbatch(driver: Driver, kind: type, options: dict[str, Any], job: Job) -> dict[str, Any]:
    worker_setting = partial(jobqueue.setting, kind, options)
    memory = parse_memory(driver.memory or worker_setting("memory"))
    values = {
        "job-name": f"tnd-{Path(job.request['path']).stem}",
        "ntasks": 1,
        "cpus-per-task": driver.cores,
        "mem": f"{math.ceil(memory / 2**20)}M",
        "time": driver.walltime or worker_setting("walltime"),
        "partition": driver.queue or worker_setting("queue"),
        "account": worker_setting("account"),
        "output": os.devnull,  # its name would be read as a pattern; the script opens the log itself
    }
    # Later options win, and the workers' own must not rename or resize the driver.
    inherited = worker_setting("job_extra_directives") or () if driver.directives is None else ()
    before, after = map(jobqueue.directive_words, (inherited, driver.directives or ()))
    values |= _timing_flags(job, [*before, *after])
    skipped = tuple(skip for skip in worker_setting("job_directives_skip") or () if skip.startswith("--"))
    flags = [f"--{name}={value}" for name, value in values.items() if value is not None]
    flags = [flag for flag in flags if not flag.startswith(skipped)]
    script = [
        worker_setting("shebang") or "#!/usr/bin/env bash",
        f"exec >>{shlex.quote(str(local_log(job.folder)))} 2>&1",
        *(worker_setting("job_script_prologue") or ()),
        f"exec {jobqueue.python_command(kind, options)} {shlex.join([*_DRIVER, str(job.folder)])}",
    ]
    submitted = slurm.submit("\n".join(script) + "\n", [*before, *flags, *after])
    return {"slurm": submitted.id, "slurm_cluster": submitted.cluster}


def _timing_flags(job: Job, directives: list[str]) -> dict[str, str]:
    """sbatch's flags for `begin` and `after`, so that waiting holds no node."""
    flags = {}
    if job.request["begin"]:
        flags["begin"] = f"now+{max(0, math.ceil(job.request['begin'] - time.time()))}"
    earlier = Job(job.request["after"]) if job.request["after"] else None
    awaited = earlier.slurm_job() if earlier and earlier.status().state not in ENDED else None
    # On another cluster, its id would be that of another job. There, the driver does the waiting.
    if awaited and awaited.cluster == slurm.chosen_clusters(directives):
        flags["dependency"] = f"afterany:{awaited.id}"  # the driver then tells how that one ended
    return flags
