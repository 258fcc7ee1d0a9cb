"""The `tnd` command."""

import os
import signal
import sys
from collections.abc import Sequence

import click

from tnd.errors import InputError, TndError
from tnd.pipeline.interrupts import keeping_interrupts
from tnd.redaction import redacted


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code: 0 done, 1 failed, 2 bad input, 130 interrupted."""
    try:
        with keeping_interrupts():
            from tnd.cli.commands import tnd

            return tnd.main(arguments, "tnd", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        return 2
    except click.ClickException as error:
        return _fail(error.format_message(), 2)
    except (click.Abort, KeyboardInterrupt):
        return _fail("interrupted", 130)
    except Exception as error:
        if os.environ.get("TND_DEBUG"):
            raise
        if isinstance(error, TndError | OSError):
            return _fail(str(error), 2 if isinstance(error, InputError) else 1)
        return _fail(f"{type(error).__name__}: {error} (set TND_DEBUG=1 for the traceback)", 1)


def _fail(message: str, code: int) -> int:
    click.echo(f"tnd: {' '.join(redacted(message).split())}", err=True)
    return code


def entry_point() -> None:
    # Ending by an exception stops the workers and removes half-written results.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    code = main()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # libraries' exit handlers would print a traceback
    sys.exit(code)
