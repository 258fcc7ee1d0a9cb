"""One measurement, in a process of its own. Imports are not timed; opening and loading the data are."""

import logging

import dask
import numpy as np
import zarr

import tnd
from benchmarks import peers
from benchmarks.jobs import JOBS
from benchmarks.measuring import timed, touch_memory


def _timed(work, path):
    touch_memory(3 * zarr.open_array(path, mode="r").nbytes)
    return timed(work)


def time_tnd(job, path, memory=None, check=False):
    job = JOBS[job]
    fit = getattr(tnd, job.method)
    fit(np.ones((2, 2, 2)), rank=1)
    logging.disable(logging.WARNING)
    with dask.config.set({"tnd.memory": memory}):
        model, figures = _timed(lambda: fit(tnd.open_tensor(path), **job.options), path)
    error = peers.relative_error(peers.load(path), model.reconstruct().values) if check else None
    return {**figures, "error": error, "passes": model.info.passes, "rank": model.rank}


def time_peer(job, number, path, settings):
    return _timed(lambda: JOBS[job].peers[number].fit(path, **settings), path)[1]


def tune_peer(job, number, path, target):
    """The first settings that reach the target error, or else the last that there was time for."""
    peer = JOBS[job].peers[number]
    spent = 0.0
    for settings in peer.candidates(path, target):
        dense, figures = _timed(lambda settings=settings: peer.fit(path, **settings), path)
        error = peers.relative_error(peers.load(path), dense())
        spent += figures["seconds"]
        if error <= target or spent > peers.SEARCH_SECONDS:
            break
    return {"number": number, "settings": settings, "error": error, "seconds": figures["seconds"]}
