"""A tensor with one very long mode and few other cells is fitted through a square one.

With A the unfolding (other cells × long mode) and A = S Vᴴ for an orthonormal V, any decomposition of S
is one of A with the same error. The long factor is then a product with the data, and may stay lazy.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from tnd.decomposition.problem import Problem, Route, Solution
from tnd.decomposition.svd.unfolding import Unfolding, apply_gram, gram_passes, gram_specs
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import Aligned, others
from tnd.kernels.linalg import eps, whitening

Routes = Callable[[Source], Iterator[Route]]
# Up to this many other cells the route is the quickest; up to the second, it still saves memory.
_QUICK_CELLS, _MOST_CELLS = 512, 4096
# A shorter factor costs too little to be worth a pass.
_LONG = 2**16


def long_mode_routes(problem: Problem, source: Source, routes: Routes) -> Iterator[Route]:
    """`routes`, with the route through a square tensor before or after them where it applies."""
    unfolding = Unfolding(source.shape, others(source.order, [problem.longest]))
    length, height = source.shape[problem.longest], unfolding.height
    if length < _LONG or height > _MOST_CELLS or not problem.can_shorten(height):
        yield from routes(source)
        return
    square = [height if mode == problem.longest else size for mode, size in enumerate(source.shape)]
    name = f"{next(routes(source.derived(np.empty(square)))).name}, long mode folded away"
    specs = partial(gram_specs, source, unfolding, height)
    passes = 1 + gram_passes(source, unfolding, height)
    shortened = Route(name, specs, passes, partial(_solve, source, unfolding, routes))
    yield from [shortened, *routes(source)] if height <= _QUICK_CELLS else [*routes(source), shortened]


def _solve(source: Source, unfolding: Unfolding, routes: Routes) -> Solution:
    (mode,) = unfolding.columns
    source.promote()
    basis = np.eye(unfolding.height, dtype=source.dtype)
    (products,) = apply_gram(source, [(unfolding, basis)])
    energies, vectors = np.linalg.eigh(products.inner)
    if energies[0] < 1e-10 * energies[-1] and source.dtype == source.result_dtype:
        # Squaring has drowned the smallest values; in the basis of the eigenvectors it does not.
        basis = vectors[:, ::-1]
        (products,) = apply_gram(source, [(unfolding, basis)])
    # V = Aᴴ · to_long, and S = A V.
    energies = np.diagonal(products.inner).real
    real = energies > (1e3 * eps(source.dtype)) ** 2 * energies.max()  # the others are rounding
    to_basis = whitening(products.inner * np.outer(real, real), 1e4 * eps(source.dtype))
    to_basis = np.pad(to_basis, [(0, 0), (0, unfolding.height - to_basis.shape[1])])
    to_long, square = basis @ to_basis, products.image @ to_basis
    solution = next(routes(source.derived(np.moveaxis(unfolding.fold(square), -1, mode)))).solve()

    def lengthen(part: Aligned) -> Aligned:
        if part.modes != (mode,):
            return part
        weights = to_long @ part.array.reshape(unfolding.height, -1).conj()
        work = unfolding.coefficients(weights)
        if source.fits(work.spec):
            (long,) = source.run(work)
        else:
            long = source.contract_lazily(unfolding.rows, unfolding.fold(weights.conj()))
        return replace(part, array=long.reshape(-1, *part.array.shape[1:]))

    return replace(solution, parts=[lengthen(part) for part in solution.parts])
