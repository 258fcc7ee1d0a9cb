"""What a pipeline adds to a fit: `python -m benchmarks.pipelines FOLDER [STORE]`.

The fit is CP of rank 3 on two threads, as a Python call that saves its model, and as a one-step pipeline.
STORE is a further tensor to time, such as one of very many chunks. Each figure is the best of three runs.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import dask

import tnd


def best(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def compare(name: str, store: Path, folder: Path, memory: str, **options: object) -> None:
    pipeline = folder / "fit.yaml"
    step = {"do": "cp", "input": str(store), "rank": 3, **options}
    pipeline.write_text(json.dumps({"output": "out", "steps": {"fit": step}}))
    with dask.config.set({"tnd.memory": memory, "num_workers": 2}):
        call = best(lambda: tnd.cp(store, 3, **options).save(folder / "call.zarr", overwrite=True))
        run = best(lambda: tnd.run(pipeline, overwrite=True, workers=2))
        rerun = best(lambda: tnd.run(pipeline))
    print(f"{name}: call {call:.3f} s, pipeline {run:.3f} s, found done {rerun:.3f} s", flush=True)


def main(folder: Path, *stores: Path) -> None:
    for name, shape in (("small", (30, 20, 10)), ("streamed", (256, 512, 512))):
        tnd.ingest(tnd.generate(shape=shape, rank=3, noise=0.1), folder / f"{name}.zarr", overwrite=True)
    compare("24 kB", folder / "small.zarr", folder, "2GiB")
    sweeps = {"method": "als", "init": "random", "tol": 0, "max_iter": 5}
    compare("256 MiB streamed, 5 ALS sweeps", folder / "streamed.zarr", folder, "200MiB", **sweeps)
    for store in stores:
        compare(store.name, store, folder, "2GiB")


if __name__ == "__main__":
    main(*(Path(argument).absolute() for argument in sys.argv[1:]))
