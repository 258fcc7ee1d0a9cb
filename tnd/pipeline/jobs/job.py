"""A submitted job, as anyone who can read its folder sees it."""

import os
import re
import signal
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from tnd.cluster import slurm
from tnd.cluster.folders import private_folder
from tnd.errors import ClusterError, InputError, JobTimeoutError, TndError, unknown_name
from tnd.storage.files.heartbeat import is_alive, lease_seconds
from tnd.storage.files.locations import Location, children, locate, read_json, write_whole

#: The submitter writes the first three, the job's own process the next three, and anyone the last.
REQUEST, SOURCE, LAUNCH = "request.json", "pipeline", "launch.json"
STATUS, RESULTS, LOG = "status.json", "results.json", "log"
CANCEL = "cancel"

ENDED = ("done", "failed", "cancelled")
_ID = re.compile(r"\d{6}-\d{6}-[0-9a-f]{4}")
_CANCEL_SECONDS = 30


def jobs_folder() -> Location:
    return locate(os.environ["TND_JOBS"]) if os.environ.get("TND_JOBS") else private_folder("jobs")


def local_log(folder: Location) -> Path:
    """Where a job's process writes. It uploads the file if the job's folder is a URL."""
    return folder / LOG if isinstance(folder, Path) else private_folder("logs") / folder.name


