"""Makes summaries valid JSON, which has no NaN and no infinity."""

import math
from typing import Any


def strict(value: Any) -> Any:
    """`value` with text for its keys, and None for each number that is not finite."""
    if isinstance(value, dict):
        return {str(key): strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
