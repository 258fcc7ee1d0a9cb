"""Options for selecting by label."""

from typing import Any

from pydantic import Field, field_validator

from tnd.errors import unknown_name
from tnd.options.base import Options


class SelectOptions(Options):
    where: dict[str, Any] = Field(
        min_length=1,
        description="For each dim: a label, a list of labels, or {from: A, to: B} with both ends.",
    )

    @field_validator("where")
    @classmethod
    def _labels_or_ranges(cls, where: dict[str, Any]) -> dict[str, Any]:
        for dim, wanted in where.items():
            if isinstance(wanted, dict):
                for key in wanted.keys() - {"from", "to"}:
                    raise unknown_name("key", key, ["from", "to"])
            labels = (
                wanted.values()
                if isinstance(wanted, dict)
                else wanted
                if isinstance(wanted, list)
                else [wanted]
            )
            if not labels or not all(isinstance(label, str | int | float) for label in labels):
                raise ValueError(f"give {dim} a label, a list of labels, or a range")
        return where
