"""Fits a density model to a table."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tnd.cluster.resources import current_resources
from tnd.density.cores import Likelihood
from tnd.density.hmm import Markov
from tnd.density.plans import form_of, starting_model
from tnd.density.sources import held_out_table, training_sources
from tnd.engine.tables.categories import find_categories
from tnd.engine.training.checkpoints import last_state
from tnd.engine.training.loop import Schedule, State, first_state, train
from tnd.engine.training.setup import Staged, Workload, staged
from tnd.errors import InputError
from tnd.kernels.chain.order import dependence_order
from tnd.models.base import FitInfo
from tnd.models.density.model import DensityModel
from tnd.options.density import DensityOptions
from tnd.storage.tables.encoder import code_type
from tnd.storage.tables.opening import open_table

_WHOLE_BATCH_STEPS, _MINIBATCH_STEPS = 1200, 30_000
_STILL_FALLING = 1e-3  # the share of the loss that the last tenth of the steps gained


def _frequencies(codes: np.ndarray, weights: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    """Of each category within its column, smoothed by half a row."""
    prior = 0.5 * min(1, weights.mean())
    totals = [
        np.bincount(line, weights, size + 1)[1:] + prior for line, size in zip(codes, sizes, strict=True)
    ]
    return np.concatenate([column / column.sum() for column in totals])


def _schedule(options: DensityOptions, stage: Staged, objective: Likelihood) -> Schedule:
    epoch = stage.batching.steps
    whole = epoch == 1
    watches_batch = whole and stage.batching.watched == "training"
    steps = options.epochs * epoch if options.epochs else _WHOLE_BATCH_STEPS if whole else _MINIBATCH_STEPS
    base = Schedule(
        steps=steps, interval=min(50, max(10, 2 * epoch)), tol=options.tol, watches_batch=watches_batch
    )
    if options.model == "hmm" and whole:
        interval, patience = (1, 30) if watches_batch else (5, 10)
        return replace(
            base, optimizer="sgd", rate=1.0, anneal=False, interval=interval, patience=patience, cuts=0
        )
    if options.model == "hmm":
        return replace(base, optimizer="sgd", rate=options.learning_rate or 0.8, anneal=bool(options.epochs))
    if options.optimizer == "sgd":
        interval = max(base.interval, min(epoch, 1000))
        rate = options.learning_rate or 0.1
        return replace(base, optimizer="sgd", rate=rate, anneal=False, interval=interval, patience=10, cuts=0)
    # With nothing held out, the aim is the deepest minimum, which bolder and longer searching finds.
    rate, patience = (0.1, 20) if watches_batch else (0.04, 5) if whole else (0.04, 3)
    if objective.has_signs and not watches_batch:
        rate *= 0.25 * min(1, 8 / options.rank) ** 0.5
    rate *= objective.calm * min(1, 8 / options.rank) ** 0.5
    return replace(base, rate=options.learning_rate or rate, patience=patience)


def _train_starts(
    stage: Staged, objective: Likelihood, init: DensityModel | None, options: DensityOptions
) -> State:
    schedule = _schedule(options, stage, objective)
    stage.team.begin(objective, stage.batching)

    def run(start: int) -> State:
        if init is not None and start == 0:
            params = objective.start_from(init.chain)
        else:
            params = objective.random_start(np.random.default_rng([options.seed, start]))
        label = f"start {start + 1} of {options.starts}" if options.starts > 1 else "training"
        states = partial(train, stage.team, schedule=schedule, label=label)
        return last_state(states, first_state(params, schedule), objective, schedule, stage.batching)

    return min(map(run, range(options.starts)), key=lambda state: state.best_loss)


def _warnings(state: State, options: DensityOptions) -> list[str] | None:
    """A schedule is meant to run to its end, so that alone is no cause."""
    before = min(state.history[: max(1, 9 * len(state.history) // 10)])
    if (
        options.epochs
        or state.stop_reason == "converged"
        or before - state.best_loss < _STILL_FALLING * abs(before)
    ):
        return None
    return [f"the loss was still falling after {state.step:,} steps; give more epochs"]


def fit_density(source: Any, options: DensityOptions) -> DensityModel:
    started = time.perf_counter()
    table, init, resources = open_table(source), starting_model(options), current_resources()
    held = held_out_table(table, options)
    counted = find_categories(
        table, options, [options.split_by] if options.split_by else [], options.min_count
    )
    names, categories = tuple(column.column for column in counted.categories), counted.categories
    if init is not None:
        if set(names) != set(init.columns):
            raise InputError("init has other columns than the table; choose its columns")
        categories = init.chain_categories
    sizes = np.array([len(column) for column in categories])
    form = form_of(options, sizes.tolist(), resources)
    row_work = len(sizes) * max(64, form.width(form.states(gaps=False)) ** 2)
    work = Workload(sum(counted.lengths), len(sizes), len(sizes) * code_type(categories).itemsize, row_work)

    sources = training_sources(table, held, categories, counted.counts, options)
    with staged(sources, work, options, options.seed, resources) as stage:
        codes, weights = np.ascontiguousarray(stage.sample.cells.T), stage.sample.weights
        assert weights is not None
        reorder = options.column_order == "auto" and init is None
        order = dependence_order(codes, weights, sizes.tolist()) if reorder else np.arange(len(sizes))
        codes, form = codes[order], form_of(options, sizes[order].tolist(), resources)
        frequencies = _frequencies(codes, weights, form.sizes)
        if options.model == "hmm":
            objective: Likelihood = Markov(form, frequencies, order, max(stage.weight, len(weights)))
        else:
            objective = Likelihood(form, frequencies, order)
        state = _train_starts(stage, objective, init, options)

    chain = objective.chain(state.best)
    details = {
        "validation_nll": state.best_loss if stage.held_out_weight else None,
        "rows": round(stage.weight),
        "held_out_rows": round(stage.held_out_weight),
        "empty_columns": list(counted.empty) or None,
        "check_labels_of": [column.column for column in categories if column.is_doubtful] or None,
        "steps": state.step,
        "epochs": state.step / stage.batching.steps,
        "warnings": _warnings(state, options),
        "workers": len(stage.team) if stage.on_workers else None,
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
