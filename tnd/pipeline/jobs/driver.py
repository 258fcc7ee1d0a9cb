"""A job's own process: `python -m tnd.pipeline.jobs.driver FOLDER [SCHEDULER]`."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from tnd.engine.progress import ConsoleProgress, reporting_to
from tnd.errors import TndError
from tnd.pipeline import runner
from tnd.pipeline.interrupts import keeping_interrupts
from tnd.pipeline.jobs.job import CANCEL, LOG, RESULTS, SOURCE, STATUS, Job, local_log, timestamp
from tnd.pipeline.strict_json import strict
from tnd.redaction import redacted
from tnd.storage.files.heartbeat import heartbeat, heartbeat_record
from tnd.storage.files.locations import locate, write_json, write_whole

_BEAT_SECONDS, _BEAT_SECONDS_REMOTE = 1.0, 3.0
_STOP_SECONDS = 60

log = logging.getLogger("tnd")


class _Reporter(ConsoleProgress):
    """Keeps the job's status file up to date."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job
        self._writing = threading.Lock()
        self._status: dict[str, Any] = {"state": "queued"}
        self._uploaded = 0

    def notice_step(self, record: logging.LogRecord) -> bool:
        if hasattr(record, "step"):
            self._status["step"] = record.step
            self.begin("", 1)
            self.note("")
        return True

    def update(self, **fields: Any) -> None:
        with self._writing:
            if self._label and self._status["state"] == "running":
                done = min(self._done / self._total, 1)
                fields.setdefault("progress", f"{self._label} {done:.0%} {self._note}".strip())
            self._status |= fields
            own_log = local_log(self._job.folder)
            if not isinstance(self._job.folder, Path) and own_log.stat().st_size != self._uploaded:
                content = own_log.read_bytes()
                write_whole(self._job.folder / LOG, content)
                self._uploaded = len(content)
            write_json(self._job.folder / STATUS, {**self._status, "process": heartbeat_record()})

    def beat(self) -> None:
        if (self._job.folder / CANCEL).exists():
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        self.update()


def _stop(number: int, frame: FrameType | None) -> None:
    """Raise an interrupt, which saves the fit's state and stops the workers, and ignore further signals."""
    _ignore_stops()
    deadline = threading.Timer(_STOP_SECONDS, os._exit, [1])
    deadline.daemon = True
    deadline.start()
    raise KeyboardInterrupt(signal.Signals(number).name)


def _ignore_stops() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to child processes


def _wait_for_turn(job: Job, reporter: _Reporter) -> None:
    if begin := job.request["begin"]:
        reporter.update(progress=f"begins at {timestamp(begin)}")
        while (left := begin - time.time()) > 0:
            time.sleep(min(left, 10))  # the machine may be suspended meanwhile
    if after := job.request["after"]:
        reporter.update(progress=f"waits for the job {after}")
        Job(after, job.folder.parent).wait()


def _work(job: Job, reporter: _Reporter, scheduler: str | None) -> None:
    request = job.request
    reporter.update()
    _wait_for_turn(job, reporter)
    reporter.update(state="running", started=timestamp(), progress=None)
    with suppress(OSError):  # another machine may lack it
        os.chdir(request["folder"])
    cluster = request["cluster"] | ({"cluster": scheduler} if scheduler else {})
    pipeline = runner.load(Path(request["path"]), (job.folder / SOURCE).read_bytes(), request["set"], cluster)
    with reporting_to(reporter):
        results = runner.perform(pipeline, request["overwrite"])
    write_json(job.folder / RESULTS, strict(getattr(results, "summaries", {})))


def main(folder: str, scheduler: str | None = None) -> int:
    location = locate(folder)
    job = Job(location.name, location.parent)
    reporter = _Reporter(job)
    handler = logging.StreamHandler()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    handler.setFormatter(logging.Formatter("%(asctime)s  %(message)s", "%Y-%m-%d %H:%M:%S"))
    handler.addFilter(reporter.notice_step)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    ending: dict[str, Any] = {"state": "done", "step": None, "progress": None}
    period = _BEAT_SECONDS if isinstance(location, Path) else _BEAT_SECONDS_REMOTE
    try:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, _stop)
        with keeping_interrupts(), heartbeat(reporter.beat, period):
            if (location / CANCEL).exists():
                raise KeyboardInterrupt
            _work(job, reporter, scheduler)
            _ignore_stops()
    except KeyboardInterrupt as stop:
        error = f"it was stopped by {stop}, as at a time limit; submit it again to resume"
        is_cancelled = (location / CANCEL).exists()
        failure = {"state": "failed", "error": error, "signalled": True}
        ending = {"state": "cancelled"} if is_cancelled else failure
    except Exception as error:
        _ignore_stops()
        if not isinstance(error, TndError):
            sys.stderr.write(redacted(traceback.format_exc()))
        message = str(error) if isinstance(error, TndError) else f"{type(error).__name__}: {error}"
        ending = {"state": "failed", "error": " ".join(redacted(message).split())}
    log.info("%s", ": ".join(filter(None, (ending["state"], ending.get("error")))))
    reporter.update(**ending, ended=timestamp())
    return 0 if ending["state"] == "done" else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
