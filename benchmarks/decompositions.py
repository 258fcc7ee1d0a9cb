"""Times tnd beside other libraries at equal error, and prints a table.

python -m benchmarks.decompositions [JOB ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import median

import zarr

from benchmarks import inputs
from benchmarks.jobs import JOBS
from benchmarks.measuring import in_new_process, print_header, print_row
from benchmarks.trial import time_peer, time_tnd, tune_peer


def log(message):
    print(message, file=sys.stderr, flush=True)


def fastest_peer(name, path, target):
    """The fastest of those that reach the target; if none does, the one that comes nearest."""
    tuned = []
    for number, peer in enumerate(JOBS[name].peers):
        tuned.append(in_new_process(tune_peer, job=name, number=number, path=path, target=target))
        log(f"{name}: {peer.name}: {tuned[-1]}")
    return min(tuned, key=lambda peer: (max(peer["error"], target), peer["seconds"]))


def row(name, path, repeats):
    job = JOBS[name]
    ours = in_new_process(time_tnd, job=name, path=path, check=True)
    streamed = in_new_process(time_tnd, job=name, path=path, memory=int(0.9 * zarr.open_array(path).nbytes))
    log(f"{name}: tnd: {ours}; streamed: {streamed}")
    target = job.options.get("max_error", 1.001 * ours["error"])
    peer = fastest_peer(name, path, target)
    arguments = {"job": name, "path": path, "number": peer["number"], "settings": peer["settings"]}
    pairs = [
        (in_new_process(time_peer, **arguments), in_new_process(time_tnd, job=name, path=path))
        for _ in range(repeats)
    ]
    theirs, mine = (median(run["seconds"] for run in side) for side in zip(*pairs, strict=True))
    unreached = "" if peer["error"] <= target else "over "
    peaks = ", ".join(f"{run['peak'] / 2**30:.1f}" for run in (*pairs[0], streamed))
    return [
        job.title,
        job.data,
        job.peers[peer["number"]].name,
        f"{theirs:.2f} s",
        f"{mine:.2f} s",
        f"{unreached}{theirs / mine:.1f}×",
        f"{peer['error']:.6f}, {ours['error']:.6f}",
        streamed["passes"],
        f"{peaks} GiB",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of: {', '.join(JOBS)}; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0, help="seed of the synthetic inputs")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the inputs (2.2 GiB)")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - set(JOBS):
        parser.error(f"unknown job {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        memory = "Peak memory: peer, tnd, streamed"
        print_header(
            "Job", "Input", "Fastest peer", "Peer", "tnd", "Speed", "Error: peer, tnd", "Passes", memory
        )
        for name in arguments.jobs or JOBS:
            path = str(inputs.store(JOBS[name].data, arguments.data or Path(scratch), arguments.seed))
            print_row(*row(name, path, arguments.repeats))


if __name__ == "__main__":
    main()
