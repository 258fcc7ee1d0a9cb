"""Fits an embedding to the observed cells of a tensor."""

import math
import time
from functools import partial
from typing import Any

import numpy as np
from dask.utils import format_bytes

from tnd.budget import Resources
from tnd.cluster.resources import current_resources
from tnd.embedding.objective import Regression
from tnd.embedding.parts import data_parts, validation_cells
from tnd.embedding.statistics import CellStatistics, cell_statistics
from tnd.engine.training.loop import TrainingSchedule, TrainingState, train
from tnd.engine.training.rows import WeightedRows, join
from tnd.engine.training.setup import Staged, Workload, staged
from tnd.engine.training.sparse import AdamWSettings, SparseLearner, SparseParams, first_sparse_state
from tnd.errors import InputError, MemoryBudgetError
from tnd.kernels.network import at_cells, input_width
from tnd.labels.observations import Observations, observe
from tnd.models.base import FitInfo
from tnd.models.embedding.model import EmbeddingModel
from tnd.options.embedding import EmbeddingOptions

_WIDEST_INPUT = 4096  # as for a hidden layer
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 400, 2000, 20_000  # the limit, unless `epochs` is given
_CHECKS = 40  # of the validation loss, in a run of that length
_FEWEST_COMPARED = 1000  # on fewer cells, the standard error of a difference in loss is unreliable
_COPIES = 8  # the parameters, their moments and the best so far; those being changed; a checkpoint


def _objective(data: Observations, options: EmbeddingOptions, resources: Resources) -> Regression:
    order = len(data.modes)
    channels = 1 if data.channel is None else data.labels.shape[data.channel]
    if (width := input_width(options.combine, options.rank, order)) > _WIDEST_INPUT:
        raise InputError(
            f"{options.combine} of {order} vectors of {options.rank} gives the network {width:,} inputs, "
            f"and the most is {_WIDEST_INPUT:,}; lower rank, or combine them in another way"
        )
    shape = (options.rank, order, options.hidden or (), channels)
    objective = Regression(options.combine, *shape, options.noise, options.seed)
    indices = sum(data.labels.shape[mode] for mode in data.modes)
    need = 4 * _COPIES * (indices * (options.rank + 1) + objective.parameters)
    if need > resources.driver_memory or indices >= 2**31:
        raise MemoryBudgetError(
            f"{indices:,} vectors and their network need {format_bytes(need)} on the driver, which has "
            f"{format_bytes(resources.driver_memory)}; lower rank or hidden, or give more memory"
        )
    return objective


def _starting_model(data: Observations, options: EmbeddingOptions) -> EmbeddingModel | None:
    if options.init is None:
        return None
    init = EmbeddingModel.require(options.init)
    if (init.rank, init.combine, init.hidden) != (options.rank, options.combine, options.hidden or ()):
        raise InputError(
            f"init has rank {init.rank}, combine {init.combine} and hidden {init.hidden}; ask for the same"
        )
    if (init.dims, init.channel_mode) != (data.labels.dims, data.channel):
        raise InputError(f"init has the dims {init.dims} and the channel {init.channel}, unlike the data")
    for mode, dim in enumerate(init.dims):
        if not init.labels.index(mode).equals(data.labels.index(mode)):
            raise InputError(f"init has other labels along {dim!r} than the data")
    return init


