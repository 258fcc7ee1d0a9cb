"""Progress of long work. Code reports to `current()`, which is silent unless someone is watching."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar

from dask.utils import format_bytes

_QUIET_SECONDS = 1.0
_LOG_SECONDS = 5.0


class Progress:
    """Ignores every report. `advance` may be called from any thread."""

    def begin(self, label: str, total: float, unit: str = "bytes") -> None:
        """A stage, such as one pass, starts."""

    def advance(self, amount: float) -> None:
        """`amount` more of the stage's total is done."""

    def note(self, text: str) -> None:
        """The latest figure, such as the current error."""


class ConsoleProgress(Progress):
    """One line on standard error: redrawn on a terminal, and repeated now and then in a log."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._terminal = sys.stderr.isatty()
        self._next_draw = time.monotonic() + _QUIET_SECONDS
        self._note, self._drawn = "", False
        self.begin("", 1)

    def begin(self, label: str, total: float, unit: str = "bytes") -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done, self._started = 0.0, time.monotonic()

    def note(self, text: str) -> None:
        self._note = text

    def advance(self, amount: float) -> None:
        with self._lock:
            self._done += amount
            now = time.monotonic()
            if now < self._next_draw:
                return
            self._next_draw = now + (0.1 if self._terminal else _LOG_SECONDS)
            rate = self._done / max(now - self._started, 1e-9)
            speed = format_bytes(int(rate)) if self._unit == "bytes" else f"{rate:,.0f} {self._unit}"
            line = f"{self._label}  {min(self._done / self._total, 1):4.0%}  {speed}/s  {self._note}".rstrip()
            print(f"\r\x1b[K{line}" if self._terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
            self._drawn = True

    def close(self) -> None:
        if self._terminal and self._drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


_SILENT = Progress()
_current: ContextVar[Progress] = ContextVar("progress", default=_SILENT)
current = _current.get


@contextmanager
def reporting_to(progress: Progress) -> Iterator[None]:
    token = _current.set(progress)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def show_progress() -> Iterator[None]:
    """Inside this block, work that takes over a second shows its progress on standard error."""
    with closing(ConsoleProgress()) as console, reporting_to(console):
        yield
