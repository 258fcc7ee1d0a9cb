"""Finds the sheet for a model."""

from collections.abc import Callable
from typing import Any

from tnd.models.plots.decompositions import cp, svd, tt, tucker
from tnd.models.plots.density import density
from tnd.models.plots.sheet import Sheet

_SHEETS: dict[str, Callable[..., Sheet]] = {draw.__name__: draw for draw in (svd, tucker, tt, cp, density)}


def sheet_of(model: Any, **choices: Any) -> Sheet:
    return _SHEETS[model.kind](model, **choices)
