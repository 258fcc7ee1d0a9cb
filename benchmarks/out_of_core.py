"""Fits a store many times the size of the workers' memory through the command line, and prints a table.

python -m benchmarks.out_of_core [--gibibytes 32] [--missing 0.2] [RUN ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.measuring import print_header, print_row

RUNS = {
    "svd": "svd --rank 16",
    "tucker": "tucker --rank 16",
    "sthosvd": "tucker --rank 16 --method sthosvd",
    "tt": "tt --rank 16",
    "cp": "cp --rank 16",
    "als": "cp --rank 16 --method als --max-iter 5 --tol 0",
    "hooi-sweeps": "tucker --rank 16 --method hooi-sweeps --max-iter 5 --tol 0",
}
TND = [sys.executable, "-m", "tnd"]
CLUSTER = ["--cluster", "local", "--workers", "2", "--memory", "2GiB", "--quiet", "--json", "--overwrite"]


def watched(command):
    """The command's result and seconds, and the peak memory of the driver and of each worker it ever had."""
    started, peaks, workers = time.perf_counter(), {}, set()
    with psutil.Popen(command, stdout=subprocess.PIPE) as driver:
        while driver.poll() is None:
            try:
                for process in (driver, *driver.children()):
                    peaks[process.pid] = max(peaks.get(process.pid, 0), process.memory_info().rss)
                    if "--multiprocessing-fork" in process.cmdline():
                        workers.add(process.pid)
            except psutil.NoSuchProcess:
                pass
            time.sleep(0.1)
        result = json.load(driver.stdout)
    return result, time.perf_counter() - started, peaks[driver.pid], [peaks[pid] for pid in workers]


def forget(store):
    """Drop the store from the page cache."""
    os.sync()
    for path in store.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        os.close(descriptor)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", metavar="RUN", help=f"any of: {', '.join(RUNS)}; default: all")
    parser.add_argument("--gibibytes", type=int, default=4)
    parser.add_argument("--missing", type=float, default=0.0, help="the share of cells that are missing")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the store")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        store = (arguments.data or Path(scratch)) / f"large-{arguments.gibibytes}-{arguments.missing}.zarr"
        if not store.exists():
            if shutil.disk_usage(store.parent).free < (arguments.gibibytes + 1) * 2**30:
                parser.error(f"{store.parent} has too little free space")
            shape = f"{256 * arguments.gibibytes},1024,1024"
            options = ["--shape", shape, "--rank", "16", "--noise", "0.1", "--chunks", "128,256,256"]
            subprocess.run(
                [*TND, "generate", *options, "--missing", str(arguments.missing), "-o", store],
                check=True,
                stdout=subprocess.DEVNULL,
            )
        print_header("Command", "Seconds", "A GiB", "Passes", "Error", "Peak: driver, worker", "Restarts")
        for name in arguments.runs or RUNS:
            command = [*TND, *RUNS[name].split(), store, "-o", f"{scratch}/model.zarr", *CLUSTER]
            forget(store)
            result, seconds, driver, workers = watched(command)
            print_row(
                f"`{RUNS[name]}`",
                f"{seconds:.0f}",
                f"{seconds / arguments.gibibytes:.2f} s",
                result["passes"],
                f"{result['relative_error']:.5f}",
                f"{driver / 2**20:.0f}, {max(workers) / 2**20:.0f} MiB",
                len(workers) - 2,
            )


if __name__ == "__main__":
    main()
