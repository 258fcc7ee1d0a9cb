"""Options for opening tables and for choosing their columns."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from tnd.options.base import Count, Options
from tnd.options.data import OpenOptions, WriteOptions


def _as_texts(value: Any) -> Any:
    single = isinstance(value, str) or not hasattr(value, "__iter__")
    return tuple(map(str, [value] if single else value))


Names = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]
Counts = Annotated[str | None, Field(description="A column that says how many times each row occurs.")]
Keep = Annotated[Names, Field(description="Columns, such as an id, to carry into the result as they are.")]


class TableOptions(Options):
    missing: Names = Field(
        (),
        description="Labels that stand for a missing cell, besides the empty one and marks such as NA.",
    )
    not_missing: Names = Field(
        (), description="Labels, such as NA or ?, that do not stand for a missing cell."
    )
    delimiter: str | None = Field(
        None,
        pattern=r"^[\t !#-~]$",
        description="The character between a text file's cells. Default: sniffed.",
    )
    skip_rows: int | None = Field(
        None, ge=0, le=10**6, description="Lines above the header. Default: sniffed."
    )
    header: bool | None = Field(
        None,
        description="Whether the first row names the columns. Default: it does, unless it is plainly data.",
    )
    encoding: str = Field("utf-8", description="A text file's encoding.")
    sheet: Annotated[str, Field(coerce_numbers_to_str=True)] | None = Field(
        None, description="The name of the sheet to read, where a spreadsheet has several."
    )

    @field_validator("encoding")
    @classmethod
    def _known(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise ValueError("give a name such as cp1252 or utf-16") from None
        return name


class ColumnOptions(Options):
    columns: Names | None = Field(None, description="The categorical columns to use. Default: all.")
    exclude: Names = Field((), description="Columns to leave out, such as an id.")
    counts: Counts = None
    max_categories: Count | None = Field(
        None,
        le=60_000,
        description="The most categories a column may have. Default: 1000, and no column that looks like an "
        "id or a measurement.",
    )


class OpenDataOptions(TableOptions, OpenOptions):
    """For a path that may hold a table or a tensor."""


class IngestOptions(ColumnOptions, WriteOptions):
    keep: Keep = ()
