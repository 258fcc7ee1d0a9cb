"""Options for opening, making, selecting from and writing tensors, and for measures and reports."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tnd.errors import unknown_name
from tnd.options.base import Count, Dims, Options, Seed, as_sequence

Chunks = Annotated[
    tuple[Count, ...] | dict[str, Count] | None,
    Field(description="Chunk sizes, for each dim or for some named dims. Default: about 16 MiB a chunk."),
]
RangeReading = Literal["auto", "stored", "unpacked", "ignore"]


class OpenOptions(Options):
    variable: Annotated[str, Field(coerce_numbers_to_str=True)] | None = Field(
        None,
        description="The variable to read, where the file holds several; a long table's column of values.",
    )
    dim_names: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(as_sequence)] | None = Field(
        None,
        description="A long table's columns of labels (default: all others), or names for a file's dims.",
    )
    concat_dim: str | None = Field(
        None, description="The dim to join files along. Default: the one whose labels differ, or a new one."
    )
    valid_range: RangeReading = Field(
        "auto",
        description="The units of a file's valid_range, valid_min and valid_max, outside which cells are "
        "missing. auto tells them by the attributes' type, and stops if they would rule out measurements.",
    )
    absent: Literal["missing", "zero"] = Field(
        "missing", description="A cell that a long table has no row for."
    )
    date_format: str | None = Field(
        None, description="How a table spells dates, such as %d/%m/%Y; text keeps them as they are."
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark of a long table or a matrix. Default: sniffed."
    )
    row_labels: bool | None = Field(
        None,
        description="Whether a matrix's first column labels its rows, in text or a sheet. Default: sniffed.",
    )


class WriteOptions(Options):
    chunks: Chunks = None


class GenerateOptions(WriteOptions):
    shape: tuple[Count, ...] = Field(min_length=2, description="The sizes of two or more dims.")
    rank: Count = Field(le=4096, description="The number of planted CP components, from 1 to 4096.")
    noise: float = Field(
        0.0, ge=0, le=1e6, description="The size of the Gaussian noise, relative to the signal."
    )
    missing: float = Field(0.0, ge=0, lt=1, description="The share of cells, chosen at random, that are NaN.")
    dims: Dims | None = Field(None, description="Names for the dims.")
    dtype: Literal["float32", "float64"] = Field("float32", description="The type of the values.")
    seed: Seed = 0

    @model_validator(mode="after")
    def _factors_fit(self) -> Self:
        if sum(self.shape) * self.rank > 2**28:
            raise ValueError("the factors would hold over 2^28 numbers; lower the rank or the longest dim")
        return self


class EvaluateOptions(Options):
    along: Dims | None = Field(None, description="Also give the errors at each position along these dims.")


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


class ReconstructOptions(WriteOptions):
    where: Where | None = Field(
        None, description="Write only this part: for each dim, a label or a range A..B with both ends."
    )
    format: Literal["zarr", "netcdf"] | None = Field(
        None, description="Default: NetCDF where the output ends in .nc, .nc4 or .cdf, and otherwise zarr."
    )


class ReportOptions(Options):
    title: str | None = Field(None, description="The page's heading. Default: the input's name.")
