"""Timing and peak memory, in processes of their own, and rows of Markdown tables."""

import json
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

#: A dask cluster leaves a limit on BLAS threads behind, which would slow a peer.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}


def in_new_process(function, **arguments):
    module = sys.modules[function.__module__].__spec__.name
    command = [sys.executable, "-m", "benchmarks.measuring", module, function.__name__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, check=True).stdout)


def touch_memory(nbytes):
    """A virtual machine pays dearly for memory that nothing has touched lately, which swamps a timing."""
    subprocess.run([sys.executable, "-c", f"import numpy; numpy.ones({int(nbytes) // 8})"], check=True)


def timed(work):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return result, {"seconds": seconds, "peak": 1024 * int(peak[1])}


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


if __name__ == "__main__":
    from importlib import import_module

    warnings.simplefilter("ignore")
    function = getattr(import_module(sys.argv[1]), sys.argv[2])
    print(json.dumps(function(**json.loads(sys.argv[3]))))
