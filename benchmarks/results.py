"""Times plots, reports and exports of synthetic CP models, beside xarray and pandas.

Usage: python benchmarks/results.py FOLDER [CASE ...]
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import dask
import numpy as np
import tensorly as tl

import tnd

#: Each case's shape, rank, memory budget and tasks. A factor over a quarter of the budget stays in its store.
CASES = {
    "small": ((200, 60, 5), 3, "1GiB", ["plot", "report", "csv", "netcdf"]),
    "wide": ((1024, 512, 512), 16, "1GiB", ["plot", "netcdf", "xarray"]),
    "long": ((10**6, 4, 3), 4, "1GiB", ["plot", "csv", "pandas"]),
    "lazy": ((10**8, 4, 3), 2, "1GiB", ["plot", "report"]),
}
TASKS = {
    "plot": lambda model, out: model.plot().savefig(out / "plot.png"),
    "report": lambda model, out: tnd.report(model, out / "report.html"),
    "csv": lambda model, out: model.to_csv(out / "factors"),
    "pandas": lambda model, out: model.factors["dim_0"].to_pandas().to_csv(out / "pandas.csv"),
    "netcdf": lambda model, out: model.to_netcdf(out / "tnd.nc"),
    "xarray": lambda model, out: model.reconstruct().to_netcdf(out / "xarray.nc"),
}


def stored_model(path, shape, rank):
    if not path.exists():
        rng = np.random.default_rng(0)
        factors = [rng.standard_normal((size, rank), np.float32) for size in shape]
        tnd.from_tensorly(tl.cp_tensor.CPTensor((np.ones(rank, np.float32), factors))).save(path)
    return tnd.load_model(path)


def seconds(task, model, folder):
    with tempfile.TemporaryDirectory(dir=folder) as out:
        started = time.perf_counter()
        TASKS[task](model, Path(out))
        return time.perf_counter() - started


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for case in sys.argv[2:] or CASES:
        shape, rank, memory, tasks = CASES[case]
        with dask.config.set({"tnd.memory": memory}):
            model = stored_model(folder / f"{case}.zarr", shape, rank)
            times = [[seconds(task, model, folder) for task in tasks] for _ in range(3)]
        for task, each in zip(tasks, zip(*times, strict=True), strict=True):
            print(f"{case:6} {task:7} {statistics.median(each):6.2f} s", flush=True)
