"""A whole training step of the default network, beside the same network in eager PyTorch.

python -m benchmarks.embedding_speed [--cores N]      needs `pip install torch`

A step draws a batch, adds noise to its vectors, and updates vectors and network by AdamW. Each side runs in
a process of its own on the same cores. PyTorch gets the faster of dense (fused) and sparse vector updates.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time

import numpy as np

CASES = {
    "512 x 512 x rgb": ((512, 512), 3),
    "10^4 x 10^3 x 10^2": ((10**4, 10**3, 10**2), 1),
    "10^6 x 10^5 x 10^3": ((10**6, 10**5, 10**3), 1),
}
BATCH, WARM_UP, STEPS = 1024, 50, 400


def random_cells(shape: tuple[int, ...], channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Every index occurs."""
    rng, count = np.random.default_rng(0), -(-max(2**18, *shape) // BATCH) * BATCH
    positions = np.stack([rng.permutation(np.arange(count) % size) for size in shape], axis=1)
    return positions, rng.standard_normal((count, channels), np.float32)


class Done(Exception):
    pass


def tnd_step(positions: np.ndarray, values: np.ndarray) -> float:
    import pandas as pd

    import tnd
    from tnd.engine.progress import Progress, reporting_to

    class Clock(Progress):
        def begin(self, label: str, total: float, unit: str = "bytes") -> None:
            self.is_training, self.times = unit == "steps", []

        def advance(self, amount: float) -> None:
            self.times += [time.perf_counter()] * self.is_training
            if len(self.times) > WARM_UP + STEPS:
                raise Done

    names = [f"value {number}" for number in range(values.shape[1])]
    table = pd.DataFrame(positions).add_prefix("dim ").assign(**dict(zip(names, values.T, strict=True)))
    columns = {"channel": names} if len(names) > 1 else {"variable": names[0]}
    try:
        with reporting_to(clock := Clock()):
            dims = list(table)[: positions.shape[1]]
            tnd.fit_embedding(table, dim_names=dims, batch_size=BATCH, validation=None, epochs=99, **columns)
    except Done:
        return (clock.times[-1] - clock.times[WARM_UP]) / STEPS
    raise SystemExit("the fit ended before it was timed")


def torch_step(positions: np.ndarray, values: np.ndarray, sparse: bool) -> float:
    import torch
    from torch import nn

    sizes = positions.max(axis=0) + 1
    table = nn.Embedding(int(sizes.sum()), 8, sparse=sparse)
    hidden = [layer for inputs in (8 * len(sizes), 128, 128) for layer in (nn.Linear(inputs, 128), nn.SiLU())]
    network = nn.Sequential(*hidden, nn.Linear(128, values.shape[1]))
    dense = [*network.parameters(), *([] if sparse else table.parameters())]
    optimizers = [torch.optim.AdamW(dense, 0.01, weight_decay=0.05, fused=True)]
    optimizers += [torch.optim.SparseAdam(table.parameters(), 0.1)] if sparse else []
    cells, targets = torch.from_numpy(positions + np.cumsum(sizes) - sizes), torch.from_numpy(values)
    batches, times = torch.randperm(len(cells)).reshape(-1, BATCH), []
    while len(times) <= WARM_UP + STEPS and (len(times) < 2 * WARM_UP or times[-1] - times[0] < 2):
        batch = batches[len(times) % len(batches)]
        vectors = table(cells[batch]).flatten(1)
        loss = nn.functional.mse_loss(network(vectors + 0.2 * torch.randn_like(vectors)), targets[batch])
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        times.append(time.perf_counter())
    return (times[-1] - times[WARM_UP]) / (len(times) - 1 - WARM_UP)


def one_side(side: str) -> None:
    for case in CASES.values():
        cells = random_cells(*case)
        print(tnd_step(*cells) if side == "tnd" else min(torch_step(*cells, s) for s in (False, True)))


def compare(cores: int, repeats: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    runs: dict[str, list[list[float]]] = {"tnd": [], "torch": []}
    for side in [*runs] * repeats:
        printed = subprocess.check_output([sys.executable, "-m", __spec__.name, "--side", side], text=True)
        runs[side].append([*map(float, printed.split())])
    print(f"ms a step of {BATCH} cells on {cores} core(s)")
    for number, case in enumerate(CASES):
        ours, theirs = (1000 * statistics.median(run[number] for run in each) for each in runs.values())
        print(f"{case:20} tnd {ours:5.2f}   PyTorch {theirs:5.2f}   ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cores", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parsed = parser.parse_args()
    one_side(parsed.side) if parsed.side else compare(parsed.cores, parsed.repeats)
