"""Options of learned embeddings."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tnd.options.base import Count, Dims, Options, Seed, as_sequence
from tnd.options.tables import Keep, OpenDataOptions
from tnd.options.training import LoopOptions

Combine = Literal["concat", "sum", "product", "outer"]
LayerWidths = Annotated[tuple[Annotated[Count, Field(le=4096)], ...], BeforeValidator(as_sequence)]


class NetworkOptions(Options):
    rank: Count = Field(8, le=256, description="The size of each index's vector, from 1 to 256.")
    combine: Combine = Field("concat", description="How the vectors of a cell become the network's input.")
    hidden: Annotated[LayerWidths, Field(max_length=16)] | None = Field(
        (128, 128, 128), description="The widths of up to 16 hidden layers, each from 1 to 4096, or none."
    )
    channel: Dims | None = Field(
        None,
        description="The dim along which each cell holds a vector, or a table's several columns of values. "
        "Default: a dim named rgb, if there is one.",
    )
    noise: float = Field(
        0.2, ge=0, le=10, description="Noise on the vectors in training, which makes near ones act alike."
    )
    weight_decay: float = Field(
        0.05, ge=0, le=1, description="How strongly vectors and network are pulled back, from 0 to 1."
    )
    init: Any = Field(None, description="An embedding with the same labels and network, or its path.")
    seed: Seed = 0


class EmbeddingOptions(OpenDataOptions, LoopOptions, NetworkOptions):
    split_by: str | None = Field(None, description="A dim along which cells are held out in contiguous runs.")
    learning_rate: float | None = Field(
        None, gt=0, le=1, description="The network's largest step size, at most 1. Default: from its width."
    )


class LabelOptions(Options):
    date_format: str | None = Field(
        None, description="How text spells dates, such as %d/%m/%Y. Default: as in the fit, or sniffed."
    )
    decimal: Literal[".", ","] | None = Field(None, description="Its decimal mark. Default: sniffed.")


class PredictOptions(LabelOptions):
    keep: Keep = ()


class GroupOptions(Options):
    count: Count = Field(description="How many clusters or neighbours, 1 or more.")
    seed: Seed = 0
