"""Slurm's own commands. Users' text reaches them as arguments, never through a shell."""

import subprocess
from collections.abc import Sequence

from tnd.errors import ClusterError

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
ACTIVE = (*WAITING, "RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING", "COMPLETING", "STAGE_OUT")


def _call(*command: str, script: str = "") -> str:
    try:
        done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=120)
    except FileNotFoundError:
        raise ClusterError(f"{command[0]} is not on the PATH; run this where Slurm's commands are") from None
    except subprocess.TimeoutExpired:
        raise ClusterError(f"{command[0]} did not answer in 120 s") from None
    if done.returncode:
        raise ClusterError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def submit(script: str, arguments: Sequence[str]) -> str:
    return _call("sbatch", "--parsable", *arguments, script=script).split()[-1].partition(";")[0]


def states(jobs: Sequence[str]) -> list[str]:
    """The states of those of the jobs that Slurm still remembers."""
    arguments = ["--noheader", "--states=all", "--format=%T", f"--jobs={','.join(jobs)}"]
    try:
        return _call("squeue", *arguments).split()
    except ClusterError as error:
        if "Invalid job id" in str(error):
            return []
        raise


def cancel(job: str) -> None:
    _call("scancel", job)
