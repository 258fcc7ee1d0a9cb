"""Times inputs and features that no method was tuned on, at a usual size and at ten times that.

python -m benchmarks.untuned [--interface python|command|pipeline] [CASE ...]
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tnd
from benchmarks.measuring import ENVIRONMENT, in_new_process, print_header, print_row, timed, touch_memory
from benchmarks.untuned_inputs import CASES, FOUR, store


def describe(job, case, path, model):
    """A job as an operation, its inputs and its options."""
    if job in FOUR:
        return job, {"input": path}, {"rank": case.rank, **case.options}
    return {
        "ingest": ("ingest", {"input": path}, {}),
        "reconstruct": ("reconstruct", {"model": model}, {}),
        "evaluate": ("evaluate", {"model": model, "input": path}, {}),
        "transform": ("transform", {"model": model, "input": path}, {}),
        "select-rank": ("select-rank", {"input": path}, {}),
        "report": ("report", {"input": model}, {}),
    }[job]


def _python_call(job, case, path, model, output):
    if job in FOUR:
        return lambda: getattr(tnd, job)(path, rank=case.rank, **case.options).save(f"{output}.zarr")
    return {
        "read": lambda: tnd.open_tensor(path).values,
        "ingest": lambda: tnd.ingest(path, f"{output}.zarr"),
        "reconstruct": lambda: tnd.ingest(tnd.load_model(model).reconstruct(), f"{output}.zarr"),
        "slice": lambda: tnd.load_model(model).reconstruct()[7].values,
        "evaluate": lambda: tnd.evaluate(model, path),
        "transform": lambda: tnd.load_model(model).transform(tnd.open_tensor(path)),
        "select-rank": lambda: tnd.select_rank(path),
        "report": lambda: tnd.report(model, f"{output}.html"),
    }[job]


def time_python(job, name, path, model, output, nbytes):
    tnd.cp(np.ones((2, 2, 2)), rank=1)
    logging.disable(logging.WARNING)
    return timed(_python_call(job, CASES[name], path, model, output), 2 * nbytes)[1]


def time_process(arguments, nbytes):
    touch_memory(2 * nbytes)
    started = time.perf_counter()
    command = [sys.executable, "-m", "tnd", *map(str, arguments), "--quiet"]
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return {"seconds": time.perf_counter() - started, "peak": 1024 * usage.ru_maxrss}


def measure(interface, job, name, path, model, folder, nbytes):
    if interface == "python" or job in ("read", "slice"):
        places = {"path": path, "model": model, "output": str(folder / "result")}
        return in_new_process(time_python, job=job, name=name, nbytes=nbytes, **places)
    operation, inputs, options = describe(job, CASES[name], path, model)
    if interface == "command":
        flags = [f"--{option}={value}" for option, value in options.items()]
        return time_process([operation, *inputs.values(), *flags, "-o", folder / "result"], nbytes)
    steps = {"step": {"do": operation, **inputs, **options}}
    (folder / "pipeline.yaml").write_text(json.dumps({"output": "result", "steps": steps}))
    return time_process(["run", folder / "pipeline.yaml"], nbytes)


def measure_case(name, size, interfaces, seed):
    """Each job's figures through each interface. The input is deleted afterwards."""
    case, figures = CASES[name], {}
    with tempfile.TemporaryDirectory() as scratch:
        path, model = str(store(name, size, Path(scratch), seed)), f"{scratch}/model.zarr"
        nbytes, folder = tnd.open_tensor(path).nbytes, Path(scratch, "output")
        if set(case.jobs) - set(FOUR):
            tnd.cp(path, rank=case.rank).save(model)
        for job in ("read", *case.jobs):
            for interface in interfaces[:1] if job in ("read", "slice") else interfaces:
                folder.mkdir()
                figures.setdefault(job, []).append(measure(interface, job, name, path, model, folder, nbytes))
                shutil.rmtree(folder)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}; default: all")
    parser.add_argument("--interface", action="append", choices=["python", "command", "pipeline"])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    interfaces = arguments.interface or ["python"]
    print_header(
        "Input", "Job", f"Seconds ({', '.join(interfaces)})", "At ten times the size", "Peak GiB at each"
    )
    for name in arguments.cases or CASES:
        usual, large = (measure_case(name, size, interfaces, arguments.seed) for size in ("usual", "large"))
        for job in usual:
            seconds = (", ".join(f"{run['seconds']:.2f}" for run in size[job]) for size in (usual, large))
            peaks = (f"{max(run['peak'] for run in size[job]) / 2**30:.1f}" for size in (usual, large))
            print_row(name, job, *seconds, ", ".join(peaks))


if __name__ == "__main__":
    main()
