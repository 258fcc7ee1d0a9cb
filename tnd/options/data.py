"""Options for opening, making, writing and measuring tensors."""

from typing import Annotated, Literal

from pydantic import Field

from tnd.options.base import Count, Dims, Options, Seed

Chunks = Annotated[
    tuple[Count, ...] | dict[str, Count] | None,
    Field(description="Chunk sizes, for each dim or for some named dims. Default: about 16 MiB a chunk."),
]


class OpenOptions(Options):
    variable: str | None = Field(None, description="The variable to read, where the file holds several.")


class WriteOptions(Options):
    chunks: Chunks = None


class GenerateOptions(WriteOptions):
    shape: tuple[Count, ...] = Field(min_length=2, description="The sizes of two or more dims.")
    rank: Count = Field(description="The number of planted CP components, 1 or more.")
    noise: float = Field(0.0, ge=0, description="The size of the Gaussian noise, relative to the signal.")
    missing: float = Field(0.0, ge=0, lt=1, description="The share of cells, chosen at random, that are NaN.")
    dims: Dims | None = Field(None, description="Names for the dims.")
    dtype: Literal["float32", "float64"] = Field("float32", description="The type of the values.")
    seed: Seed = 0


class EvaluateOptions(Options):
    along: Dims | None = Field(None, description="Also give the errors at each position along these dims.")
