"""Fits a density model to a table."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tnd.cluster.resources import current_resources
from tnd.density.cores import Likelihood
from tnd.density.hmm import BaumWelch
from tnd.density.parts import data_parts, validation_table
from tnd.density.plans import form_of, starting_model
from tnd.engine.tables.categories import as_named_in, find_categories
from tnd.engine.training.loop import Learner, TrainingSchedule, TrainingState, first_state, train
from tnd.engine.training.setup import Staged, Workload, staged
from tnd.errors import InputError
from tnd.kernels.chain.order import dependence_order
from tnd.models.base import FitInfo
from tnd.models.density.model import DensityModel
from tnd.options.density import DensityOptions
from tnd.storage.tables.labels import code_type
from tnd.storage.tables.opening import open_table

_WHOLE_BATCH_STEPS, _MINIBATCH_STEPS = 1200, 30_000  # the limits, unless `epochs` is given
_STILL_FALLING = 1e-3  # if the last tenth of the steps gained this fraction of the loss, more would help


def _frequencies(codes: np.ndarray, weights: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """The frequency of each category within its column, smoothed by half a row."""
    prior = 0.5 * min(1, weights.mean())
    totals = [np.bincount(line, weights, n + 1)[1:] + prior for line, n in zip(codes, sizes, strict=True)]
    return np.concatenate([column / column.sum() for column in totals])


def _schedule(options: DensityOptions, stage: Staged, objective: Likelihood) -> TrainingSchedule:
    """The optimiser and its defaults, by model and by whether each step takes the whole table."""
    epoch = stage.batching.steps
    whole = epoch == 1
    all_rows = whole and stage.batching.validated_on == "training"  # and none are held out
    steps = options.epochs * epoch if options.epochs else _WHOLE_BATCH_STEPS if whole else _MINIBATCH_STEPS
    interval = min(50, max(10, 2 * epoch))
    base = TrainingSchedule(steps=steps, interval=interval, tol=options.tol, checks_batch_loss=all_rows)
    fixed_rate = replace(base, optimizer="sgd", anneal=False, cuts=0)
    if options.model == "hmm" and whole:
        interval, patience = (1, 30) if all_rows else (5, 10)
        return replace(fixed_rate, rate=1.0, interval=interval, patience=patience)
    if options.model == "hmm":
        return replace(base, optimizer="sgd", rate=options.learning_rate or 0.8, anneal=bool(options.epochs))
    if options.optimizer == "sgd":
        interval = max(interval, min(epoch, 1000))
        return replace(fixed_rate, rate=options.learning_rate or 0.1, interval=interval, patience=10)
    # With nothing held out only the deepest minimum counts, which larger steps and more patience find.
    rate, patience = (0.1, 20) if all_rows else (0.04, 5) if whole else (0.04, 3)
    if objective.has_real_amplitudes and not all_rows:
        rate *= 0.25 * min(1, 8 / options.rank) ** 0.5
    rate *= objective.damping * min(1, 8 / options.rank) ** 0.5
    return replace(base, rate=options.learning_rate or rate, patience=patience)


def _train_starts(
    stage: Staged, objective: Likelihood, init: DensityModel | None, options: DensityOptions
) -> TrainingState:
    schedule = _schedule(options, stage, objective)
    stage.pool.ask("begin", objective, stage.batching)
    learner = partial(Learner, schedule.optimizer, stage.pool)

    def run(start: int) -> TrainingState:
        label = f"start {start + 1} of {options.starts}" if options.starts > 1 else "training"
        first = first_state(objective.start(start, options.seed, init), schedule)
        return train(learner, first, schedule, label, (objective, stage.batching))

    return min(map(run, range(options.starts)), key=lambda state: state.best_loss)


def _warnings(state: TrainingState, options: DensityOptions) -> list[str] | None:
    """Warn if the default limit on steps ended a run whose loss was still falling."""
    before = min(state.history[: max(1, 9 * len(state.history) // 10)])
    has_settled = before - state.best_loss < _STILL_FALLING * abs(before)
    if options.epochs or state.stop_reason == "converged" or has_settled:
        return None
    warning = f"the loss was still falling after {state.step:,} steps; give more epochs"
    logging.getLogger("tnd").warning(warning)
    return [warning]


def fit_density(source: Any, options: DensityOptions) -> DensityModel:
    started = time.perf_counter()
    table = open_table(source)
    options = as_named_in(table, options)
    init = starting_model(options)
    resources = current_resources()
    held = validation_table(table, options)
    unmodelled = [options.split_by] if options.split_by else []
    counted = find_categories(table, options, unmodelled, options.min_count)
    categories = counted.categories
    names = tuple(column.column for column in categories)
    if init is not None:
        if set(names) != set(init.columns):
            raise InputError("init has other columns than the table; choose its columns")
        categories = init.chain_categories
    sizes = np.array([len(column) for column in categories])
    form = form_of(options, sizes.tolist(), resources)
    row_work = len(sizes) * max(64, form.width(form.states(has_missing=False)) ** 2)
    work = Workload(sum(counted.lengths), len(sizes), len(sizes) * code_type(categories).itemsize, row_work)

    parts = data_parts(table, held, categories, counted.counts, options)
    with staged(parts, work, options, options.seed, resources) as stage:
        codes, weights = np.ascontiguousarray(stage.sample.cells.T), stage.sample.row_weights()
        reorder = options.column_order == "auto" and init is None
        order = dependence_order(codes, weights, sizes.tolist()) if reorder else np.arange(len(sizes))
        codes = codes[order]
        form = form_of(options, sizes[order].tolist(), resources)
        frequencies = _frequencies(codes, weights, form.sizes)
        if options.model == "hmm":
            objective: Likelihood = BaumWelch(form, frequencies, order, max(stage.weight, len(weights)))
        else:
            objective = Likelihood(form, frequencies, order)
        state = _train_starts(stage, objective, init, options)

    chain = objective.chain(state.best)
    doubtful = [c.column for c in categories if c.may_have_typos or c.column in counted.merged]
    details = {
        "validation_nll": state.best_loss if stage.held_out_weight else None,
        "rows": round(stage.weight),
        "held_out_rows": round(stage.held_out_weight),
        "empty_columns": list(counted.empty) or None,
        "check_labels_of": doubtful or None,
        "marked_missing_in": list(counted.marked) or None,
        "steps": state.step,
        "epochs": state.step / stage.batching.steps,
        "warnings": _warnings(state, options),
        "workers": stage.workers,
    }
    info = FitInfo(
        method="baum-welch" if options.model == "hmm" else options.optimizer,
        loss=float(-weights @ chain.log_prob(codes) / weights.sum()),
        passes=counted.passes + 1,
        seconds=time.perf_counter() - started,
        stop_reason=str(state.stop_reason),
        history=state.history,
        details={name: value for name, value in details.items() if value is not None},
        options=options.record(),
        inputs=(*table.paths, *(held.paths if held else ())),
    )
    return DensityModel(
        model=options.model,
        rank=options.rank,
        chain=chain,
        chain_categories=tuple(categories[column] for column in order),
        columns=names,
        missing=table.missing,
        counts=counted.counts,
        info=info,
    )
