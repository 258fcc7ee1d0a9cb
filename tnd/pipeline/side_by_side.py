"""Runs the small fits of a sweep at the same time, each as one task on a worker."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from tnd.api.operation import Call
from tnd.budget import Resources, task_memory
from tnd.engine.blas import single_threaded_blas
from tnd.pipeline.tasks import Task
from tnd.storage.files.locations import locate, stamp

_LARGEST_INPUT = 2**27
#: A fit needs room for about this many copies of its input.
_COPIES = 4
# Training on a table takes far longer than a pass over as many bytes.
_TABLE_WEIGHT = 16


def _memory(resources: Resources) -> int:
    return resources.worker_memory // resources.threads_each


def is_small(task: Task, inputs: list[Any], resources: Resources) -> bool:
    """Whether one worker should do the task. Only models and summaries qualify: other results are lazy."""
    if task.operation.output is None or not task.kinds <= {"model", "summary"}:
        return False
    files = [path for value in inputs for path in getattr(value, "paths", ())]
    size = sum(getattr(value, "nbytes", 0) for value in inputs)
    size += _TABLE_WEIGHT * sum(stamp(locate(path)).nbytes for path in files)
    return size <= min(_LARGEST_INPUT, _memory(resources) // _COPIES)


def _compute_alone(call: Call, inputs: list[Any], memory: int) -> Any:
    token = task_memory.set(memory)
    try:
        with single_threaded_blas:
            return call.compute(inputs)
    finally:
        task_memory.reset(token)


def compute(work: Mapping[Task, tuple[Call, list[Any]]], resources: Resources) -> Iterator[tuple[Task, Any]]:
    """The tasks that succeed, with values for the driver to store: a killed run's workers write nothing."""
    from distributed import as_completed

    submit = partial(resources.client.submit, pure=False)
    waiting = {submit(partial(_compute_alone, *work[task], _memory(resources))): task for task in work}
    try:
        for future in as_completed(list(waiting)):
            task = waiting.pop(future)
            if future.status == "finished":
                yield task, future.result()
            future.release()
    finally:
        for future in waiting:
            future.release()
