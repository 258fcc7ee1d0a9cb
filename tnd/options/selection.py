"""Options for selecting by label."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from tnd.errors import unknown_name
from tnd.options.base import Options


def _labels_or_ranges(where: dict[str, Any]) -> dict[str, Any]:
    for dim, wanted in where.items():
        if isinstance(wanted, dict):
            for key in wanted.keys() - {"from", "to"}:
                raise unknown_name("key", key, ["from", "to"])
            labels = list(wanted.values())
        else:
            labels = wanted if isinstance(wanted, list) else [wanted]
        if not labels or not all(isinstance(label, str | int | float) for label in labels):
            raise ValueError(f"give {dim} a label, a list of labels, or a range")
    return where


Where = Annotated[dict[str, Any], Field(min_length=1), AfterValidator(_labels_or_ranges)]


class SelectOptions(Options):
    where: Where = Field(
        description="For each dim: a label, a list of labels, or a range A..B with both ends."
    )
