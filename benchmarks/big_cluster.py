"""Plans a 10 TB tensor for 256 workers without reading it, and checks the model on 100,000 real chunks.

python -m benchmarks.big_cluster [--shape I J K] [--plan-only]
"""

import argparse
import math
import pickle
import tempfile
import time
import tracemalloc
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from unittest import mock

import numpy as np
import zarr
from distributed import Client, LocalCluster

import tnd
from tnd.api.catalog import OPERATIONS
from tnd.budget import Resources
from tnd.engine.passes import Pass, PassSpec, Total
from tnd.engine.tensors import execution
from tnd.engine.tensors.source import Source
from tnd.kernels.boxes import extent, pick
from tnd.storage.arrays.opened import OpenArray

HUGE, HUGE_CHUNKS = (163840, 4096, 4096), (128, 256, 256)
CLUSTER = Resources(workers=256, threads_each=1, worker_memory=4 * 2**30, driver_memory=8 * 2**30, client="…")
MANY, MANY_CHUNKS = (1600, 1280, 1250), (32, 32, 25)
PASSES = 3
HEADER = (
    "| Method | Planning | Planned peak: worker, driver | Pass | Tasks | Graph | Building | Moved "
    "| Client's peak while building |\n" + "| --- " * 9 + "|"
)


class EnoughPasses(Exception):
    pass


def moved_bytes(graph):
    """At most: every operand and every result goes to another machine than the task that uses it."""
    sizes, moved = {}, 0
    for key, task in graph.tasks.items():
        if task.dependencies:
            box = task.args[1] if key[0].startswith("merge") else task.args[2].box
            sizes[key] = graph.schedule.total_bytes(box)
            moved += sum(sizes[other] for other in task.dependencies)
        else:
            sizes[key] = len(pickle.dumps(task))
    return moved + sum(sizes[key] for _, key in graph.outputs)


def graph_figures(*arguments):
    """Tasks, bytes, seconds to build and serialize, bytes moved, and the client's peak meanwhile."""
    started = time.perf_counter()
    graph = execution.Graph(*arguments)
    size = len(pickle.dumps(graph.tasks))
    seconds = time.perf_counter() - started
    tracemalloc.start()
    pickle.dumps(execution.Graph(*arguments).tasks)
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    moved = moved_bytes(graph)
    graph.marks()
    return f"{len(graph.tasks):,} | {mib(size)} | {seconds:.2f} s | {mib(moved)} | {mib(held)}"


def mib(nbytes):
    return f"{nbytes / 2**20:,.0f} MiB"


def print_projection(name, x):
    """The fit runs on made-up totals, and builds each pass's graph in place of running it."""
    method = import_module(f"tnd.decomposition.{name}").METHOD
    options, rng, figures = OPERATIONS[name].options.parse({"rank": 16}), np.random.default_rng(0), []

    def pretend(data, work, schedule):
        figures.append(graph_figures(data, work, schedule))
        if len(figures) == PASSES:
            raise EnoughPasses
        shapes = (extent(pick(schedule.region, total.modes)) + total.extra for total in work.spec.totals)
        return [rng.random(shape, np.float32) for shape in shapes]

    with (
        mock.patch("tnd.engine.tensors.source.current_resources", return_value=CLUSTER),
        mock.patch.object(execution, "execute", pretend),
        suppress(EnoughPasses),
    ):
        started = time.perf_counter()
        plan = method.plan(x, options)
        planned = (
            f"{time.perf_counter() - started:.1f} s | {mib(plan.worker_bytes)}, {mib(plan.driver_bytes)}"
        )
        method.fit(x, options)
    for number, row in enumerate(figures, 1):
        print(f"| {name} | {planned} | {number} | {row} |", flush=True)


def many_chunks(folder):
    """uint8, so that 100,000 chunks take little disk."""
    path = folder / "many-chunks.zarr"
    if not path.exists():
        values = (128 + 10 * tnd.generate(shape=MANY, rank=15)).clip(0, 255).astype(np.uint8)
        tnd.ingest(values, path, chunks=MANY_CHUNKS)
    return tnd.open_tensor(path)


def scheduler_seconds(dask_scheduler):
    return time.thread_time()


def sum_along_first(x):
    source = Source.of(OpenArray.of(x))
    source.run(Pass(lambda block: [block.sum((1, 2))], [], PassSpec([Total((0,))])))
    return source.executor.passes


def real_passes(x):
    """The scheduler shares this process, so its thread's time includes the client's messages."""
    addresses = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1GiB", **addresses) as cluster,
        Client(cluster) as client,
    ):

        def report(title, passes_of):
            tasks = cluster.scheduler.n_tasks
            busy, started = client.run_on_scheduler(scheduler_seconds), time.perf_counter()
            passes = passes_of()
            seconds = (time.perf_counter() - started) / passes
            busy = (client.run_on_scheduler(scheduler_seconds) - busy) / passes
            tasks = (cluster.scheduler.n_tasks - tasks) / passes
            print(f"{title}: {tasks:.0f} tasks and {seconds:.1f} s a pass; the scheduler works {busy:.2f} s.")

        tnd.cp(x[:256, :512], 16)  # the workers import tnd
        report("CP", lambda: tnd.cp(x, 16).info.passes)
        with mock.patch.multiple("tnd.engine.tensors.schedule", _RUNS_PER_THREAD=512, BLOCK_BYTES=2**21):
            report("A sum, cut as for 256 workers", lambda: sum_along_first(x))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder in which to keep the store (2 GiB)")
    parser.add_argument("--shape", type=int, nargs=3, default=HUGE, help="of the tensor that is planned")
    parser.add_argument("--plan-only", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        zarr.create_array(f"{scratch}/huge.zarr", shape=arguments.shape, chunks=HUGE_CHUNKS, dtype=np.float32)
        x = tnd.open_tensor(f"{scratch}/huge.zarr")
        print(f"{x.nbytes / 2**40:.0f} TiB in {x.size // math.prod(HUGE_CHUNKS):,} chunks\n\n{HEADER}")
        for name in ("svd", "tucker", "tt", "cp"):
            print_projection(name, x)
        if not arguments.plan_only:
            x = many_chunks(arguments.data or Path(scratch))
            print(f"\n{x.size // math.prod(MANY_CHUNKS):,} real chunks")
            real_passes(x)


if __name__ == "__main__":
    main()
