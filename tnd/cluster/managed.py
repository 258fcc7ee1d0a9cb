"""Starts the cluster that a profile describes, with TLS between hosts, and stops it afterwards."""

import asyncio
import inspect
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import dask
from dask.utils import parse_timedelta

from tnd.cluster import jobqueue, slurm
from tnd.cluster.checks import count_workers, wait_for_workers
from tnd.errors import ClusterError, InputError, install_command
from tnd.options.cluster import Profile

#: A fit is planned for the workers that are there when it begins, so stragglers get a moment.
_STRAGGLER_SECONDS = 20
_ROLL_CALL_SECONDS = 0.5

log = logging.getLogger("tnd")


def class_and_arguments(profile: Profile) -> tuple[Any, dict[str, Any]]:
    """What would start the cluster. Finding out checks the profile, and starts nothing."""
    kind = jobqueue.cluster_class(profile)
    is_queue = getattr(kind, "job_cls", None) is not None
    arguments = jobqueue.arguments(kind, profile) if is_queue else dict(profile.options)
    parameters = inspect.signature(kind).parameters
    if "dashboard_address" in parameters and not is_queue:
        arguments.setdefault("dashboard_address", "127.0.0.1:0")
    if profile.tls and (is_queue or "security" in parameters):
        arguments.setdefault("security", _security())
    return kind, arguments


def _security() -> Any:
    """The user's own certificates, or else new ones for this cluster alone."""
    from distributed import Security

    if dask.config.get("distributed.comm.tls.ca-file", None):
        return Security(require_encryption=True)
    try:
        return Security.temporary()
    except ImportError:
        raise InputError(f"TLS needs the cryptography package; {install_command('jobqueue')}") from None


@contextmanager
def managed_client(profile: Profile) -> Iterator[Any]:
    from distributed import Client

    kind, arguments = class_and_arguments(profile)
    with _started(kind, arguments) as cluster:
        _require_tls(cluster.scheduler_address, profile)
        with Client(cluster) as client:
            wanted = profile.adapt.minimum if profile.adapt else profile.workers
            if wanted is None and not (getattr(cluster, "worker_spec", None) or count_workers(client)):
                wanted = 1
            if wanted:
                cluster.scale(wanted)
            log.info("waiting for workers at %s", cluster.scheduler_address)
            is_queue = "job_cls" in arguments
            check = partial(_require_jobs, cluster, arguments["log_directory"]) if is_queue else None
            wait_for_workers(client, profile.wait, check)
            deadline = time.monotonic() + _STRAGGLER_SECONDS
            while count_workers(client) < (wanted or 0) and time.monotonic() < deadline:
                time.sleep(0.1)
            log.info("%d workers joined", count_workers(client))
            if profile.adapt:
                cluster.adapt(minimum=profile.adapt.minimum, maximum=profile.adapt.maximum)
            if is_queue:
                _replace_lost_jobs(cluster)
            yield client


@contextmanager
def _started(kind: Any, arguments: dict[str, Any]) -> Iterator[Any]:
    try:
        cluster = kind(**arguments)
    except Exception as error:  # each class has its own
        # dask-jobqueue goes on to list every argument, which may include secrets.
        reason = str(error).partition(" Very likely")[0]
        if isinstance(error.__cause__ or error, TypeError | ValueError | LookupError | AttributeError):
            raise InputError(f"{kind.__name__} refuses the profile's options: {reason}") from None
        raise ClusterError(f"{kind.__name__} cannot start: {reason}") from None
    try:
        with cluster:
            yield cluster
    finally:
        # dask-jobqueue keeps the workers' keys in temporary files, and never closes them.
        for role in ("ca_file", "cert", "key"):
            if file := getattr(cluster, f"_job_{role}", None):
                file.close()


def _require_tls(address: str, profile: Profile) -> None:
    parts = urlsplit(address)
    is_private = parts.scheme in ("tls", "wss", "gateway", "inproc") or parts.hostname in ("127.0.0.1", "::1")
    if profile.tls and not is_private:
        raise InputError(
            f"{profile.type} listens at {address} without TLS, so whoever reaches it can run code as you; "
            "give it certificates, or set tls: false in the profile if its network is closed"
        )


def _replace_lost_jobs(cluster: Any) -> None:
    """Submit another job for one whose workers have all gone, as at its time limit, or that was refused.

    dask at most forgets such a job, and only one of a single process.
    """
    from tornado.ioloop import PeriodicCallback

    patience = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))

    async def roll_call() -> None:
        names = {str(worker["name"]) for worker in cluster.scheduler_info["workers"].values()}
        present = names | {name.rpartition("-")[0] for name in names}  # a job's processes are JOB-0, JOB-1, …
        now = time.monotonic()
        for name in present & cluster.workers.keys():
            cluster.workers[name].last_seen = now
        lost = [name for name, job in cluster.workers.items() if now - (job.last_seen or now) > patience]
        await asyncio.gather(*[cluster.workers.pop(name).close() for name in lost])
        if len(cluster.workers) < len(cluster.worker_spec):
            cluster.scale(jobs=len(cluster.worker_spec))

    cluster.periodic_callbacks["tnd"] = callback = PeriodicCallback(roll_call, 1000 * _ROLL_CALL_SECONDS)
    cluster.sync(roll_call)
    cluster.loop.add_callback(callback.start)


def _require_jobs(cluster: Any, logs: str) -> None:
    """Raise if it is clear that no worker will come."""
    jobs = list(cluster.workers.values())
    for job in jobs:
        if job.refusal:
            raise ClusterError(f"the workers' jobs cannot be submitted: {job.refusal}")
    submitted = [job.slurm_job for job in jobs]
    try:
        are_gone = submitted and all(submitted) and not set(slurm.states(submitted)) & set(slurm.ACTIVE)
    except ClusterError:  # without an answer, the workers may still come
        return
    if are_gone:
        ids = ", ".join(job.id for job in submitted)
        problem = f"the workers' jobs ({ids}) ended before any worker joined"
        raise ClusterError(f"{problem}; see their logs in {logs}")
