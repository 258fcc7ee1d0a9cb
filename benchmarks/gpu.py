"""Density models and embeddings on a GPU, beside the same machine's CPU.

python -m benchmarks.gpu check|speed DATA_FOLDER [JOB ...]      needs JAX with CUDA

`check` fits each job on the CPU, twice on the GPU, and on two workers that share the GPU. It loads the saved
models without JAX and compares them. `speed` times whole fits, compilation included, and their median step.
Every fit has a process of its own. DATA_FOLDER holds nltcs/{train,valid,test}.csv.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import skimage.data
import xarray as xr

import tnd
from benchmarks.density_data import hidden_markov_rows
from benchmarks.measuring import in_new_process, print_header, print_row
from tnd.cluster.local import local_client
from tnd.engine.progress import Progress, reporting_to

MODELS = ["hmm", "positive", "born", "complex-born", "lps", "complex-lps"]
CHECKED = [*(f"small:{model}:4" for model in MODELS), "small:complex-born:16", "tensor:lps:4", "thumbnail"]
TIMED = [
    "nltcs:complex-born:8",
    "large:born:8",
    "large:born:32",
    "large:complex-born:64",
    "large:complex-lps:8",
    "tensor:lps:4",
    "photograph",
]
LARGE_ROWS = 4_000_000


def small_table(part: int) -> pd.DataFrame:
    """Few enough cells to enumerate, and with 5% of them missing."""
    rows = hidden_markov_rows(20_000, 8, 3, part)
    return rows.astype("Int8").mask(np.random.default_rng(part).random(rows.shape) < 0.05)


def prepared(job: str, folder: str):
    """The fit, and what measures its model: held-out NLL, KL, or RMSE on unseen pixels."""
    data, *rest = job.split(":")
    options = {"model": rest[0], "rank": int(rest[1])} if rest else {}
    if data == "small":
        held = small_table(1)
        fit = partial(tnd.fit_density, small_table(0), validation=held, batch_size=1024, epochs=10, **options)
        return fit, lambda model: model.nll(held)
    if data == "nltcs":
        train, valid, test = (Path(folder, "nltcs", f"{split}.csv") for split in ("train", "valid", "test"))
        return partial(tnd.fit_density, train, validation=valid, **options), lambda model: model.nll(test)
    if data == "large":
        rows, test = hidden_markov_rows(LARGE_ROWS, 32, 8), hidden_markov_rows(10_000, 32, 8, part=1)
        return partial(tnd.fit_density, rows, epochs=1, **options), lambda model: model.nll(test)
    if data == "tensor":
        x = np.random.default_rng(0).random((20, 20, 20))
        return partial(tnd.fit_pmf, x, max_iter=300, **options), lambda model: model.kl(x)
    stride, options = (4, {"epochs": 100}) if data == "thumbnail" else (1, {})
    image = skimage.data.astronaut()[::stride, ::stride] / 255
    seen = np.random.default_rng(1).random(image.shape[:2]) < 0.2
    x = xr.DataArray(np.where(seen[..., None], image, np.nan), dims=("row", "column", "rgb"))
    fit = partial(tnd.fit_embedding, x, **options)
    return fit, lambda model: float(np.sqrt(np.mean((model.reconstruct().values - image)[~seen] ** 2)))


class Clock(Progress):
    def __init__(self) -> None:
        self.is_training, self.times = False, []

    def begin(self, label: str, total: float, unit: str = "bytes") -> None:
        self.is_training = unit in ("steps", "iterations")

    def advance(self, amount: float) -> None:
        self.times += [time.perf_counter()] * self.is_training


def fitted(job: str, folder: str, device: str, workers: int = 0, output: str | None = None) -> dict:
    os.environ["JAX_PLATFORMS"] = device  # JAX fails rather than fall back on another
    fit, measure = prepared(job, folder)
    place = {"train_on": "workers"} if workers and not job.startswith("tensor") else {}
    with local_client(workers) if workers else nullcontext(), reporting_to(clock := Clock()):
        started = time.perf_counter()
        model = fit(**place)
        seconds = time.perf_counter() - started
    if output:
        model.save(output)
    step = statistics.median(np.diff(clock.times))
    return {"seconds": seconds, "step": step, "steps": len(clock.times), "error": measure(model)}


def enumerated(model) -> np.ndarray:
    """Every cell's probability, from the definition of the chain and in double precision."""
    squared = model.model not in ("positive", "hmm")
    states = np.ones((1, 1))
    for core in model.chain.cores:
        if squared:
            states = np.einsum("...ij,xkia,xkjb->...xab", states, core.conj(), core, optimize=True)
        else:
            states = np.einsum("...ei,xia->...xea", states, core[:, 0])
    masses = states[..., 0, 0].real
    return masses / masses.sum()


