"""Options of the density models."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from tnd.options.base import Count, Options, Seed
from tnd.options.tables import ColumnOptions, Counts, Keep
from tnd.options.training import LoopOptions

GradientModel = Literal["positive", "born", "complex-born", "lps", "complex-lps"]
DrawSeed = Annotated[
    Annotated[int, Field(ge=0)] | None, Field(description="Seed of the random numbers. Default: a fresh one.")
]


class ChainOptions(Options):
    model: Any = None
    rank: Count = Field(8, le=256, description="The size of the matrices, from 1 to 256.")
    purification: Count | None = Field(None, le=64, description="For lps and complex-lps. Default: 2.")
    starts: Count = Field(1, description="How many random starts to try; the best is kept.")
    init: Any = Field(
        None, description="A model of the same kind and rank, or its path, for the first start."
    )
    seed: Seed = 0

    @model_validator(mode="after")
    def _purification_applies(self) -> Self:
        if self.purification is not None and not self.model.endswith("lps"):
            raise ValueError(f"purification applies to lps and complex-lps, not to {self.model}")
        return self


class DensityOptions(LoopOptions, ColumnOptions, ChainOptions):
    model: Literal[GradientModel, "hmm"] = Field("complex-born", description="The kind of chain.")
    optimizer: Literal["adam", "sgd"] = Field(
        "adam", description="Adam on a schedule, or SGD at a fixed rate."
    )
    column_order: Literal["auto", "given"] = Field(
        "auto", description="Put columns that depend on each other side by side, or keep the given order."
    )
    min_count: float = Field(0, ge=0, description="Pool a column's categories seen fewer times as (other).")

    @model_validator(mode="after")
    def _baum_welch(self) -> Self:
        if self.model == "hmm" and ("optimizer" in self.model_fields_set or (self.learning_rate or 0) > 1):
            raise ValueError(
                "hmm is trained by Baum-Welch: leave out optimizer, and keep learning_rate within 1"
            )
        return self


class PmfOptions(ChainOptions):
    model: GradientModel = Field("complex-born", description="The kind of chain.")
    max_iter: Count = Field(5000, description="The most L-BFGS iterations a start.")
    tol: float = Field(
        1e-5, ge=0, lt=1, description="Stop when 25 iterations lower KL by less than this share."
    )


class ScoreOptions(Options):
    keep: Keep = ()
    unknown: Literal["impossible", "missing", "error"] = Field(
        "impossible",
        description="A category not seen in training scores -inf, is summed out, or is an error.",
    )
    counts: Counts = None
    lowest: Count | None = Field(
        None, le=10**6, description="Give only this many rows, the least likely first; at most a million."
    )


class ImputeOptions(Options):
    keep: Keep = ()
    unknown: Literal["error", "missing"] = Field(
        "error",
        description="A category not seen in training is an error, or is replaced like a missing cell.",
    )
    draw: bool = Field(
        False, description="Draw a row's missing cells jointly instead of taking the likeliest."
    )
    seed: DrawSeed = None


class SampleOptions(Options):
    rows: Count = Field(le=10**10, description="The number of rows to draw, from 1 to 10^10.")
    given: dict[str | int, Any] = Field({}, description="Labels that every row has, by column.")
    seed: DrawSeed = None
