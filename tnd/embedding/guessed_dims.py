"""Checks that a table's columns are dims, where the user did not name them.

A dim tells apart rows that agree in all the other dims. An id, a note or a second measurement does not, or
leaves the others nothing to tell apart. Distinct rows are counted from their smallest hashes.
"""

import math

import numpy as np

from tnd.errors import InputError
from tnd.kernels.hashing import scrambled
from tnd.labels.observations import Observations

#: Counts are exact up to this many, and within about 1% beyond.
_KEPT = 2**14
#: Without a dim, the cells become fewer by at least this share.
_LEAST_LOSS = 0.1
#: Fractions look like measurements, unless the rows fill this share of a grid.
_LEAST_FILL = 0.25

Sketch = list[np.ndarray]


def _smallest(hashes: np.ndarray) -> np.ndarray:
    hashes = np.sort(hashes)
    return hashes[np.diff(hashes, prepend=~hashes[:1]) != 0][:_KEPT].copy()


def sketch_of(positions: np.ndarray) -> Sketch:
    """The smallest hashes of the rows without each column in turn, and then of the whole rows."""
    columns = [scrambled(column[:, None], seed) for seed, column in enumerate(positions.T)]
    whole = np.sum(columns, axis=0)
    return [_smallest(scrambled((whole - column)[:, None], 0)) for column in (*columns, np.uint64(0))]


def joined(first: Sketch, second: Sketch) -> Sketch:
    return [_smallest(np.concatenate(pair)) for pair in zip(first, second, strict=True)] if first else second


def _distinct_count(hashes: np.ndarray) -> float:
    """The k-minimum-values estimate: k over the k-th smallest hash, as a share of all hashes."""
    return len(hashes) if len(hashes) < _KEPT else _KEPT * 2**64 / float(hashes[-1])


def _not_all_dims(data: Observations, reason: str) -> InputError:
    columns = ", ".join(
        f"{data.labels.dims[mode]} ({data.labels.shape[mode]:,} labels)" for mode in data.modes
    )
    return InputError(
        f"one of the columns {columns} may be an id, a note or a measurement, since {reason}; "
        "name those that are dims in dim_names"
    )


def require_dims(data: Observations, sketch: Sketch) -> None:
    """Raise if a column looks like a measurement, or tells apart too few cells."""
    *without, cells = map(_distinct_count, sketch)
    names = [data.labels.dims[mode] for mode in data.modes]
    if cells < _LEAST_FILL * math.prod(data.labels.shape[mode] for mode in data.modes):
        for name, mode in zip(names, data.modes, strict=True):
            if (index := data.labels.index(mode)).dtype.kind == "f" and (index % 1 > 0).any():
                raise _not_all_dims(data, f"{name!r} holds fractions")
    if redundant := [
        repr(name) for name, left in zip(names, without, strict=True) if left > (1 - _LEAST_LOSS) * cells
    ]:
        raise _not_all_dims(data, f"the rows are told apart about as well without {' or '.join(redundant)}")
