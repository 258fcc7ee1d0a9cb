"""Heartbeats, which tell whether a process is still alive."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dask.config
import psutil

from tnd.errors import TndError

_LEASE_SECONDS = 30
#: Seconds. The boot time is known only to a second, so two readings of one start can differ.
_START_TOLERANCE = 2


def lease_seconds() -> float:
    """A process on another machine counts as dead once it has been silent for this long."""
    return float(dask.config.get("tnd.lease-seconds", _LEASE_SECONDS))


def _machine() -> str:
    # Containers can share a host name and still number their processes apart.
    numbering = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{numbering.stat().st_ino if numbering.exists() else ''}"


def _start_time(pid: int) -> float:
    """When the process started, counted from the boot, so that setting the clock does not change it."""
    return -psutil.boot_time() + psutil.Process(pid).create_time()


def heartbeat_record(pid: int | None = None) -> dict[str, Any]:
    """The identity of a process, by default this one, and the present time."""
    pid = pid or os.getpid()
    host = socket.gethostname()
    return {"host": host, "machine": _machine(), "pid": pid, "birth": _start_time(pid), "heard": time.time()}


def is_alive(record: dict[str, Any]) -> bool | None:
    """Whether the process of a heartbeat record still runs; None where it is on another machine."""
    if record.get("machine") != _machine():
        return None
    try:
        same = abs(_start_time(record["pid"]) - record["birth"]) < _START_TOLERANCE
        return same and psutil.Process(record["pid"]).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


@contextmanager
def heartbeat(beat: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `beat` at intervals while inside this block. One that fails is made up for by the next."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            with suppress(TndError, OSError):
                beat()

    thread = threading.Thread(target=repeat, name="tnd-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
