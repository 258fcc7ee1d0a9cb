"""Exact samples from a chain, and the filling of missing cells."""

import numpy as np

from tnd.kernels.chain.exact import Chain, Matrices, Transfer, advance, hermitian, row_slices

_ENVIRONMENT_BYTES = 32 * 2**20  # the right states of the rows that are filled together


def _right_states(chain: Chain, codes: np.ndarray) -> list[np.ndarray]:
    """For each column, the state of everything to its right."""
    states = [np.ones((codes.shape[1], 1))]
    for step, column in zip(chain.mirrored.steps[:-1], codes[:0:-1], strict=True):
        states.append(advance(step, states[-1], column)[0])
    return states[::-1]


def _draw(masses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """For masses of shape (options, rows), one option a row, drawn in proportion."""
    ends = np.maximum(masses, 0, order="C")
    for option in range(1, len(ends)):  # several times faster than cumsum along a short axis
        ends[option] += ends[option - 1]
    return (ends[:-1] <= rng.random(ends.shape[1]) * ends[-1]).sum(axis=0, dtype=np.uint32)


def sample(chain: Chain, given: np.ndarray, rows: int, rng: np.random.Generator) -> np.ndarray:
    """Codes of `rows` draws that agree with `given`, one code a column (0: free).

    The purification index is drawn along with the category and dropped, so the state stays a vector.
    """
    codes = np.empty((len(given), rows), given.dtype)
    columns = []
    rights = _right_states(chain, given[:, None])
    for core, code, right in zip(chain.cores, given.tolist(), rights, strict=True):
        operators = (core[code - 1 : code] if code else core).reshape(-1, *core.shape[2:])
        right = right.T
        if chain.squared:
            rho = hermitian(right.reshape(core.shape[3], -1), np.iscomplexobj(core))
            values, vectors = np.linalg.eigh(rho)
            right = vectors * np.sqrt(np.maximum(values, 0))
        columns.append((Matrices(operators), np.hstack(list(operators @ right)), code or 1))

    purification = chain.cores[0].shape[1]
    for part in row_slices(rows, max(probe.itemsize * max(probe.shape) for _, probe, _ in columns)):
        states = np.ones((part.stop - part.start, 1))
        for column, (step, probe, first_code) in enumerate(columns):
            masses = states @ probe
            if chain.squared:
                parts = masses.view(np.float64).reshape(len(states), step.codes, -1)
                masses = np.einsum("rok,rok->ro", parts, parts)
            drawn = _draw(masses.T, rng).astype(np.min_scalar_type(step.codes))
            codes[column, part] = drawn // purification
            codes[column, part] += first_code
            states = advance(step, states, drawn)[0]
    return codes


def _category_masses(step: Transfer, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.stack([np.einsum("ij,ij->i", step.apply(left, code), right) for code in range(1, step.codes)])


def fill(chain: Chain, codes: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
    """`codes` with each missing cell set to its most probable category given the row's observed cells.

    With `rng`, a row's missing cells are drawn jointly instead. A row that is impossible stays as it is.
    """
    filled = codes.copy()
    incomplete = np.flatnonzero(~codes.all(axis=0))
    bytes_a_row = 8 * sum(step.width_out for step in chain.steps)
    for part in row_slices(len(incomplete), bytes_a_row, _ENVIRONMENT_BYTES):
        rows = incomplete[part]
        known = codes[:, rows]
        states = np.ones((len(rows), 1))
        for column, (step, right) in enumerate(zip(chain.steps, _right_states(chain, known), strict=True)):
            if len(missing := np.flatnonzero(known[column] == 0)):
                masses = _category_masses(step, states[missing], right[missing])
                chosen = masses.argmax(axis=0) if rng is None else _draw(masses, rng)
                filled[column, rows[missing]] = np.where(masses.max(axis=0) > 0, chosen + 1, 0)
            states = advance(step, states, known[column] if rng is None else filled[column, rows])[0]
    return filled
