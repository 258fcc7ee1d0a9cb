"""Imports the library of a format, which tnd does not install by itself."""

from importlib import import_module
from typing import Any

from tnd.errors import InputError


def library(module: str, path: object) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise InputError(f"{path} needs another package: pip install {module}") from None
