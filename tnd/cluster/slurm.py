"""Slurm's own commands. Users' text reaches them as arguments, never through a shell."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from tnd.errors import ClusterError

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
ACTIVE = (*WAITING, "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "COMPLETING", "STAGE_OUT")

_SECONDS = 120
#: Variables that would hide a job from a command or send it to another cluster, and for sbatch, those that
#: would make it block or make many jobs of one. Its others are the user's defaults, such as an account.
_IGNORED = {
    "squeue": r"SQUEUE_.*|SLURM_CLUSTERS",
    "scancel": r"SCANCEL_.*|SLURM_CLUSTERS",
    "sbatch": r"SBATCH_(WAIT|ARRAY_INX)",
}
_SILENCE = re.compile(r"timed out|Unable to contact|Zero Bytes were|Resource temporarily", re.IGNORECASE)


class SilenceError(ClusterError):
    """Slurm is there, and does not answer just now."""


class SlurmJob(NamedTuple):
    id: str
    #: Where `--clusters` sent it. Each cluster numbers its own jobs.
    cluster: str | None = None


def command(name: str, cluster: str | None = None, ignoring: Sequence[str] = ()) -> list[str]:
    """The words that start one of Slurm's commands without the variables that would mislead it."""
    unset = [f"--unset={key}" for key in os.environ if key in ignoring or re.fullmatch(_IGNORED[name], key)]
    return [*(["env", *unset] if unset else []), name, *([f"--clusters={cluster}"] if cluster else [])]


def _call(name: str, cluster: str | None, *arguments: str, script: str = "") -> str:
    words = [*command(name, cluster), *arguments]
    try:
        done = subprocess.run(words, input=script, capture_output=True, text=True, timeout=_SECONDS)
    except FileNotFoundError:
        raise ClusterError(f"{name} is not on the PATH; run this where Slurm's commands are") from None
    except (OSError, ValueError) as error:
        raise ClusterError(f"cannot run {name}: {error}") from error
    except subprocess.TimeoutExpired:
        raise SilenceError(f"{name} did not answer in {_SECONDS} s") from None
    if done.returncode:
        kind = SilenceError if _SILENCE.search(done.stderr) else ClusterError
        raise kind(f"{name} failed: {done.stderr.strip()}")
    return done.stdout


def _call_twice(name: str, cluster: str | None, *arguments: str) -> str:
    """A busy controller lets a request time out now and then."""
    with suppress(SilenceError):
        return _call(name, cluster, *arguments)
    return _call(name, cluster, *arguments)


def chosen_clusters(arguments: Sequence[str]) -> str | None:
    """The value of sbatch's `--clusters` with these arguments, which may name several."""
    given = re.findall(r"(?:^| )(?:--clusters?[= ]|-M ?)(\S+)", " ".join(arguments))
    return given[-1] if given else os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS")


def submit(script: str, arguments: Sequence[str]) -> SlurmJob:
    printed = _call("sbatch", None, "--parsable", *arguments, script=script)
    if not (found := re.search(r"^(\d+)(?:;(\S+))?$", printed, re.MULTILINE)):
        raise ClusterError(f"sbatch printed no job's id: {printed.strip() or 'it printed nothing'}")
    return SlurmJob(*found.groups())


def states(jobs: Sequence[SlurmJob]) -> list[str]:
    """The states of those of the jobs that Slurm still remembers."""
    found = []
    for cluster in {job.cluster for job in jobs}:
        ids = ",".join(job.id for job in jobs if job.cluster == cluster)
        arguments = ["--noheader", "--states=all", "--format=%T", f"--jobs={ids}"]
        try:
            printed = _call_twice("squeue", cluster, *arguments)
        except ClusterError as error:
            if "Invalid job id" not in str(error):
                raise
        else:
            found += re.findall(r"^[A-Z_]+$", printed, re.MULTILINE)  # and not a cluster's heading
    return found


def cancel(job: SlurmJob) -> None:
    _call_twice("scancel", job.cluster, job.id)
