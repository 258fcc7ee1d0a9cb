"""Points for the indices of a mode, as far apart as the slices that the network predicts for them.

The vectors themselves are a worse guide: the network may stretch some of their directions and ignore others.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from sklearn.utils.extmath import randomized_svd

_MOST_PREDICTED = 8192
_CELLS, _VALUES = 2**20, 2**23
_LONGEST_SLICE = 1024
_COMPONENTS = 64


def profiles(
    predict: Callable[[np.ndarray], np.ndarray],
    known: Sequence[np.ndarray],
    mode: int,
    vectors: np.ndarray,
    channels: int,
) -> np.ndarray:
    """A row for each position in `known[mode]`, whose `vectors` these are. Distances are RMS differences.

    `predict` takes positions (cells, modes). In a long mode only a sample's slices are predicted, and the
    points are the vectors under the linear map that best gives those slices.
    """
    rng, count = np.random.default_rng(0), len(vectors)
    is_long = count > _MOST_PREDICTED
    chosen = rng.choice(count, _MOST_PREDICTED // 2, replace=False) if is_long else np.arange(count)
    sizes = [1 if other == mode else len(positions) for other, positions in enumerate(known)]
    most = max(8, min(_LONGEST_SLICE, _CELLS // len(chosen), _VALUES // (len(chosen) * channels)))
    if math.prod(sizes) <= most:
        places = np.indices(sizes).reshape(len(sizes), -1)
    else:  # each index of the other modes as often as any
        places = np.array([rng.permutation(np.resize(rng.permutation(size), most)) for size in sizes])
    cells = np.tile(np.stack([*map(np.take, known, places)], axis=1), (len(chosen), 1, 1))
    cells[:, :, mode] = known[mode][chosen, None]
    slices = predict(cells.reshape(-1, len(sizes))).reshape(len(chosen), -1)
    slices = (slices - slices.mean(axis=0)) / np.float32(math.sqrt(slices.shape[1]))
    if is_long:
        centred = vectors - vectors[chosen].mean(axis=0)
        linear = np.linalg.lstsq(centred[chosen], slices, rcond=1e-4)[0]
        left, values, _ = np.linalg.svd(linear, full_matrices=False)
        return (centred @ (left * values)).astype(np.float32)
    if min(slices.shape) <= _COMPONENTS:
        return slices
    left, values, _ = randomized_svd(slices, _COMPONENTS, random_state=0)
    return left * values
