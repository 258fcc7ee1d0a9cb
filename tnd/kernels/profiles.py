"""Points for the indices of a mode, as far apart as the slices that the network predicts for them.

The vectors themselves are a worse guide: the network may stretch some of their directions and ignore others.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tnd.kernels.arrangement import MOST_PAIRED

#: They bound the time and the memory of predicting the slices.
_MOST_CELLS, _MOST_VALUES = 2**19, 2**21
_LONGEST_SLICE = 1024


def profiles(
    predict: Callable[[np.ndarray], np.ndarray],
    known: Sequence[np.ndarray],
    mode: int,
    vectors: np.ndarray,
    channels: int,
) -> np.ndarray:
    """A row for each position in `known[mode]`, whose `vectors` these are. `predict` takes (cells, modes).

    The sum of two rows' absolute differences is the mean one of their slices. In a long mode only a sample's
    slices are predicted. The points are then the vectors under the linear map that best gives those, and
    their Euclidean distance is the slices' RMS difference.
    """
    rng = np.random.default_rng(0)
    count = len(vectors)
    is_long = count > MOST_PAIRED
    chosen = rng.choice(count, MOST_PAIRED // 2, replace=False) if is_long else np.arange(count)
    sizes = [1 if other == mode else len(positions) for other, positions in enumerate(known)]
    most = max(8, min(_LONGEST_SLICE, _MOST_CELLS // len(chosen), _MOST_VALUES // (len(chosen) * channels)))
    if math.prod(sizes) <= most:
        indices = np.indices(sizes).reshape(len(sizes), -1)
    else:  # each index of the other modes as often as any
        indices = np.array([rng.permutation(np.resize(rng.permutation(size), most)) for size in sizes])
    cells = np.tile(np.stack([*map(np.take, known, indices)], axis=1), (len(chosen), 1, 1))
    cells[:, :, mode] = known[mode][chosen, None]
    slices = np.nan_to_num(predict(cells.reshape(-1, len(sizes))), copy=False).reshape(len(chosen), -1)
    if slices.size > _MOST_VALUES:  # of very many channels
        slices = slices[:, rng.choice(slices.shape[1], _MOST_VALUES // len(chosen), replace=False)]
    slices -= slices.mean(axis=0)
    if not is_long:
        return slices / slices.shape[1]
    centred = vectors - vectors[chosen].mean(axis=0)
    linear = np.linalg.lstsq(centred[chosen], slices / math.sqrt(slices.shape[1]), rcond=1e-4)[0]
    left, values, _ = np.linalg.svd(linear, full_matrices=False)
    return (centred @ (left * values)).astype(np.float32)
