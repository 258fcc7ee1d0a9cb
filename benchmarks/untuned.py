"""Times inputs and features that no method was tuned on, at a usual size and at ten times that.

python -m benchmarks.untuned [--everywhere] [CASE ...]
"""

import argparse
import json
import logging
import os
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
        "read": lambda: tnd.open_tensor(path).max(skipna=False).values,
        "ingest": lambda: tnd.ingest(path, f"{output}.zarr"),
        "reconstruct": lambda: tnd.ingest(tnd.load_model(model).reconstruct(), f"{output}.zarr"),
        "slice": lambda: tnd.load_model(model).reconstruct()[7].values,
        "evaluate": lambda: tnd.evaluate(model, path),
        "transform": lambda: tnd.load_model(model).transform(tnd.open_tensor(path)),
        "select-rank": lambda: tnd.select_rank(path),
        "report": lambda: tnd.report(model, f"{output}.html"),
    }[job]


def time_python(jobs, name, path, model, folder, nbytes):
    tnd.cp(np.ones((2, 2, 2)), rank=1)
    logging.disable(logging.WARNING)
    touch_memory(1.5 * nbytes)
    return {job: timed(_python_call(job, CASES[name], path, model, f"{folder}/{job}"))[1] for job in jobs}


def time_process(arguments, nbytes):
    touch_memory(1.5 * nbytes)
    started = time.perf_counter()
    command = [sys.executable, "-m", "tnd", *map(str, arguments)]
    process = subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return {"seconds": time.perf_counter() - started, "peak": 1024 * usage.ru_maxrss}


def time_outside(interface, job, case, path, model, folder, nbytes):
    operation, inputs, options = describe(job, case, path, model)
    output = Path(folder, f"{interface}-{job}" + (".html" if job == "report" else ""))
    if interface == "command":
        flags = [f"--{option}={value}" for option, value in options.items()]
        return time_process([operation, *inputs.values(), *flags, "-o", output], nbytes)
    steps = {"step": {"do": operation, **inputs, **options}}
    output.with_suffix(".yaml").write_text(json.dumps({"output": str(output), "steps": steps}))
    return time_process(["run", output.with_suffix(".yaml")], nbytes)


def measure_case(name, size, interfaces, seed):
    """Each job's figures from Python, and then through the other interfaces."""
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        path, model = str(store(name, size, Path(folder), seed)), f"{folder}/model.zarr"
        if set(case.jobs) - set(FOUR):
            tnd.cp(path, rank=case.rank).save(model)
        given = {"path": path, "model": model, "folder": folder, "nbytes": tnd.open_tensor(path).nbytes}
        figures = in_new_process(time_python, jobs=["read", *case.jobs], name=name, **given)
        return {
            job: [
                run,
                *(
                    time_outside(each, job, case, **given)
                    for each in interfaces
                    if job not in ("read", "slice")
                ),
            ]
            for job, run in figures.items()
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of: {', '.join(CASES)}; default: all")
    parser.add_argument("--everywhere", action="store_true", help="also as a command and as a pipeline")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    interfaces = ["command", "pipeline"] if arguments.everywhere else []
    print_header("Input", "Size", "Seconds for each job", "Peak GiB")
    for name in arguments.cases or CASES:
        for size in ("usual", "large"):
            figures = measure_case(name, size, interfaces, arguments.seed)
            seconds = (
                f"{job} {' / '.join(format(run['seconds'], '.2f') for run in runs)}"
                for job, runs in figures.items()
            )
            peak = max(run["peak"] for job in CASES[name].jobs for run in figures[job])
            print_row(
                name,
                " × ".join(map(str, getattr(CASES[name], size))),
                ", ".join(seconds),
                f"{peak / 2**30:.1f}",
            )


if __name__ == "__main__":
    main()
