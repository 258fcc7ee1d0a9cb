"""Times everyday jobs on tables and stores, each in a fresh process, start-up and compiling included.

Usage: python -m benchmarks.data_jobs FOLDER [JOB ...] [--scale 1 10] [--through command python pipeline]

At scale 1, a table has a million rows of 16 columns, a tensor 256 MiB, and the pmf 32^3 cells.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

#: Each job's operation, inputs, options, output suffix, and the same in Python.
JOBS = {
    "start": ("sample", {"model": "density.zarr"}, {"rows": 1}, ".csv", "model.sample(1)"),
    "compile": ("density", {"input": "few.csv"}, {"epochs": 1}, ".zarr", "tnd.fit_density(input, epochs=1)"),
    "ingest": ("ingest", {"input": "x.nc"}, {}, ".zarr", "tnd.ingest(input, output)"),
    "ingest-table": ("ingest", {"input": "rows.csv"}, {}, ".zarr", "tnd.ingest(input, output)"),
    "ingest-long": (
        "ingest",
        {"input": "long.csv"},
        {"variable": "value"},
        ".zarr",
        "tnd.ingest(input, output, variable='value')",
    ),
    "reconstruct": (
        "reconstruct",
        {"model": "cp.zarr"},
        {},
        ".zarr",
        "tnd.ingest(model.reconstruct(), output)",
    ),
    "density": ("density", {"input": "rows.csv"}, {}, ".zarr", "tnd.fit_density(input).save(output)"),
    "score": (
        "score",
        {"model": "density.zarr", "input": "rows.csv"},
        {},
        ".parquet",
        "model.score(input).to_parquet(output)",
    ),
    "sample": (
        "sample",
        {"model": "density.zarr"},
        {"rows": "ROWS"},
        ".parquet",
        "model.sample(ROWS, lazy=True).to_parquet(output)",
    ),
    "impute": (
        "impute",
        {"model": "density.zarr", "input": "incomplete.csv"},
        {},
        ".parquet",
        "model.impute(input).to_parquet(output)",
    ),
    "pmf": ("pmf", {"input": "counts.npy"}, {"max_iter": 200}, ".zarr", "tnd.fit_pmf(input, max_iter=200)"),
}


def make_inputs(folder, scale):
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv
    import tensorly as tl

    import tnd

    rng, rows = np.random.default_rng(0), scale * 10**6
    codes = rng.choice(np.int8([0, 0, 0, 1, 2]), (16, rows)).cumsum(axis=0, dtype=np.int8) % 8
    for name, hidden in (("rows", 0), ("incomplete", 0.05)):
        columns = {f"c{at}": pa.array(line, mask=rng.random(rows) < hidden) for at, line in enumerate(codes)}
        pyarrow.csv.write_csv(pa.table(columns), folder / f"{name}.csv")
    pyarrow.csv.write_csv(pa.table(columns)[:1000].drop_null(), folder / "few.csv")
    tnd.fit_density(folder / "few.csv", epochs=50).save(folder / "density.zarr")
    cells = np.unravel_index(rng.permutation(rows), (scale * 100, 100, 100))
    long = {**dict(zip("tyx", cells, strict=True)), "value": rng.random(rows).round(6)}
    pyarrow.csv.write_csv(pa.table(long), folder / "long.csv")
    factors = [rng.standard_normal((size, 16), np.float32) for size in (scale * 256, 512, 512)]
    model = tnd.from_tensorly(tl.cp_tensor.CPTensor((np.ones(16, np.float32), factors)))
    model.save(folder / "cp.zarr")
    model.to_netcdf(folder / "x.nc")
    np.save(folder / "counts.npy", rng.poisson(3, (round(32 * scale ** (1 / 3)),) * 3))


def command_line(job, through, folder, scale, out):
    operation, inputs, options, suffix, python = JOBS[job]
    inputs = {name: str(folder / file) for name, file in inputs.items()}
    options = {name: scale * 10**6 if value == "ROWS" else value for name, value in options.items()}
    output = str(out / f"result{suffix}")
    if through == "python":
        given = "; ".join(f"{name} = {path!r}" for name, path in {**inputs, "output": output}.items())
        loading = "model = tnd.load_model(model)" if "model" in inputs else "pass"
        return [sys.executable, "-c", f"import tnd; {given}; ROWS = {scale * 10**6}; {loading}; {python}"]
    if through == "pipeline":
        steps = {"job": {"do": operation, **inputs, **options}}
        (out / "job.yaml").write_text(json.dumps({"output": "run", "steps": steps}))
        return [sys.executable, "-m", "tnd", "run", out / "job.yaml", "--quiet"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return [sys.executable, "-m", "tnd", operation, *inputs.values(), *flags, "-o", output, "--quiet"]


def measured(command):
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    seconds, cpu = time.perf_counter() - started, used.ru_utime + used.ru_stime
    return f"{seconds:6.1f} s {cpu:6.1f} CPU s {used.ru_maxrss // 1024:5} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--scale", type=int, nargs="+", default=[1, 10])
    parser.add_argument(
        "--through", nargs="+", default=["command"], choices=["command", "python", "pipeline"]
    )
    given = parser.parse_intermixed_args()
    for scale in given.scale:
        folder = given.folder.absolute() / f"scale-{scale}"
        if not folder.exists():  # in another process, since a child starts with its parent's peak memory
            folder.mkdir(parents=True)
            making = f"from benchmarks.data_jobs import *; make_inputs(Path({str(folder)!r}), {scale})"
            subprocess.run([sys.executable, "-c", making], check=True)
        for job in given.jobs:
            for through in given.through:
                with tempfile.TemporaryDirectory(dir=folder) as out:
                    figures = measured(command_line(job, through, folder, scale, Path(out)))
                print(f"{job:13} {through:9} x{scale:<3} {figures}", flush=True)