def timestamp(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(seconds or time.time()).astimezone().isoformat(timespec="seconds")


@dataclass(frozen=True)
class JobStatus:
    id: str
    #: "queued", "running", "done", "failed" or "cancelled".
    state: str
    pipeline: str
    cluster: str
    submitted: str
    step: str | None = None
    progress: str | None = None
    error: str | None = None
    started: str | None = None
    ended: str | None = None
    #: The driver's machine and process id.
    host: str | None = None
    pid: int | None = None
    slurm_job: str | None = None

    def summary(self) -> dict[str, Any]:
        return asdict(self)


def _is_open(note: dict[str, Any]) -> bool:
    """Whether the note may not be the last word. The signal that stops a driver is also that of a requeue."""
    return note.get("state") not in ENDED or bool(note.get("signalled"))


def _loss(process: dict[str, Any] | None, alive: bool | None) -> str | None:
    """How a job's process came to be gone, if it is."""
    if alive is None and process and time.time() - process["heard"] > 2 * lease_seconds():
        return f"its process on {process['host']} was last heard of at {timestamp(process['heard'])}"
    return "its process died" if alive is False else None


class Job:
    """A job that `submit` started, by its id."""

    def __init__(self, id: str, jobs: Location | None = None) -> None:
        jobs = jobs or jobs_folder()
        self.id = id
        self.folder = jobs / id
        self.request = read_json(self.folder / REQUEST) if _ID.fullmatch(id) else {}
        if not self.request:
            raise unknown_name("job", id, [location.name for location in children(jobs)][-10:])

    def __repr__(self) -> str:
        return f"tnd.Job({self.id!r})"

    def status(self) -> JobStatus:
        launch = read_json(self.folder / LAUNCH)
        note = read_json(self.folder / STATUS)
        if _is_open(note) and (verdict := self._verdict(launch, note)):
            if verdict["state"] in ENDED:
                note = read_json(self.folder / STATUS)  # it may have ended in good order meanwhile
            if _is_open(note):
                note |= verdict
        process = note.get("process") or launch.get("process") or {}
        return JobStatus(
            self.id,
            note.get("state", "queued"),
            self.request["path"],
            self.request["where"],
            self.request["submitted"],
            **{key: note.get(key) for key in ("step", "progress", "error", "started", "ended")},
            host=process.get("host"),
            pid=process.get("pid"),
            slurm_job=launch.get("slurm"),
        )

    def slurm_job(self) -> slurm.SlurmJob | None:
        launch = read_json(self.folder / LAUNCH)
        return slurm.SlurmJob(launch["slurm"], launch.get("slurm_cluster")) if "slurm" in launch else None

    def _verdict(self, launch: dict[str, Any], note: dict[str, Any]) -> dict[str, Any] | None:
        """What to change in the driver's own note, where its process has gone or Slurm knows better."""
        submitter = None if launch else self.request["submitter"]
        process = note.get("process") or launch.get("process") or submitter
        is_stopped = note.get("state") in ENDED
        alive = False if is_stopped else is_alive(process) if process else None
        ending = None
        if not alive and (job := self.slurm_job()):
            try:
                states = slurm.states([job])
            except slurm.SilenceError:
                return None
            except ClusterError:  # without Slurm at hand, its heartbeat tells
                pass
            else:
                # Slurm may start it again, and until the old process is cleared away, it does not tell.
                if set(states) & set(slurm.WAITING):
                    progress = "requeued by Slurm" if note else None
                    return {"state": "queued", "progress": progress, "error": None, "ended": None}
                if set(states) & set(slurm.ACTIVE):
                    return {"state": "running", "error": None, "ended": None} if is_stopped else None
                ending = f"its Slurm job {job.id} ended{f' as {states[0]}' if states else ''}"
        ending = ending or _loss(process, alive)
        if (ending or not process) and (self.folder / CANCEL).exists():  # if it began, it would stop
            return {"state": "cancelled", "error": None}
        error = f"{ending}; see its log, and submit again to resume"
        return {"state": "failed", "error": error} if ending and not is_stopped else None

    def logs(self) -> str:
        """All that it has printed so far."""
        return self._log_bytes().decode(errors="replace")

    def _log_bytes(self) -> bytes:
        try:
            return (self.folder / LOG).read_bytes()
        except FileNotFoundError:
            return b""

    def follow(self) -> Iterator[bytes]:
        """Its log in pieces as it grows, until the job ends."""
        shown = 0
        for _ in self._polled(None):
            piece = self._log_bytes()[shown:]
            shown += len(piece)
            yield piece

    def results(self) -> dict[str, Any]:
        """The figures of each step of a job that is done."""
        if (state := self.status().state) != "done":
            raise InputError(f"the job {self.id} has no results, since it is {state}")
        return read_json(self.folder / RESULTS)

    def _polled(self, timeout: float | None) -> Iterator[JobStatus]:
        started = time.monotonic()
        while True:
            yield (status := self.status())
            waited = time.monotonic() - started
            if status.state in ENDED or (timeout is not None and waited >= timeout):
                return
            time.sleep(min(0.1 + waited / 20, 5 if timeout is None else min(5, timeout - waited)))

    def wait(self, timeout: float | None = None, check: bool = True) -> JobStatus:
        """Its status once it has ended, or after `timeout` seconds. `check` raises unless it is done."""
        (status,) = deque(self._polled(timeout), maxlen=1)
        if check and status.state not in ENDED:
            raise JobTimeoutError(f"the job {self.id} is still {status.state} after {timeout:g} s")
        if check and status.state != "done":
            raise TndError(
                f"the job {self.id} {f'failed: {status.error}' if status.error else 'was cancelled'}"
            )
        return status

    def cancel(self) -> JobStatus:
        """Stop it, keeping its finished steps and checkpoints. A job that has ended stays as it is."""
        if (status := self.status()).state in ENDED:
            return status
        write_whole(self.folder / CANCEL, b"")  # its process looks for this, on whichever machine
        if job := self.slurm_job():
            slurm.cancel(job)
        self._signal(signal.SIGTERM)
        if self.wait(_CANCEL_SECONDS, check=False).state not in ENDED:
            self._signal(signal.SIGKILL)
        return self.wait(_CANCEL_SECONDS, check=False)

    def _signal(self, number: int) -> None:
        process = read_json(self.folder / LAUNCH).get("process")
        if process and is_alive(process):
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process["pid"], number)


def list_jobs() -> list[Job]:
    """Every submitted job, oldest first."""
    folder = jobs_folder()
    ids = [each.name for each in children(folder) if _ID.fullmatch(each.name) and (each / REQUEST).exists()]
    return sorted((Job(id, folder) for id in ids), key=lambda job: job.request["submitter"]["heard"])
