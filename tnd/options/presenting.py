"""Options for reports."""

from pydantic import Field

from tnd.options.base import Options


class ReportOptions(Options):
    title: str | None = Field(None, description="The page's heading. Default: the input's name.")
