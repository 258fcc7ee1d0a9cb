"""Dense linear algebra that the solvers share. An energy is a squared norm."""

import math

import numpy as np

_DOT_LENGTH = 4096
_GRAM_ROWS = 2048
# A Gram matrix is quick, and exact enough unless the values that matter are below this share of the largest.
_RESOLVED = 1e-9


def eps(dtype: np.dtype | type) -> float:
    return float(np.finfo(dtype).eps)


def cancellation_floor(dtype: np.dtype | type) -> float:
    """The share of a sum of squares below which a difference of such sums means nothing."""
    return 900 * eps(dtype)


def double(array: np.ndarray) -> np.ndarray:
    return array.astype(np.promote_types(array.dtype, np.float64), copy=False)


def adjoint(matrix: np.ndarray) -> np.ndarray:
    return matrix.conj().mT


def squared_norm(array: np.ndarray) -> float:
    """Short dot products summed in double precision: one long one loses digits in single precision."""
    flat = array.ravel("K")
    rows, rest = np.split(flat, [flat.size - flat.size % _DOT_LENGTH])
    rows = rows.reshape(-1, _DOT_LENGTH)
    return float(np.vecdot(rows, rows).real.sum(dtype=np.float64)) + float(np.vdot(rest, rest).real)


def norm(array: np.ndarray) -> float:
    """Also of values whose squares would overflow."""
    peak = float(np.abs(array).max(initial=0))
    return peak and peak * math.sqrt(squared_norm(array / peak))


def gram(matrix: np.ndarray) -> np.ndarray:
    """`matrixᴴ matrix`, from short products summed in double precision."""
    parts = (matrix[start : start + _GRAM_ROWS] for start in range(0, len(matrix), _GRAM_ROWS))
    return sum((double(adjoint(part) @ part) for part in parts), start=np.zeros(()))


def gaussian(rng: np.random.Generator, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    values = rng.standard_normal(shape)
    return values + 1j * rng.standard_normal(shape) if dtype.kind == "c" else values


def orthonormal(matrix: np.ndarray) -> np.ndarray:
    """A basis whose first k columns span the first k of `matrix`, for each k."""
    return np.linalg.qr(matrix).Q


def widen(basis: np.ndarray, width: int, rng: np.random.Generator) -> np.ndarray:
    """The first `width` columns of an orthonormal basis, made up with random directions."""
    if basis.shape[1] >= width:
        return basis[:, :width]
    extra = gaussian(rng, (len(basis), width - basis.shape[1]), basis.dtype)
    return np.hstack([basis, orthonormal(np.hstack([basis, extra]))[:, basis.shape[1] :]])


def whitening(gram_matrix: np.ndarray, floor: float) -> np.ndarray:
    """T such that `Z T` is orthonormal, given `ZᴴZ`; dependent directions are left out.

    Columns are scaled to one length first, so that the short ones keep their digits.
    """
    lengths = np.sqrt(np.abs(np.diagonal(gram_matrix)))
    lengths[lengths == 0] = 1
    values, vectors = np.linalg.eigh(gram_matrix / np.outer(lengths, lengths))
    kept = values > floor * max(values[-1], 0)
    return vectors[:, kept] / np.sqrt(values[kept]) / lengths[:, None]


def thin_svd(tall: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`u, s, vh` of a tall matrix; quick, and in its own precision, if its columns are nearly orthogonal."""
    products = gram(tall)
    to_basis = whitening(products, 1e-2)
    if to_basis.shape[1] < tall.shape[1]:
        return np.linalg.svd(double(tall), full_matrices=False)
    rotation, values, vh = np.linalg.svd(adjoint(to_basis) @ products)
    return tall @ (to_basis @ rotation).astype(tall.dtype), values, vh


def left_singular(matrix: np.ndarray, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The leading `count` left singular vectors (default: all), and all squared singular values."""
    rows, columns = matrix.shape
    count = min(rows, columns) if count is None else count
    if rows <= columns:
        energies, vectors = np.linalg.eigh(matrix @ adjoint(matrix))
        energies, vectors = energies[::-1], vectors[:, ::-1]
        if energies[min(count, rows - 1)] > _RESOLVED * energies[0]:
            return vectors[:, :count], np.maximum(energies, 0)
        matrix = adjoint(np.asarray(np.linalg.qr(adjoint(matrix), mode="r")))
    elif count < columns:
        energies, right = np.linalg.eigh(adjoint(matrix) @ matrix)
        if energies[-1 - count] > _RESOLVED * energies[-1]:
            return orthonormal(matrix @ right[:, ::-1][:, :count]), np.maximum(energies[::-1], 0)
    vectors, values, _ = np.linalg.svd(matrix, full_matrices=False)
    return widen(vectors, count, np.random.default_rng(0)), values**2


def leading_subspace(
    matrix: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Like `left_singular`, but approximate for a large matrix, and then with only some of the values."""
    width = count + max(4, count // 4)
    if len(matrix) <= 4 * width or matrix.shape[1] <= 2 * width:
        return left_singular(matrix, count)
    basis = gaussian(rng, (len(matrix), width), matrix.dtype)
    for _ in range(2):
        basis = orthonormal(matrix @ adjoint(adjoint(basis) @ matrix))
    rotation, energies = left_singular(adjoint(basis) @ matrix, count)
    return basis @ rotation, energies


def rank_within(energies: np.ndarray, allowed: float) -> int:
    """The fewest leading terms, and at least one, that leave out no more than `allowed`."""
    tails = np.cumsum(energies[::-1])[::-1]
    return max(1, int(np.count_nonzero(tails > allowed)))


def peak_phases(matrix: np.ndarray) -> np.ndarray:
    """The sign or phase of each column's largest entry. Among near ties the first counts."""
    sizes = np.abs(matrix)
    peaks = matrix[np.argmax(sizes >= 0.999 * sizes.max(axis=0), axis=0), np.arange(matrix.shape[1])]
    peaks = np.where(peaks == 0, 1, peaks)
    return peaks / np.abs(peaks)


def unfold(tensor: np.ndarray, modes: tuple[int, ...]) -> np.ndarray:
    """The matrix whose rows run over `modes`; a view where the layout allows."""
    rest = [mode for mode in range(tensor.ndim) if mode not in modes]
    return tensor.transpose(*modes, *rest).reshape(math.prod(tensor.shape[mode] for mode in modes), -1)
