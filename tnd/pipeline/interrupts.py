"""Keeps a command or a job from running on after Ctrl-C or a stop signal."""

import sys
from types import FrameType


def keep_interrupts() -> None:
    """Python drops what is raised in a finalizer or a weak reference's callback, an interrupt too.

    Such an interrupt is raised again, as the next function starts.
    """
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
