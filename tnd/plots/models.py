"""Finds the sheet for a model."""

from pkgutil import resolve_name
from typing import Any

from tnd.plots.sheet import Sheet

# Each is imported only when it is needed: that of embeddings loads scikit-learn.
_MODULES = {"density": "density", "embedding": "embedding"}


def sheet_of(model: Any, **choices: Any) -> Sheet:
    module = _MODULES.get(model.kind, "decompositions")
    return resolve_name(f"tnd.plots.{module}:{model.kind}")(model, **choices)
