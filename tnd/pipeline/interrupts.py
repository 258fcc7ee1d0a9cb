"""Makes Ctrl-C or a stop signal end a command or a job, whichever line it lands on."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def keeping_interrupts() -> Iterator[None]:
    """Inside this block, an interrupt that Python drops in a finalizer is raised again at the next call."""
    report = sys.unraisablehook

    def notice(dropped: "sys.UnraisableHookArgs") -> None:
        if not isinstance(interrupt := dropped.exc_value, KeyboardInterrupt):
            report(dropped)
            return

        def raise_again(frame: FrameType, event: str, argument: object) -> None:
            if event == "call":
                raise interrupt  # which also unsets this function

        sys.setprofile(raise_again)  # a second signal could arrive while this hook runs, and be dropped too

    sys.unraisablehook = notice
    try:
        yield
    except RuntimeError as error:
        # In the midst of a wait for a thread, an interrupt turns into "release unlocked lock".
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    finally:
        sys.unraisablehook = report
