"""CP by ALS sweeps over the data: one pass for each window of modes."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tnd.decomposition.convergence import negligible, report_error
from tnd.decomposition.cp.als import Constraints, CpFit, Objective, Starts, alternate
from tnd.engine.passes import Pass, PassSpec, Sums, Total
from tnd.kernels.boxes import Aligned, Modes, others
from tnd.kernels.cp import contract_outside
from tnd.kernels.linalg import double
from tnd.options.decomposition import CpOptions


def window_spec(components: int, window: Modes) -> PassSpec:
    return PassSpec([Total(window, (components,))])


def _kernel(window: Modes, block: np.ndarray, *factors: np.ndarray) -> Sums:
    return [np.moveaxis(contract_outside(block, window, [factor.T for factor in factors]), 0, -1)]


def cp_sweeps(
    starts: Starts, windows: Sequence[Modes], constraints: Constraints, span: int, options: CpOptions
) -> CpFit:
    source = constraints.source
    sweeps = 0

    def contract(window: Modes, factors: list[np.ndarray]) -> np.ndarray:
        # Unit rows keep a pass in single precision clear of overflow.
        lengths = [np.linalg.norm(factor, axis=1) + 1e-300 for factor in factors]
        outside = zip(others(source.order, window), factors, lengths, strict=True)
        operands = [Aligned(factor.T / length, (mode,)) for mode, factor, length in outside]
        (sums,) = source.run(Pass(partial(_kernel, window), operands, window_spec(len(factors[0]), window)))
        sums *= np.prod(lengths, axis=0)
        return np.ascontiguousarray(np.moveaxis(double(sums), -1, 0))

    def errors(factors: Starts, explained: np.ndarray) -> np.ndarray:
        nonlocal sweeps
        sweeps += 1
        found = np.maximum(source.energy - explained, 0)
        report_error(source, found.min())
        if sweeps < options.sweeps:
            source.promote_if_close(found.min())
        return found

    def enough(found: np.ndarray) -> np.ndarray:
        return negligible(source, found, options.tol) + source.floor * options.tol

    objective = Objective(contract, windows, errors, enough, constraints, {}, condensed=source.condensed)
    return alternate(objective, starts, options.sweeps, span, momentum=options.method == "auto")
