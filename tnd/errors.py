"""The errors that tnd raises on purpose. Each message names the cause and what to change."""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tnd.redaction import redacted

_EXTRAS = {
    "netCDF4": "netcdf",
    "h5py": "hdf5",
    "hdf5plugin": "hdf5",
    "tifffile": "tiff",
    "imagecodecs": "tiff",
    "cfgrib": "grib",
    "python_calamine": "sheets",
}


class TndError(Exception):
    """Base of all of tnd's own errors. No message shows a URL's secrets."""

    def __init__(self, *words: object) -> None:
        super().__init__(*(redacted(each) if isinstance(each, str) else each for each in words))


class InputError(TndError, ValueError):
    """The data, an option or a path cannot be used as given. The command line exits with 2."""


class MemoryBudgetError(InputError):
    """The work cannot fit in the memory budget."""


class ClusterError(TndError):
    """A dask cluster cannot be reached or cannot run the work."""


class JobTimeoutError(TndError, TimeoutError):
    """A job has not ended in the time that was given to wait for it."""


@contextmanager
def as_input_error(problem: str, *kinds: type[Exception]) -> Iterator[None]:
    """Report a library's errors of these kinds as `problem`, followed by their own words."""
    try:
        yield
    except TndError:
        raise
    except kinds as error:
        raise InputError(f"{problem}: {error}") from error


def install_command(extra: str) -> str:
    """It names the extra's libraries, since `tnd[extra]` would send an installer to a package index."""
    from importlib.metadata import requires

    wanted = [line for line in requires("tnd") or () if re.search(f"extra == ['\"]{extra}['\"]", line)]
    return f"pip install {' '.join(re.split('[<>=!~; ]', line)[0] for line in wanted)}"


def library(module: str, path: object) -> Any:
    """Import the optional library that the file at `path` needs, or say how to install it."""
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{path} needs {module}: {install_command(_EXTRAS[module])}") from None


def type_of(value: object) -> str:
    """The name of a value's type with that of its library, such as polars.LazyFrame."""
    kind = type(value)
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")


def unknown_name(kind: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not one of `known`, with the nearest valid one."""
    names = [str(candidate) for candidate in known]
    nearest = difflib.get_close_matches(str(name), names, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(names) or 'none'}"
    return InputError(f"unknown {kind} {name!r}; {hint}")
