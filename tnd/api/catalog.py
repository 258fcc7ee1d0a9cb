"""Every operation. Each is a command and a pipeline step; adding one needs no change to either."""

from tnd.api.density import DENSITY, IMPUTE, PMF, SAMPLE, SCORE
from tnd.api.embedding import EMBED, PREDICT
from tnd.api.ingest import INFO, INGEST
from tnd.api.operation import Operation
from tnd.api.presenting import EXPORT, REPORT
from tnd.api.tensors import (
    CP,
    EVALUATE,
    GENERATE,
    OPEN,
    RECONSTRUCT,
    SELECT,
    SELECT_RANK,
    SVD,
    TRANSFORM,
    TRUNCATE,
    TT,
    TUCKER,
)

_FITS = (SVD, TUCKER, TT, CP, SELECT_RANK, DENSITY, PMF, EMBED)
_USES = (EVALUATE, RECONSTRUCT, TRANSFORM, TRUNCATE, SCORE, SAMPLE, IMPUTE, PREDICT, EXPORT, REPORT)
_DATA = (INGEST, INFO, GENERATE, OPEN, SELECT)

OPERATIONS: dict[str, Operation] = {operation.name: operation for operation in (*_FITS, *_USES, *_DATA)}
