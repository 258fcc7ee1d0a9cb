"""Options of the four decompositions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, model_validator

from tnd.options.base import Count, Dims, Options, Seed

MaxError = Annotated[
    float | None,
    Field(gt=0, lt=1, description="Choose the rank so that the relative error is at most this."),
]
Tolerance = Annotated[
    float, Field(ge=0, lt=1, description="Stop when the error can fall by less than this share of itself.")
]


class DecompositionOptions(Options):
    rank: Any = None
    center: Dims | None = Field(None, description="Subtract the mean over these dims before fitting.")
    seed: Seed = 0
    max_iter: Count = Field(50, description="The most iterations over the data.")
    tol: Tolerance = 1e-4


class RankOrErrorOptions(DecompositionOptions):
    max_error: MaxError = None

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if (self.rank is None) == (self.max_error is None):
            raise ValueError("give either rank or max_error")
        return self


class SvdOptions(RankOrErrorOptions):
    rank: Count | None = Field(None, description="The number of components, 1 or more.")
    center: StrictBool | Dims | None = Field(  # type: ignore[assignment]
        None, description="Subtract the mean over these dims before fitting; true means the rows (PCA)."
    )
    # Looser than the others': an SVD has no local optima, and its distance from the best is well predicted.
    tol: Tolerance = 4e-4
    rows: Dims | None = Field(None, description="The dims that form the rows. Default: the first dim.")


class TuckerOptions(RankOrErrorOptions):
    rank: Count | tuple[Count, ...] | dict[str | int, Count] | None = Field(
        None,
        description="A rank of 1 or more for all dims, one for each dim, or one for each of some named dims.",
    )
    method: Literal["hooi", "hosvd", "sthosvd", "hooi-sweeps"] = Field("hooi", description="The algorithm.")
    dims: Dims | None = Field(None, description="Compress only these dims, and leave the others whole.")
    mode_order: Dims | None = Field(None, description="The order in which sthosvd and sweeps visit the dims.")
    init: Any = Field(None, description="Where HOOI starts: a Tucker model, its path, or its factors.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.dims is not None and isinstance(self.rank, dict):
            raise ValueError("rank names the dims to compress, so leave out dims")
        if self.init is not None and not self.method.startswith("hooi"):
            raise ValueError(f"{self.method} has no starting point, so leave out init")
        if self.method == "hooi-sweeps" and self.max_error is not None:
            raise ValueError("hooi-sweeps needs a rank; use method hooi with max_error")
        return self


class TtOptions(RankOrErrorOptions):
    rank: Count | tuple[Count, ...] | None = Field(
        None, description="A rank of 1 or more for all bonds, or one for each bond between neighbouring dims."
    )


class CpOptions(DecompositionOptions):
    rank: Count = Field(description="The number of components, 1 or more.")
    max_iter: Count | None = Field(  # type: ignore[assignment]
        None, description="The most iterations over the data. Default: 50 for auto, 500 sweeps for als."
    )
    method: Literal["auto", "als"] = Field("auto", description="The few-pass route, or plain ALS sweeps.")
    init: Any = Field(
        "svd", description="The first start: svd, random, a CP model, its path, or its factors."
    )
    starts: Count | None = Field(
        None,
        le=256,
        description="How many starts to try; all but the first are random. "
        "Default: 8, or 1 for als and for a given start.",
    )
