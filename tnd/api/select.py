"""The operation that selects by label."""

from tnd.api.operation import TENSOR, Operation
from tnd.options.selection import SelectOptions

SELECT = Operation(
    "select",
    "Take part of a tensor by its labels, without copying it.",
    {"input": TENSOR},
    SelectOptions,
    "tnd.api.selection:select",
    heavy=False,
)
