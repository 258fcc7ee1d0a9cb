"""Options of the four decompositions."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictBool, model_validator

from tnd.options.base import Count, Dims, Options, Seed

MaxError = Annotated[
    float | None,
    Field(gt=0, lt=1, description="Choose the rank so that the relative error is at most this."),
]
Nonnegative = Annotated[
    StrictBool | Dims, Field(description="Keep all factors, or these dims', non-negative.")
]
Ridge = Annotated[
    float, Field(ge=0, description="Add this times the factors' squared norms to the squared error.")
]
Centring = Annotated[
    StrictBool | Dims | None,
    Field(
        description="Subtract the mean over these dims or groups such as time.month; true is an SVD's rows."
    ),
]
Tolerance = Annotated[
    float, Field(ge=0, lt=1, description="Stop when the error can fall by less than this share of itself.")
]


def _spelled_ranks(value: Any) -> Any:
    """`3`, `"1-10"` and `["1-3", 8]` as lists."""
    ranks: list[Any] = []
    for item in islice(value, 101) if isinstance(value, Iterable) and not isinstance(value, str) else [value]:
        ends = re.fullmatch(r"(\d+)-(\d+)", item) if isinstance(item, str) else None
        ranks += range(int(ends[1]), int(ends[2]) + 1)[:101] if ends else [item]
    return ranks


class _Ranked(Options):
    """Puts the rank first, where it may be given by position."""

    rank: Any = None


class _RankOrError(_Ranked):
    max_error: MaxError = None

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if (self.rank is None) == (self.max_error is None):
            raise ValueError("give either rank or max_error")
        return self


class DecompositionOptions(Options):
    center: Dims | None = Field(
        None, description="Subtract the mean over these dims, or within groups such as time.month."
    )
    scale: Dims | None = Field(None, description="After centring, divide by the RMS over these dims.")
    dim_weights: Literal["coslat"] | dict[str, Any] | None = Field(
        None,
        description="Multiply the squared error by area (coslat), or along each named dim by coslat, "
        "a coordinate or a list of numbers.",
    )
    land: StrictBool | Dims = Field(
        True,
        description="What is missing all along this dim stays NaN, and is not filled. "
        "True means the dim of time, if there is one.",
    )
    seed: Seed = 0
    max_iter: Count | None = Field(
        None,
        description="The most iterations of the solver. Default: 50, or 500 for plain sweeps.",
    )
    tol: Tolerance = 1e-4

    @property
    def rounds(self) -> int:
        return self.max_iter or 50

    @property
    def sweeps(self) -> int:
        return self.max_iter or 500


class RankOrErrorOptions(_RankOrError, DecompositionOptions, _Ranked):
    """For a fit that takes either a rank or the error to meet."""


class SvdOptions(RankOrErrorOptions):
    rank: Count | None = Field(None, description="The number of components, 1 or more.")
    center: Centring = None  # type: ignore[assignment]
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
    nonnegative: bool = Field(False, description="Keep the factors and the core non-negative.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.nonnegative and (
            self.max_error is not None or self.method != "hooi" or self.init is not None
        ):
            raise ValueError("nonnegative needs a rank, and takes no method and no init")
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


class CpOptions(DecompositionOptions, _Ranked):
    rank: Count = Field(description="The number of components, 1 or more.")
    nonnegative: Nonnegative = False
    ridge: Ridge = 0.0
    method: Literal["auto", "als"] = Field("auto", description="The few-pass route, or plain ALS sweeps.")
    init: Any = Field(
        "svd", description="The first start: svd, random, a CP model, its path, or its factors."
    )
    starts: Count | None = Field(
        None,
        le=256,
        description="How many starts to try; all but the first are random. "
        "Default: 8, down to 2 at high ranks; 1 for als and for a given start.",
    )


_OPTIONS_OF: dict[str, type[DecompositionOptions]]
_OPTIONS_OF = {"svd": SvdOptions, "tucker": TuckerOptions, "tt": TtOptions, "cp": CpOptions}


class SelectRankOptions(DecompositionOptions):
    model: Literal["svd", "tucker", "tt", "cp"] = Field("cp", description="The decomposition to fit.")
    ranks: Annotated[tuple[Count, ...], BeforeValidator(_spelled_ranks)] = Field(
        tuple(range(1, 11)),
        min_length=1,
        max_length=100,
        description="The ranks to try, such as 1-10 or 2,4,8. Tucker and TT give each to all dims or bonds.",
    )
    center: Centring = None  # type: ignore[assignment]
    validation: float | None = Field(0.1, ge=0, lt=1, description="The share of the data to hold out, or 0.")
    split_by: str | None = Field(
        None,
        description="Hold out runs along this dim, or whole groups such as time.year, and not single cells.",
    )
    rows: Dims | None = Field(None, description="SVD: the dims that form the rows. Default: the first dim.")
    dims: Dims | None = Field(None, description="Tucker: compress only these dims.")
    nonnegative: Nonnegative = False
    ridge: Ridge = 0.0
    starts: Count | None = Field(None, le=64, description="CP: the starts to fit at each rank. Default: 5.")

    def _for_the_model(self) -> dict[str, Any]:
        names = type(self).model_fields.keys() - {"model", "ranks", "validation", "split_by"}
        values = {name: getattr(self, name) for name in sorted(names)}
        return {name: value for name, value in values.items() if value or name in ("land", "tol")}

    @model_validator(mode="after")
    def _suit_the_model(self) -> Self:
        for name in self._for_the_model():
            models = [model for model, options in _OPTIONS_OF.items() if name in options.model_fields]
            if self.model not in models:
                raise ValueError(f"{name} applies to model {' or '.join(models)}, and not to {self.model}")
        self.of_fit(1)
        return self

    def of_fit(self, rank: int) -> DecompositionOptions:
        """For one fit by the model's own function, which keeps its own number of starts."""
        values = {name: value for name, value in self._for_the_model().items() if name != "starts"}
        return _OPTIONS_OF[self.model].parse({**values, "rank": rank})


class TransformOptions(Options):
    dim: Dims | None = Field(
        None,
        description="The dim of the new samples. Default: an SVD's rows, else time, else the first.",
    )


class TruncateOptions(_RankOrError):
    rank: Count | tuple[Count, ...] | dict[str | int, Count] | None = Field(
        None, description="The lower rank, as for the fit."
    )
