"""Exact probabilities under a chain: a left-to-right product of transfer maps, rescaled at each step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tnd.kernels.chain.batches import runs_within

_STATE_BYTES = 2 * 2**20  # the rows walked together stay in the processor's cache
_TABLE_BYTES = 64 * 2**20  # the memory allowed for tables of maps
_LARGEST_TABULATED_RANK = 12  # beyond it, rank³ by the operators beats rank⁴ by a matrix


class Matrices:
    """A column's transfer maps, one matrix a code."""

    def __init__(self, matrices: np.ndarray) -> None:
        self.matrices = matrices
        self.codes, self.width_in, self.width_out = matrices.shape

    @classmethod
    def of_categories(cls, matrices: np.ndarray) -> "Matrices":
        return cls(np.concatenate([matrices.sum(axis=0, keepdims=True), matrices]))

    def apply(self, states: np.ndarray, code: int) -> np.ndarray:
        return states @ self.matrices[code]


class KrausMaps:
    """A column's transfer maps by their Kraus operators, ρ ↦ Σ K† ρ K. ρ is held flat, as Re ρ + Im ρ."""

    def __init__(self, core: np.ndarray) -> None:
        self.core = core
        self.codes, self.width_in, self.width_out = len(core) + 1, core.shape[2] ** 2, core.shape[3] ** 2

    def apply(self, states: np.ndarray, code: int) -> np.ndarray:
        left, right = self.core.shape[2:]
        operators = self.core[code - 1] if code else self.core.reshape(-1, left, right)
        rho = hermitian(states.reshape(-1, left, left), np.iscomplexobj(self.core)).reshape(-1, left)
        transposed = np.zeros((len(states) * right, right), self.core.dtype)
        for operator in operators:
            half = (rho @ operator).reshape(-1, left, right).swapaxes(1, 2)
            transposed += half.reshape(-1, left) @ operator.conj()
        return (transposed.real - transposed.imag).reshape(len(states), right * right)

    def tabulated(self) -> Matrices:
        basis = np.eye(self.width_in)
        return Matrices.of_categories(np.stack([self.apply(basis, code) for code in range(1, self.codes)]))


Transfer = Matrices | KrausMaps


def hermitian(packed: np.ndarray, is_complex: bool) -> np.ndarray:
    """The matrices ρ of which `packed` is Re ρ + Im ρ."""
    if not is_complex:
        return packed
    mirrored = packed.swapaxes(-1, -2)
    return (packed + mirrored) / 2 + 0.5j * (packed - mirrored)


def advance(step: Transfer, states: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row after its map, scaled to length one unless it is zero, and the lengths that it had."""
    order = np.argsort(codes, kind="stable")  # rows that share a code share one matrix product
    counts = np.bincount(codes)
    ends = np.cumsum(counts)
    grouped = states.take(order, axis=0)
    moved = [step.apply(grouped[ends[c] - counts[c] : ends[c]], c) for c in np.flatnonzero(counts).tolist()]
    place = np.empty_like(order)
    place[order] = np.arange(len(order))
    states = np.concatenate(moved).take(place, axis=0)
    flat = states.view(np.float64)
    lengths = np.sqrt(np.einsum("ij,ij->i", flat, flat))
    flat *= (1 / np.where(lengths > 0, lengths, 1))[:, None]
    return states, lengths


def row_slices(rows: int, bytes_a_row: int, budget: int = _STATE_BYTES) -> Iterator[slice]:
    size = max(16, budget // bytes_a_row)
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def _log_walk(steps: Sequence[Transfer], codes: np.ndarray) -> np.ndarray:
    """The log of the absolute value of each row's product of maps."""
    logs = np.zeros(codes.shape[1])
    for rows in row_slices(len(logs), 8 * max(step.width_out for step in steps)):
        states = np.ones((rows.stop - rows.start, 1))
        for step, column in zip(steps, codes[:, rows], strict=True):
            states, lengths = advance(step, states, column)
            with np.errstate(divide="ignore"):
                logs[rows] += np.log(lengths)
    return logs


def _merged(
    steps: Sequence[Transfer], codes: np.ndarray, has_missing: bool
) -> tuple[Sequence[Transfer], np.ndarray]:
    """Neighbouring columns multiplied into one table, where there are enough rows to pay for it."""
    tables = [step.matrices[0 if has_missing else 1 :] for step in steps if isinstance(step, Matrices)]
    if len(tables) < len(steps):
        return steps, codes
    width = max(step.width_out for step in steps)
    most = min(256, codes.shape[1] // (8 * width), _STATE_BYTES // (8 * width * 64))
    most = min(most, _TABLE_BYTES // (8 * width**2 * len(steps)))
    runs = runs_within([len(table) for table in tables], most)
    merged = []
    joint = np.zeros((len(runs), codes.shape[1]), codes.dtype)
    for run, symbols in zip(runs, joint, strict=True):
        product = tables[run[0]]
        symbols += codes[run[0]] - int(not has_missing)
        for column in run[1:]:
            table = tables[column]
            product = (product[:, None] @ table).reshape(-1, product.shape[1], table.shape[2])
            symbols *= np.array(len(table)).astype(codes.dtype)
            symbols += codes[column] - int(not has_missing)
        merged.append(Matrices(product))
    return merged, joint


@dataclass(frozen=True, eq=False)
class Chain:
    """Cores of shape (categories, purification, left, right); the outer bond of each end core is 1.

    T(x) is the product of the cores, or, if `squared`, its squared modulus summed over the purification.
    """

    cores: Sequence[np.ndarray]
    squared: bool

    def __reduce__(self) -> tuple[type, tuple[Sequence[np.ndarray], bool]]:
        return Chain, (self.cores, self.squared)  # the cached tables can be far larger than the cores

    @cached_property
    def _amplitudes(self) -> list[Transfer]:
        return [Matrices.of_categories(core[:, 0]) for core in self.cores]

    @cached_property
    def steps(self) -> list[Transfer]:
        """Each column's maps on real states, whose product is T."""
        if not self.squared:
            return self._amplitudes
        doubled = [KrausMaps(core) for core in self.cores]
        table_bytes = sum(8 * step.codes * step.width_in * step.width_out for step in doubled)
        if table_bytes > _TABLE_BYTES or max(step.width_out for step in doubled) > _LARGEST_TABULATED_RANK**2:
            return list(doubled)
        return [step.tabulated() for step in doubled]

    @cached_property
    def mirrored(self) -> "Chain":
        """The chain read from the right. The dot product of its state and this one's is T."""
        return Chain([core.conj().swapaxes(2, 3) for core in reversed(self.cores)], self.squared)

    @cached_property
    def log_partition(self) -> float:
        steps = [KrausMaps(core) for core in self.cores] if self.squared else self.steps
        return float(_log_walk(steps, np.zeros((len(self.cores), 1), np.uint8))[0])

    def log_prob(self, codes: np.ndarray) -> np.ndarray:
        """The log-probability of each row's observed cells."""
        complete = codes.all(axis=0)
        logs = np.empty(codes.shape[1])
        for has_missing, chosen in ((False, complete), (True, ~complete)):
            if chosen.any():
                rows = codes if chosen.all() else codes.compress(chosen, axis=1)
                by_amplitude = self.squared and not has_missing and self.cores[0].shape[1] == 1
                steps = self._amplitudes if by_amplitude else self.steps
                logs[chosen] = (1 + by_amplitude) * _log_walk(*_merged(steps, rows, has_missing))
        return logs - self.log_partition
