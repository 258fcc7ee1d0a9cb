"""Options of the training loop."""

from typing import Any, Literal

from pydantic import Field, field_validator

from tnd.options.base import Count, Options


class LoopOptions(Options):
    validation: Any = Field(
        0.1, description="The share of rows held out to stop early, or held-out data, or none (or 0)."
    )
    split_by: str | None = Field(None, description="A column whose groups of rows are held out whole.")
    batch_size: Count | None = Field(None, description="Rows a step. Default: from the table's size.")
    learning_rate: float | None = Field(None, gt=0, description="The largest step size. Default: by model.")
    epochs: Count | None = Field(
        None, description="The most passes over the rows. Default: until it converges."
    )
    tol: float = Field(1e-4, ge=0, lt=1, description="A gain below this share of the loss counts as none.")
    train_on: Literal["auto", "workers", "driver"] = Field(
        "auto", description="Where gradients are computed. Default: on a cluster's workers where that pays."
    )

    @field_validator("validation")
    @classmethod
    def _share_or_data(cls, value: Any) -> Any:
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
        try:
            share = float(value) if isinstance(value, str) or getattr(value, "ndim", 0) == 0 else None
        except (TypeError, ValueError):
            share = None
        if share is None:
            return value
        if not 0 <= share < 1:
            raise ValueError("give a share from 0 up to but not including 1")
        return share or None
