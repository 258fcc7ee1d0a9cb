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
from tnd.embedding.sources import Survey, held_out_cells, take_survey, training_sources
from tnd.engine.training.checkpoints import last_state
from tnd.engine.training.loop import Schedule, State, train
from tnd.engine.training.setup import Staged, Workload, staged
from tnd.engine.training.shards import Rows, join
from tnd.engine.training.sparse import Pace, SparseLearner, Tabled, first_sparse_state
from tnd.errors import InputError, MemoryBudgetError
from tnd.kernels.network import at_cells, input_width
from tnd.labels.observations import Observations, observe
from tnd.models.base import FitInfo
from tnd.models.embedding.model import EmbeddingModel
from tnd.options.embedding import EmbeddingOptions

_WIDEST_INPUT = 4096
_EPOCHS, _FEWEST_STEPS, _MOST_STEPS = 400, 2000, 20_000
_LOOKS = 40
_FEWEST_COMPARED = 1000
#: The parameters, their moments and the best so far; the copies that are being changed; a checkpoint.
_COPIES = 8


def _form(data: Observations, options: EmbeddingOptions, resources: Resources) -> Regression:
    order, channels = len(data.modes), 1 if data.channel is None else data.labels.shape[data.channel]
    if (width := input_width(options.combine, options.rank, order)) > _WIDEST_INPUT:
        raise InputError(
            f"{options.combine} of {order} vectors of {options.rank} gives the network {width:,} inputs, "
            f"and the most is {_WIDEST_INPUT:,}; lower rank, or combine them in another way"
        )
    hidden = options.hidden or ()
    form = Regression(options.combine, options.rank, order, hidden, channels, options.noise, options.seed)
    indices = sum(data.labels.shape[mode] for mode in data.modes)
    need = 4 * _COPIES * (indices * (options.rank + 1) + form.parameters)
    if need > resources.driver_memory or indices >= 2**31:
        raise MemoryBudgetError(
            f"{indices:,} vectors and their network need {format_bytes(need)} on the driver, which has "
            f"{format_bytes(resources.driver_memory)}; lower rank or hidden, or give more memory"
        )
    return form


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


def _schedule(options: EmbeddingOptions, stage: Staged, form: Regression, indices: int) -> Schedule:
    epoch = stage.batching.steps
    default = max(min(max(_EPOCHS * epoch, _FEWEST_STEPS), _MOST_STEPS), epoch)
    steps = options.epochs * epoch if options.epochs else default
    # A look copies all the vectors, so it comes no more often than the steps could have touched them.
    interval = max(min(steps, default) // _LOOKS, math.ceil(indices * epoch / stage.weight), 50)
    rate = options.learning_rate or 0.01 * min(1, 128 / max(form.hidden, default=1)) ** 0.5
    return Schedule(
        rate=rate,
        steps=steps,
        interval=interval,
        patience=4,
        cuts=2,
        tol=options.tol,
        watches_batch=False,
        least_steps=epoch,  # by then every observed index has been trained
    )


def _pace(options: EmbeddingOptions, survey: Survey, epoch: int) -> Pace:
    """The penalty is a unit Gaussian prior on each vector, with the watched error as the cells' spread.

    So it holds back the vectors of indices with few and noisy cells, and hardly those of others. It counts
    once an epoch, spread over the steps that touch the vector.
    """
    touches = epoch * (1 - (1 - 1 / epoch) ** np.maximum(survey.counts, 1))
    penalties = (2 / len(survey.scale) / touches).astype(np.float32)
    return Pace(10, options.weight_decay, 0.4 * options.weight_decay, penalties)


def _errors(form: Regression, params: Tabled, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """(cells, channels) in scaled units, and their weights, which are zero for a missing channel."""
    tables, layers = [params.vectors + np.float32(form.rest)] * form.order, form.layers(params.network)
    found = at_cells(tables, layers, form.combine, rows.cells[:, : form.order])
    errors = (found - rows.cells.view(np.float32)[:, form.order :]).astype(float)
    return np.nan_to_num(errors), np.isfinite(errors) * (1 if rows.weights is None else rows.weights[:, None])


def _rms_error(form: Regression, params: Tabled, scale: np.ndarray, rows: Rows) -> float:
    """In the data's units."""
    errors, weights = _errors(form, params, rows)
    return float(scale.max() * np.sqrt(np.average((errors * (scale / scale.max())) ** 2, weights=weights)))


def _kept(form: Regression, state: State, held: Rows | None) -> Tabled:
    """The last parameters, unless the best beat them by two standard errors, or on too few cells to tell.

    A few rough cells often decide which look is best, while the vectors of calm indices go on improving.
    """
    if held is None or len(held.cells) < _FEWEST_COMPARED:
        return state.best
    (best, weights), (last, _) = (_errors(form, params, held) for params in (state.best, state.params))
    losses = ((last**2 - best**2) * weights).sum(axis=1)
    return state.params if losses.mean() < 2 * losses.std() / math.sqrt(len(losses)) else state.best


def _details(stage: Staged, watched: Rows | None, steps: int, rms_error: Any) -> dict[str, Any]:
    batching, held = stage.batching, stage.held_out_weight
    details = {
        "rms_error": rms_error(stage.sample),
        "validation_rms_error": rms_error(watched) if held else None,
        "cells": round(stage.weight),
        "held_out_cells": round(held),
        "steps": steps,
        "epochs": steps / batching.steps,
        "workers": len(stage.team) if stage.on_workers else None,
    }
    return {name: value for name, value in details.items() if value is not None}


def fit_embedding(source: Any, options: EmbeddingOptions) -> EmbeddingModel:
    started, resources = time.perf_counter(), current_resources()
    data = observe(source, options, options.channel)
    data.labels.check_saveable()
    form, init = _form(data, options, resources), _starting_model(data, options)
    held, survey = held_out_cells(data, options), take_survey(data)
    indices, fields = len(survey.counts), form.order + form.channels
    first = form.start_from(init.tables, init.layers) if init else form.random_start(indices)

    sources = training_sources(data, held, survey, options)
    # Dense layers multiply faster than chains do, so a second thread or a worker pays later.
    work = Workload(survey.cells, fields, 4 * fields, form.parameters / 2)
    with staged(sources, work, options, options.seed, resources) as stage:
        schedule = _schedule(options, stage, form, indices)
        pace = _pace(options, survey, stage.batching.steps)
        stage.team.begin(form, stage.batching)
        states = partial(train, stage.team, schedule=schedule, learner=partial(SparseLearner, pace=pace))
        state = last_state(states, first_sparse_state(first), form, pace, schedule, stage.batching)
        asked = ("sample", "held out", stage.batching.watched_fraction)
        watched = join(stage.team.ask(*asked)) if stage.held_out_weight else None
        kept = _kept(form, state, watched)
        details = _details(stage, watched, state.step, partial(_rms_error, form, kept, survey.scale))

    info = FitInfo(
        method="adam",
        passes=data.passes + 2,
        seconds=time.perf_counter() - started,
        stop_reason=str(state.stop_reason),
        history=state.history,
        details=details,
        options=options.record(),
        inputs=(*data.paths, *(held.paths if held else ())),
    )
    tables = np.split(kept.vectors + np.float32(form.rest), survey.offsets[1:-1])
    seen = dict(zip(data.modes, np.split(survey.counts > 0, survey.offsets[1:-1]), strict=True))
    seen |= {} if data.channel is None else {data.channel: survey.channels.count > 0}
    network = (form.combine, form.layers(kept.network))
    return EmbeddingModel.assemble(data, tables, network, (survey.channels.mean, survey.scale), seen, info)
