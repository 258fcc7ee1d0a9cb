"""One measurement, in a process of its own. Imports are not timed; opening and loading the data are."""

import json
import logging
import os
import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import dask
import numpy as np

import tnd
from benchmarks import peers
from benchmarks.jobs import JOBS


def in_new_process(function, **arguments):
    """Call one of this module's functions, with no limit on BLAS threads inherited."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    command = [sys.executable, "-m", "benchmarks.trial", function.__name__, json.dumps(arguments)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def _timed(work):
    # A virtual machine pays dearly for memory that nothing has touched lately, which would swamp both sides.
    subprocess.run([sys.executable, "-c", "import numpy; numpy.ones(3 * 2**27)"], check=True)
    started = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - started
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return result, {"seconds": seconds, "peak": 1024 * int(peak[1])}


def time_tnd(job, path, memory=None, check=False):
    job = JOBS[job]
    fit = getattr(tnd, job.method)
    fit(np.ones((2, 2, 2)), rank=1)
    logging.disable(logging.WARNING)
    with dask.config.set({"tnd.memory": memory}):
        model, figures = _timed(lambda: fit(tnd.open_tensor(path), **job.options))
    error = peers.relative_error(peers.load(path), model.reconstruct().values) if check else None
    return {**figures, "error": error, "passes": model.info.passes, "rank": model.rank}


def time_peer(job, number, path, settings):
    return _timed(lambda: JOBS[job].peers[number].fit(path, **settings))[1]


def tune_peer(job, number, path, target):
    """The first settings that reach the target error, or else the last that there was time for."""
    peer = JOBS[job].peers[number]
    spent = 0.0
    for settings in peer.candidates(path, target):
        dense, figures = _timed(lambda settings=settings: peer.fit(path, **settings))
        error = peers.relative_error(peers.load(path), dense())
        spent += figures["seconds"]
        if error <= target or spent > peers.SEARCH_SECONDS:
            break
    return {"number": number, "settings": settings, "error": error, "seconds": figures["seconds"]}


def time_read(path):
    return _timed(lambda: peers.load(path))[1]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
