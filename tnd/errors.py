"""The errors that tnd raises on purpose. Each message names the cause and what to change."""

import difflib
from collections.abc import Iterable


class TndError(Exception):
    """Base of all of tnd's own errors."""


class InputError(TndError, ValueError):
    """The data, an option or a path cannot be used as given. The command line exits with 2."""


class MemoryBudgetError(InputError):
    """The work cannot fit in the memory budget."""


class ClusterError(TndError):
    """A dask cluster cannot be reached or cannot run the work."""


def unknown_name(kind: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not one of `known`, with the nearest valid one."""
    names = [str(candidate) for candidate in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(names) or 'none'}"
    return InputError(f"unknown {kind} {name!r}; {hint}")
