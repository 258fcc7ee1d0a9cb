"""Does the tasks of a pipeline that are not done, in order, on one cluster."""

import logging
import time
from contextlib import ExitStack, closing, nullcontext
from typing import Any

from tnd.api.operation import Call
from tnd.api.results import summarize
from tnd.api.shared_storage import check_shared_storage
from tnd.cluster.connect import connect
from tnd.cluster.resources import active_client, current_resources
from tnd.engine import checkpoint, progress
from tnd.errors import ClusterError, InputError, MemoryBudgetError
from tnd.models.base import Model
from tnd.pipeline import side_by_side
from tnd.pipeline.file import Pipeline
from tnd.pipeline.ledger import STATE, Ledger
from tnd.pipeline.table import TABLES, sweep_rows, write_table
from tnd.pipeline.tasks import Task, in_step
from tnd.pipeline.values import Results, Values
from tnd.storage.arrays.opened import stamps_behind
from tnd.storage.arrays.readable import readables_behind
from tnd.storage.files import changes
from tnd.storage.files.locations import overlap
from tnd.storage.files.retries import best_effort
from tnd.storage.output import leases
from tnd.storage.output.destination import Destination, require_writable
from tnd.storage.tables.base import Table

log = logging.getLogger("tnd")


class Execution:
    def __init__(self, pipeline: Pipeline, overwrite: bool) -> None:
        pipeline.require_sources()
        for source in pipeline.sources:
            if overlap(pipeline.output / STATE, source):
                raise InputError(f"the output {pipeline.output} lies in the input {source}; choose another")
        require_writable(pipeline.output / STATE)
        self._pipeline = pipeline
        self._ledger = Ledger(pipeline, overwrite)
        self._values = Values()
        self._results = Results(pipeline.steps, self._values)
        self._client: Any = None
        self._sources = {str(source): str(source) for source in pipeline.sources}
        #: Of all that the tasks have opened.
        self._stamps: dict[changes.InputStamp, None] = {}

    def _pending(self) -> list[Task]:
        """The tasks to do, once it is sure that the results of all of them can be stored."""
        pending = [task for task in self._pipeline.tasks if self._ledger.reason_to_run(task)]
        for task in pending:
            with in_step(task.name):
                if task.output and (rival := self._ledger.rival(task)) and task.output.exists():
                    advice = "choose another output, or overwrite it"
                    raise InputError(f"{task.output} exists, and the pipeline {rival} wrote it; {advice}")
                self._destination(task)
        for step in {task.step for task in pending if task.choices and task.output}:
            for table in (self._pipeline.output / step / name for name in TABLES):
                if table.exists() and not self._ledger.has_swept(step):
                    raise InputError(
                        f"step {step!r}: {table} exists and is not this sweep's; choose another output"
                    )
        return pending

    def _destination(self, task: Task) -> Destination | None:
        output = str(task.output) if task.output else None
        call = Call(task.operation, task.values, output, self._ledger.may_replace(task))
        return call.destination(self._sources)

    def _can_open(self, task: Task) -> bool:
        reason_to_run = self._ledger.reason_to_run
        return all(not reason_to_run(each) if each.output else self._can_open(each) for each in task.follows)

    def _plans(self, tasks: list[Task]) -> dict[Task, dict[str, Any]]:
        """The plans of the tasks whose inputs exist. This finds a misspelt dim without reading the data."""
        plans = {}
        for task in filter(self._can_open, tasks):
            with in_step(task.name):
                inputs = self._values.inputs(task)
                if task.output is None:
                    self._values.of(task)
                plans[task] = summarize(self._values.call(task).plan(inputs))
        return plans

    def preview(self) -> dict[str, Any]:
        """Each task's state and plan. Nothing is written, and no job of workers is submitted."""
        cluster = self._pipeline.cluster
        profile = cluster.profile()
        pending = self._pending()
        is_planned_here = profile is None or profile.type == "local"
        with connect(cluster) if is_planned_here and pending else nullcontext():
            plans = self._plans(pending) if is_planned_here else self._plans_without_workers(pending)
        report = {}
        for task in self._pipeline.tasks:
            why = self._ledger.reason_to_run(task)
            report[task.name] = {"do": task.operation.name, "state": "to do" if why else "done"}
            report[task.name] |= {"why": why} if why else {}
            report[task.name] |= {"output": str(task.output)} if task.output else {}
            if why and task.operation.plan:
                report[task.name] |= plans.get(task) or {"plan": "made once its input is there"}
        return report

    def _plans_without_workers(self, tasks: list[Task]) -> dict[Task, dict[str, Any]]:
        """The plans for this machine, which stands in for workers that have not started."""
        try:
            return {task: plan | {"planned_for": "this machine"} for task, plan in self._plans(tasks).items()}
        except MemoryBudgetError:
            return {task: {"plan": "made once the workers are there"} for task in tasks}

    def run(self) -> Results:
        output = self._pipeline.output
        with leases.hold(output / STATE / "claims", output) as lease, ExitStack() as stack:
            for task in self._pipeline.tasks:
                self._ledger.clear_leftovers(task)
            pending = self._pending()
            if any(task.operation.heavy for task in pending):
                if self._pipeline.cluster.profile():
                    self._plans_without_workers(pending)  # before a wait for workers
                self._client = stack.enter_context(connect(self._pipeline.cluster))
                check_shared_storage(self._client, [*self._pipeline.sources, lease.parent])
            self._plans(pending)
            for number, (step, tasks) in enumerate(self._pipeline.steps.items(), 1):
                self._run_step(step, tasks, f"{number} of {len(self._pipeline.steps)}")
        changes.glance(self._stamps)  # or one step could have read the old data, and another the new
        return self._results

    def _run_step(self, step: str, tasks: list[Task], position: str) -> None:
        pending = [task for task in tasks if self._ledger.reason_to_run(task)]
        state = f"running, since {self._ledger.reason_to_run(pending[0])}" if pending else "already done"
        log.info("%s (%s): %s", step, position, state, extra={"step": step})
        if pending:
            self._tabulate(step, tasks)  # at no time does a row hold the figures of a replaced result
        try:
            self._run_tasks(pending)
        except BaseException:
            with best_effort():
                self._tabulate(step, tasks)
            raise
        rows = self._tabulate(step, tasks)
        self._results.summaries[step] = rows if tasks[0].choices else self._ledger.summary(tasks[0])

    def _tabulate(self, step: str, tasks: list[Task]) -> list[dict[str, Any]]:
        """The rows of those points of a sweep that are done, which become its table."""
        if not tasks[0].choices:
            return []
        rows = sweep_rows({task: self._ledger.summary(task) for task in filter(self._ledger.is_done, tasks)})
        if tasks[0].output:
            with in_step(step):
                write_table(rows, self._pipeline.output / step)
        return rows

    def _run_tasks(self, pending: list[Task]) -> None:
        if len(pending) > 1 and active_client() is not None:
            self._run_small(pending)
        errors = []
        for task in filter(self._ledger.reason_to_run, pending):
            try:
                self._run_task(task)
            except InputError as error:  # one bad point does not cost a sweep the others
                errors.append(error)
        if errors:
            raise errors[0]

    def _begin(self, task: Task, inputs: list[Any]) -> Call:
        for value in inputs:
            stamps = value.stamps if isinstance(value, Table) else stamps_behind(value)
            self._stamps |= dict.fromkeys(stamps)
            self._ledger.note_reads(task, (str(place) for each in stamps for place in each.places))
            # An array that is named by its own folder takes its labels from the zarr group around it.
            groups = {
                each.path for each in readables_behind(value).values() if each.path not in (None, *each.paths)
            }
            self._ledger.note_reads(task, (f"{group}/{name}" for group in groups for name in value.coords))
        if task.output is None:
            return self._values.call(task)
        if self._client is not None and self._client.status != "running":
            raise ClusterError("the cluster is gone")  # dask would go on with this machine's threads
        leases.confirm()
        seed = self._ledger.begin(task)
        call = self._values.call(task)
        return self._values.call(task, seed=seed) if getattr(call.options, "seed", 0) is None else call

    def _run_small(self, tasks: list[Task]) -> None:
        """Run each small task on one worker. One that fails there is left for the whole cluster."""
        resources = current_resources()
        work = {}
        for task in tasks if resources.threads > 1 else ():
            with in_step(task.name):
                if side_by_side.is_small(task, inputs := self._values.inputs(task), resources):
                    work[task] = (self._begin(task, inputs), inputs)
        progress.current().begin("sweep", len(work) or 1, "fits")
        with closing(side_by_side.compute(work, resources)) as values:  # type: ignore[type-var]
            for task, value in values:
                with in_step(task.name):
                    self._finish(task, *work[task], value)
                progress.current().advance(1)

    def _run_task(self, task: Task) -> None:
        started = time.perf_counter()
        with in_step(task.name):
            inputs = self._values.inputs(task)
            call = self._begin(task, inputs)
            if task.output is None:
                self._finish(task, call, inputs, self._values.of(task))
                return
            arrays = [value.data.name for value in inputs if getattr(value, "chunks", None)]
            journal = checkpoint.Journal(self._ledger.checkpoints(task), arrays)
            with checkpoint.keeping(journal):
                value = call.compute(inputs)
            if journal.replayed:
                log.info("%s: went on from %d checkpoints", task.name, journal.replayed)
            self._finish(task, call, inputs, value, started)

    def _finish(self, task: Task, call: Call, inputs: list[Any], value: Any, started: float = 0.0) -> None:
        summary = summarize(call.store(value, inputs, self._destination(task)))
        if task.operation.plan and isinstance(value, Model):  # a fit may have opened more by itself
            self._ledger.note_reads(task, value.info.inputs)
        if task.values.get("seed") is None and "seed" in call.options.model_fields_set:
            summary = {**summary, "seed": call.options.seed}
        self._ledger.finish(task, summary)
        self._results.ran.append(task.name)
        if task.output:
            how = f"in {time.perf_counter() - started:.1f} s" if started else "on one worker"
            log.info("%s: done %s", task.name, how)
