"""What a streamed pass costs beside a bare read, how it scales to two workers, and what small calls cost.

python -m benchmarks.passes [chunkings] [workers] [small]
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import timeit
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import dask
import numpy as np
import tensorly as tl
import zarr

import tnd
from benchmarks import inputs
from benchmarks.measuring import print_header, print_row
from tnd.cluster.local import local_client
from tnd.kernels.boxes import grow, split, whole

LAYOUTS = {
    "128 × 256 × 256": {"chunks": (128, 256, 256)},
    "time slices": {"chunks": (1, 512, 512)},
    "pencils": {"chunks": (1024, 16, 16)},
    "64 KiB chunks": {"chunks": (16, 32, 32)},
    "shards of 256 KiB chunks": {"chunks": (16, 64, 64), "shards": (128, 256, 256)},
}
FITS = ("svd", "tucker", "tt", "cp")
STREAMED = {"tnd.memory": "900MiB"}


def medians(*calls, repeats=3):
    """Seconds for each call, from alternating runs."""
    runs = [[timeit.timeit(call, number=1) for call in calls] for _ in range(repeats)]
    return [median(each) for each in zip(*runs, strict=True)]


def bare_read(path):
    """zarr reads the store in blocks of 32 MiB on all cores, and drops them."""
    array = zarr.open_array(path, mode="r")
    boxes = split(whole(array.shape), grow(array.shards or array.chunks, array.shape, 2**23))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda box: array[box].size, boxes))


def chunkings(planted, scratch):
    print_header("Layout", "Bare read", *(f"{name}: a pass ÷ the read (passes)" for name in FITS))
    values, path = zarr.open_array(planted)[...], scratch / "layout.zarr"
    for title, layout in LAYOUTS.items():
        zarr.create_array(path, data=values, overwrite=True, **layout)
        passes = {}

        def fit(name, passes=passes):
            passes[name] = getattr(tnd, name)(path, 16).info.passes

        with dask.config.set(STREAMED):
            read, *fits = medians(partial(bare_read, path), *(partial(fit, name) for name in FITS))
        cells = (
            f"{t / passes[name] / read:.2f} ({passes[name]})" for name, t in zip(FITS, fits, strict=True)
        )
        print_row(title, f"{read:.2f} s", *cells)


def pin(core):
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), {core})


def workers(planted, scratch):
    print_header("Streamed, on workers pinned to a core each", "One worker", "Two", "Speed")

    def fit(name, client):
        with client.as_current():
            assert getattr(tnd, name)(planted, 16).info.passes > 1

    with ExitStack() as stack:
        clients = []
        for count in (1, 2):
            with dask.config.set({"tnd.memory": count * 768 * 2**20}):
                clients.append(client := stack.enter_context(local_client(count)))
            for address, core in zip(client.nthreads(), sorted(os.sched_getaffinity(0)), strict=False):
                client.run(pin, core, workers=[address])
            fit("cp", client)  # the workers import tnd
        for name in FITS:
            one, two = medians(*(partial(fit, name, client) for client in clients))
            print_row(name, f"{one:.2f} s", f"{two:.2f} s", f"{one / two:.2f}×")


def best_of_five(x):
    fit = partial(tl.decomposition.parafac, x, 5, init="random", return_errors=True)
    return min((fit(random_state=seed) for seed in range(5)), key=lambda found: found[1][-1])[0]


def small(planted, scratch):
    print_header("50³ at rank 5", "Input", "TensorLy", "tnd", "Error: TensorLy, tnd")
    peers = {
        "svd": (lambda x: tl.truncated_svd(x.reshape(50, -1), 5), lambda f: (f[0] * f[1]) @ f[2]),
        "tucker": (lambda x: tl.decomposition.tucker(x, [5] * 3), tl.tucker_to_tensor),
        "tt": (lambda x: tl.decomposition.tensor_train(x, [1, 5, 5, 1]), tl.tt_to_tensor),
        "cp": (lambda x: tl.decomposition.parafac(x, 5), tl.cp_to_tensor),
        "cp, TensorLy's best of five starts": (best_of_five, tl.cp_to_tensor),
    }
    tensors = {
        f"rank {rank} and noise": tnd.generate(shape=(50,) * 3, rank=rank, noise=0.1, dtype="float64").values
        for rank in (5, 12)
    }
    for title, x in {**tensors, "noise": np.random.default_rng(0).random((50,) * 3)}.items():
        for name, (theirs, dense) in peers.items():
            ours = partial(getattr(tnd, name.partition(",")[0]), x, 5)
            error = np.linalg.norm(dense(theirs(x)).reshape(x.shape) - x) / np.linalg.norm(x)
            errors = f"{error:.5f}, {ours().info.relative_error:.5f}"
            times = medians(partial(theirs, x), ours, repeats=9)
            print_row(name, title, *(f"{1e3 * each:.1f} ms" for each in times), errors)
    command = [sys.executable, "-m", "tnd", "--help"]
    (seconds,) = medians(partial(subprocess.run, command, check=True, capture_output=True), repeats=9)
    print(f"\n`tnd --help` takes {seconds:.2f} s.")


PARTS = {part.__name__: part for part in (chunkings, workers, small)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the input")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts or PARTS:
            PARTS[name](inputs.store("planted", arguments.data or Path(scratch), 0), Path(scratch))


if __name__ == "__main__":
    main()
