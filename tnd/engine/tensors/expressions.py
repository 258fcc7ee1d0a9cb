"""Keeps a lazy expression, such as `x - x.mean("time")`, within the memory budget."""

import math
from collections.abc import Mapping
from graphlib import TopologicalSorter
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph, Layer, MaterializedLayer
from dask.utils import format_bytes
from numpy.lib.array_utils import byte_bounds

from tnd.budget import MORE_MEMORY, Resources
from tnd.engine import progress
from tnd.errors import MemoryBudgetError
from tnd.kernels.boxes import Box
from tnd.storage.arrays.readable import Readable

# The share of the budget that the values of reductions may take.
_REDUCED_SHARE = 1 / 8


def _nbytes(layer: Layer) -> float:
    """NaN, which is neither small nor large, for a layer that dask does not describe."""
    facts = layer.collection_annotations or {}
    return math.prod(facts["shape"]) * np.dtype(facts["dtype"]).itemsize if "shape" in facts else math.nan


def _reductions(graph: HighLevelGraph, limit: float) -> list[str]:
    """The small layers that are computed from a large one and used by a large one, in the order of need."""
    sizes = {name: _nbytes(layer) for name, layer in graph.layers.items()}
    large = {name for name, size in sizes.items() if size > limit}
    from_large, found = set(large), []
    for name in TopologicalSorter(graph.dependencies).static_order():
        if from_large & graph.dependencies[name]:
            if sizes[name] <= limit and large & graph.dependents[name]:
                found.append(name)
            else:
                from_large.add(name)
    return found if sum(sizes[name] for name in found) <= limit else []


def with_reductions_done(array: Any, resources: Resources) -> tuple[Any, int]:
    """The same array with its reductions computed beforehand, and how many there were.

    Otherwise dask would hold every chunk from the start of a mean until the mean is subtracted, in each pass.
    """
    if not (isinstance(array, da.Array) and isinstance(graph := array.__dask_graph__(), HighLevelGraph)):
        return array, 0
    names = _reductions(graph, _REDUCED_SHARE * min(resources.worker_memory, resources.driver_memory))
    for name in names:
        keys = list(graph.layers[name].get_output_keys())
        tasks = array.__dask_optimize__(graph, keys)
        progress.current().begin("reducing", array.nbytes)
        if resources.client is None:
            with held_within(resources.worker_memory):
                values = dask.threaded.get(tasks, keys, num_workers=resources.threads_each)
        else:
            values = resources.client.get(tasks, keys)
        done = MaterializedLayer(dict(zip(keys, values, strict=True)))
        graph = HighLevelGraph({**graph.layers, name: done}, {**graph.dependencies, name: set()})
    return (da.Array(graph, array.name, array.chunks, meta=array), len(names)) if names else (array, 0)


class BoxByBox(Readable):
    """Computes a chunk anew for each box that cuts it, where one graph would hold it until the last."""

    def __init__(self, array: da.Array) -> None:
        self._array = array
        self.shape, self.dtype, self.units = array.shape, array.dtype, (tuple(map(int, array.chunksize)),)

    def read(self, box: Box) -> np.ndarray:
        return np.asarray(self._array[box].compute(scheduler="sync"))


def held_within(room: int) -> Callback:
    """Stops dask's threads once the results that wait for others outgrow `room`. Workers spill them instead.

    A graph does not say how large its results are, so only running it tells.
    """
    waiting: dict[Any, int] = {}
    held = 0

    def count(key: Any, result: Any, _: Any, state: Mapping[str, Any], __: Any) -> None:
        nonlocal held
        held -= sum(waiting.pop(each, 0) for each in state["dependencies"][key] if each not in state["cache"])
        if isinstance(result, np.ndarray):
            low, high = byte_bounds(result)  # a rolling window or a broadcast repeats its cells for free
            waiting[key] = min(result.nbytes, high - low)
            held += waiting[key]
        if held > room:
            raise MemoryBudgetError(
                f"this lazy expression holds more of its chunks at once than the {format_bytes(room)} that "
                "the budget leaves; compute its reductions first, as in x - x.mean('time').compute(), leave "
                f"any rechunking to ingest(x, path, chunks=...), or {MORE_MEMORY}"
            )

    return Callback(posttask=count)
