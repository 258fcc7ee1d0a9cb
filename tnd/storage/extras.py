"""Imports the library of a format, which is an extra."""

from importlib import import_module
from typing import Any

from tnd.errors import InputError


def library(module: str, extra: str, path: object) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"reading {path} needs {module}: pip install 'tnd[{extra}]'") from None
