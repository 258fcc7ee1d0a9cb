"""Every operation. Each is a command and a pipeline step; adding one needs no change to either."""

from tnd.api.ingest import INFO, INGEST
from tnd.api.operation import Operation
from tnd.api.select import SELECT
from tnd.api.tensors import CP, EVALUATE, GENERATE, OPEN, RECONSTRUCT, SVD, TT, TUCKER

OPERATIONS: dict[str, Operation] = {
    operation.name: operation
    for operation in (SVD, TUCKER, TT, CP, INGEST, INFO, EVALUATE, RECONSTRUCT, GENERATE, OPEN, SELECT)
}
