"""Gradient rows a second on one core, beside batched PyTorch autograd.

taskset -c 0 python -m benchmarks.density_speed [--torch-python PYTHON]

16 columns of 8 categories, single precision, and fresh random rows for every batch. Both sides compute the
gradient of the NLL, log Z included. PyTorch runs in its own process, so it can live in another environment.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np

COLUMNS, CATEGORIES = 16, 8
CASES = [("born", 8), ("born", 32), ("complex-lps", 8)]
BATCHES = [256, 1024, 4096]


def rows_a_second(gradient: Callable[[np.ndarray], object], batch: int) -> float:
    batches = np.random.default_rng(0).integers(CATEGORIES, size=(64, batch, COLUMNS), dtype=np.uint8)
    gradient(batches[0])
    started = time.perf_counter()
    for done, rows in enumerate(itertools.cycle(batches), 1):
        gradient(rows)
        if (seconds := time.perf_counter() - started) > 0.7:
            return done * batch / seconds
    raise AssertionError


def torch_gradient(model: str, rank: int) -> Callable[[np.ndarray], object]:
    import torch

    torch.set_num_threads(1)
    purification, dtype = (2, torch.complex64) if model == "complex-lps" else (1, torch.float32)
    shape = (CATEGORIES, purification, rank, rank)
    cores = [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(COLUMNS)]

    def log_mass(operators: list, rows: int, doubled: bool) -> torch.Tensor:
        state, logs = torch.ones(rows, rank if doubled else 1, rank, dtype=dtype), torch.zeros(rows)
        for core in operators:
            state = (core.mH @ state[:, None] @ core).sum(dim=1) if doubled else state @ core[:, 0]
            scale = state.detach().abs().amax(dim=(1, 2))
            state, logs = state / scale[:, None, None], logs + scale.log()
        return (logs + state[:, 0, 0].abs().log()) * (1 if doubled else 2)

    def gradient(rows: np.ndarray) -> object:
        codes = torch.from_numpy(rows).long()
        chosen = [core[codes[:, column]] for column, core in enumerate(cores)]
        log_partition = log_mass([core.flatten(0, 1)[None] for core in cores], 1, doubled=True)
        return torch.autograd.grad(
            log_partition[0] - log_mass(chosen, len(rows), purification > 1).mean(), cores
        )

    return gradient


def tnd_gradient(model: str, rank: int) -> Callable[[np.ndarray], object]:
    from tnd.budget import thread_resources
    from tnd.density.cores import Likelihood
    from tnd.density.plans import form_of
    from tnd.engine.training.rows import WeightedRows
    from tnd.options.density import DensityOptions

    form = form_of(DensityOptions(model=model, rank=rank), [CATEGORIES] * COLUMNS, thread_resources())
    objective = Likelihood(form, np.full(COLUMNS * CATEGORIES, 1 / CATEGORIES), np.arange(COLUMNS))
    params = objective.random_start(np.random.default_rng(0))
    return lambda rows: objective.gradient(params, objective.prepare(WeightedRows(rows + 1)))


def speeds(make: Callable[[str, int], Callable[[np.ndarray], object]]) -> list[float]:
    return [rows_a_second(make(*case), batch) for case in CASES for batch in BATCHES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--torch-only", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.torch_only:
        print(*speeds(torch_gradient))
        return
    ours, theirs = [], []
    for _ in range(3):
        printed = subprocess.check_output(
            [arguments.torch_python, "-m", "benchmarks.density_speed", "--torch-only"]
        )
        theirs.append(list(map(float, printed.split())))
        ours.append(speeds(tnd_gradient))
    print("| Model | Rank | Batch | PyTorch | tnd | Ratio |\n| --- | --- | --- | --- | --- | --- |")
    for at, ((model, rank), batch) in enumerate(itertools.product(CASES, BATCHES)):
        peer, own = (statistics.median(run[at] for run in runs) for runs in (theirs, ours))
        figures = (f"{round(peer, -2):,.0f}", f"{round(own, -2):,.0f}", f"{own / peer:.1f}×")
        print("", model, rank, batch, *figures, "", sep=" | ")


if __name__ == "__main__":
    main()