def _schedule(options: EmbeddingOptions, stage: Staged, indices: int) -> TrainingSchedule:
    epoch = stage.batching.steps
    default = max(min(max(_EPOCHS * epoch, _FEWEST_STEPS), _MOST_STEPS), epoch)
    steps = options.epochs * epoch if options.epochs else default
    # A check copies all the vectors, so it comes no more often than the steps could have touched them.
    interval = max(min(steps, default) // _CHECKS, math.ceil(indices * epoch / stage.weight), 50)
    rate = options.learning_rate or 0.01 * min(1, 128 / max(options.hidden or (), default=1)) ** 0.5
    # After an epoch, every observed index has been trained.
    return TrainingSchedule(
        rate=rate, steps=steps, interval=interval, patience=4, cuts=2, tol=options.tol, least_steps=epoch
    )


def _adamw_settings(options: EmbeddingOptions, statistics: CellStatistics, epoch: int) -> AdamWSettings:
    """The penalty is a unit Gaussian prior on each vector, with the validation error as the cells' spread.

    So it holds back the vectors of indices with few and noisy cells, and hardly those of others. It counts
    once an epoch, spread over the steps that touch the vector.
    """
    touches = epoch * (1 - (1 - 1 / epoch) ** np.maximum(statistics.counts, 1))
    penalties = (2 / len(statistics.scale) / touches).astype(np.float32)
    return AdamWSettings(10, options.weight_decay, 0.4 * options.weight_decay, penalties)


def _errors(objective: Regression, params: SparseParams, rows: WeightedRows) -> tuple[np.ndarray, np.ndarray]:
    """The errors (cells, channels) in scaled units, and their weights, which are 0 for a missing channel."""
    order = objective.order
    tables = [params.vectors + np.float32(objective.origin)] * order
    found = at_cells(tables, objective.layers(params.network), objective.combine, rows.cells[:, :order])
    errors = (found - rows.cells.view(np.float32)[:, order:]).astype(float)
    return np.nan_to_num(errors), np.isfinite(errors) * rows.row_weights()[:, None]


def _rms_error(objective: Regression, params: SparseParams, scale: np.ndarray, rows: WeightedRows) -> float:
    """The RMS error on `rows`, in the data's units."""
    errors, weights = _errors(objective, params, rows)
    return float(scale.max() * np.sqrt(np.average((errors * (scale / scale.max())) ** 2, weights=weights)))


def _best_or_last(objective: Regression, state: TrainingState, held: WeightedRows | None) -> SparseParams:
    """The last parameters, unless the best beat them by two standard errors, or on too few cells to tell.

    A few rough cells often decide which check is best, while the vectors of other indices go on improving.
    """
    if held is None or len(held.cells) < _FEWEST_COMPARED:
        return state.best
    (best, weights), (last, _) = (_errors(objective, params, held) for params in (state.best, state.params))
    losses = ((last**2 - best**2) * weights).sum(axis=1)
    return state.params if losses.mean() < 2 * losses.std() / math.sqrt(len(losses)) else state.best


def fit_embedding(source: Any, options: EmbeddingOptions) -> EmbeddingModel:
    started = time.perf_counter()
    resources = current_resources()
    data = observe(source, options, options.channel)
    data.labels.check_saveable()
    objective = _objective(data, options, resources)
    init = _starting_model(data, options)
    held = validation_cells(data, options)
    statistics = cell_statistics(data)
    indices = len(statistics.counts)
    first = objective.start_from(init.tables, init.layers) if init else objective.random_start(indices)

    parts = data_parts(data, held, statistics, options)
    fields = objective.order + objective.channels
    # Dense layers multiply faster than chains do, so a second thread or a worker pays later.
    work = Workload(statistics.cells, fields, 4 * fields, objective.parameters / 2)
    with staged(parts, work, options, options.seed, resources) as stage:
        schedule = _schedule(options, stage, indices)
        settings = _adamw_settings(options, statistics, stage.batching.steps)
        stage.pool.ask("begin", objective, stage.batching)
        learner = partial(SparseLearner, settings, stage.pool)
        key = (objective, settings, stage.batching)
        state = train(learner, first_sparse_state(first), schedule, "training", key)
        held_rows = None
        if stage.held_out_weight:
            held_rows = join(stage.pool.ask("sample", "validation", stage.batching.validated_fraction))

    kept = _best_or_last(objective, state, held_rows)
    rms_error = partial(_rms_error, objective, kept, statistics.scale)
    details = {
        "rms_error": rms_error(stage.sample),
        "validation_rms_error": None if held_rows is None else rms_error(held_rows),
        "cells": round(stage.weight),
        "held_out_cells": round(stage.held_out_weight),
        "steps": state.step,
        "epochs": state.step / stage.batching.steps,
        "workers": stage.workers,
    }
    info = FitInfo(
        method="adam",
        passes=data.passes + 2,
        seconds=time.perf_counter() - started,
        stop_reason=str(state.stop_reason),
        history=state.history,
        details={name: value for name, value in details.items() if value is not None},
        options=options.record(),
        inputs=(*data.paths, *(held.paths if held else ())),
    )
    starts = statistics.offsets[1:-1]
    tables = np.split(kept.vectors + np.float32(objective.origin), starts)
    seen = dict(zip(data.modes, np.split(statistics.counts > 0, starts), strict=True))
    seen |= {} if data.channel is None else {data.channel: statistics.channels.count > 0}
    network = (objective.combine, objective.layers(kept.network))
    scaling = (statistics.channels.mean, statistics.scale)
    return EmbeddingModel.assemble(data, tables, network, scaling, seen, info)