def values(model) -> np.ndarray:
    return enumerated(model) if hasattr(model, "chain") else model.reconstruct().values


def table_checks(model, on_cpu) -> list[str]:
    """The errors of the device's own NLL and of the probabilities; the cells drawn or filled otherwise."""
    held, joint = small_table(1), enumerated(model)
    labels = [[int(label) for label in column.labels] for column in model.chain_categories]
    rows = held[list(model.column_order)].itertuples(index=False)
    cells = (
        tuple(
            slice(None) if cell is pd.NA else own.index(cell) for cell, own in zip(row, labels, strict=True)
        )
        for row in rows
    )
    nll = -np.mean([np.log(joint[cell].sum()) for cell in cells])
    every = pd.MultiIndex.from_product(labels, names=model.column_order).to_frame(index=False)
    errors = [model.info.details["validation_nll"] / nll - 1, np.exp(model.log_prob(every)).sum() - 1]
    drawn, filled = (
        (ask(model).to_numpy() != ask(on_cpu).to_numpy()).sum()
        for ask in (lambda each: each.sample(10_000, seed=0), lambda each: each.impute(held))
    )
    return [
        *(f"{abs(error):.0e}" for error in errors),
        f"{drawn} of 80,000",
        f"{filled} of {held.isna().sum().sum():,}",
    ]


def check(jobs: list[str], folder: str, gpu: str) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    runs = [("cpu", 0), (gpu, 0), (gpu, 0), (gpu, 2)]

    def row(job: str) -> list[str]:
        errors, models = [], []
        with tempfile.TemporaryDirectory() as scratch:
            paths = [f"{scratch}/{number}.zarr" for number in range(len(runs))]
            run = partial(in_new_process, fitted, job=job, folder=folder)
            with ThreadPoolExecutor() as threads:
                started = [
                    threads.submit(run, device=device, workers=workers, output=path)
                    for (device, workers), path in zip(runs, paths, strict=True)
                ]
            errors = [each.result()["error"] for each in started]
            models = [tnd.load_model(path) for path in paths]
            first, second = values(models[1]), values(models[2])
            repeated = np.abs(first - second).max() / np.abs(first).max()
            more = table_checks(models[1], models[0]) if job.startswith("small") else [""] * 4
        return [job, *(f"{errors[at]:.6f}" for at in (0, 1, 3)), f"{repeated:.0e}", *more]

    titles = ["NLL's error", "Total's error", "Drawn otherwise", "Filled otherwise"]
    print_header("Job", "CPU", "GPU", "Two workers", "Repeat's difference", *titles)
    with ThreadPoolExecutor(max(1, os.cpu_count() // 4)) as threads:
        for cells in threads.map(row, jobs):
            print_row(*cells)


def speed(jobs: list[str], folder: str, gpu: str) -> None:
    titles = ("fit", "step", "steps", "error")
    print_header("Job", *(f"{device} {title}" for title in titles for device in ("CPU", "GPU")))
    formats = {"seconds": "{:.1f} s", "step": "{:.2f} ms", "steps": "{:,}", "error": "{:.4f}"}
    for job in jobs:
        runs = [in_new_process(fitted, job=job, folder=folder, device=device) for device in ("cpu", gpu)]
        for run in runs:
            run["step"] *= 1000
        print_row(job, *(text.format(run[name]) for name, text in formats.items() for run in runs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=["check", "speed"])
    parser.add_argument("folder")
    parser.add_argument("jobs", nargs="*", help=f"such as {TIMED[1]} or {TIMED[-1]}")
    parser.add_argument("--platform", default="cuda", help="JAX's name for the GPU")
    parsed = parser.parse_args()
    task, jobs = (check, CHECKED) if parsed.task == "check" else (speed, TIMED)
    task(parsed.jobs or jobs, parsed.folder, parsed.platform)
