"""Figures as strict JSON."""

import math
from typing import Any


def strict(value: Any) -> Any:
    """As JSON has it, where a number that is not finite is null."""
    if isinstance(value, dict):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
