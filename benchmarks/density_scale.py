"""A table larger than the workers' memory, on worker processes with 1 GiB and one core each.

python -m benchmarks.density_scale make FOLDER [--rows N]    ingest 250 million rows × 32 columns (8 GB)
python -m benchmarks.density_scale fit FOLDER                train and score on two workers
python -m benchmarks.density_scale race FOLDER               time to a held-out NLL on one and two workers

FOLDER needs 7 GB, and the temporary folder 8 GB for the shuffled rows.
"""

import argparse
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dask

import tnd
from benchmarks.density_data import lazy_rows
from tnd.api.catalog import SCORE
from tnd.api.operation import Call
from tnd.cluster.connect import connect
from tnd.cluster.resources import active_client
from tnd.engine.progress import Progress, reporting_to
from tnd.options.cluster import ClusterOptions


def peak_kib(process: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[1])


@contextmanager
def workers(count: int) -> Iterator[None]:
    with (
        dask.config.set({"tnd.memory": f"{count}GiB"}),
        connect(ClusterOptions(cluster="local", workers=count)),
    ):
        client = active_client()
        before = client.run(os.getpid)
        for process, core in zip(before.values(), sorted(os.sched_getaffinity(0)), strict=False):
            for thread in Path(f"/proc/{process}/task").iterdir():
                os.sched_setaffinity(int(thread.name), {core})
        yield
        peak = max(map(peak_kib, client.run(os.getpid).values()))
        restarts = len(set(client.run(os.getpid).values()) - set(before.values()))
        print(f"  {count} worker(s): peak {peak / 1024:.0f} MiB, {restarts} restarts")


@contextmanager
def timed(label: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{label}: {time.perf_counter() - started:.1f} s")


def make(folder: Path, arguments: argparse.Namespace) -> None:
    with workers(2), timed("generate twice and ingest"):
        print(tnd.ingest(lazy_rows(arguments.rows, 32, 4), folder / "table.zarr", overwrite=True))


def fit(folder: Path, arguments: argparse.Namespace) -> None:
    with workers(2):
        with timed("train"):
            model = tnd.fit_density(folder / "table.zarr", model="born", rank=arguments.rank or 8)
        print(model)
        with timed("score to Parquet"):
            scoring = Call(SCORE, {}, folder / "scores.parquet", overwrite=True)
            print(scoring.run({"model": model, "input": folder / "table.zarr"}).notes)


class Reached(Exception):
    pass


class Finish(Progress):
    """Ends a fit when its held-out NLL is low enough."""

    def __init__(self, nll: float) -> None:
        self.nll, self.steps, self.training_began = nll, 0, 0.0

    def begin(self, label: str, total: float, unit: str = "bytes") -> None:
        self.steps, self.training_began = 0, time.perf_counter()

    def advance(self, amount: float) -> None:
        self.steps += 1

    def note(self, text: str) -> None:
        if float(text.split()[-1]) <= self.nll:
            raise Reached


def race(folder: Path, arguments: argparse.Namespace) -> None:
    for count in [2, 1] * arguments.repeats:
        finish = Finish(arguments.nll)
        with workers(count):
            started = time.perf_counter()
            with suppress(Reached), reporting_to(finish):
                model = tnd.fit_density(folder / "table.zarr", model="positive", rank=arguments.rank or 32)
                raise SystemExit(f"it converged at {model.info.details['validation_nll']}, above --nll")
            seconds, shuffling = time.perf_counter() - started, finish.training_began - started
            print(
                f"NLL {finish.nll} after {finish.steps} steps: {seconds:.1f} s ({shuffling:.1f} s to shuffle)"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["make", "fit", "race"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=250_000_000)
    parser.add_argument("--rank", type=int)
    parser.add_argument("--nll", type=float, default=38.5)
    parser.add_argument("--repeats", type=int, default=3)
    parsed = parser.parse_args()
    {"make": make, "fit": fit, "race": race}[parsed.task](parsed.folder, parsed)
