"""Options for exports and reports."""

from typing import Literal

from pydantic import Field

from tnd.options.base import Options
from tnd.options.data import WriteOptions
from tnd.options.selection import Where


class ReconstructOptions(WriteOptions):
    where: Where | None = Field(
        None, description="Write only this part: for each dim, a label or a range A..B with both ends."
    )
    format: Literal["zarr", "netcdf"] | None = Field(
        None, description="Default: NetCDF where the output ends in .nc, .nc4 or .cdf, and otherwise zarr."
    )


class ReportOptions(Options):
    title: str | None = Field(None, description="The page's heading. Default: the input's name.")
