"""What the density operations run. Only fitting loads JAX."""

import logging
from typing import Any

from tnd.api.loading import with_init_loaded
from tnd.density import plans
from tnd.engine.tables.results import RowResult
from tnd.engine.tensors.plan import Plan
from tnd.models.density.model import DensityModel
from tnd.options.base import Options
from tnd.options.density import (
    DensityOptions,
    ImputeOptions,
    PmfOptions,
    SampleOptions,
    ScoreOptions,
)
from tnd.storage.output.destination import Destination
from tnd.storage.tables.base import Table


def _logged(model: DensityModel) -> DensityModel:
    for warning in model.info.details.get("warnings", ()):
        logging.getLogger("tnd").warning("%s", warning)
    return model


def plan_density(table: Any, options: DensityOptions) -> plans.TablePlan:
    return plans.plan_density(table, with_init_loaded(options))


def plan_pmf(x: Any, options: PmfOptions) -> Plan:
    return plans.TensorFit(x, with_init_loaded(options)).plan


def fit_density(table: Any, options: DensityOptions) -> DensityModel:
    from tnd.density import fit

    return _logged(fit.fit_density(table, with_init_loaded(options)))


def fit_pmf(x: Any, options: PmfOptions) -> DensityModel:
    from tnd.density import pmf

    return _logged(pmf.fit_pmf(x, with_init_loaded(options)))


def score(model: Any, table: Any, options: ScoreOptions) -> RowResult:
    return DensityModel.require(model).scoring(table, options)


def sample(model: Any, options: SampleOptions) -> RowResult:
    return DensityModel.require(model).sampling(options)


def impute(model: Any, table: Any, options: ImputeOptions) -> RowResult:
    return DensityModel.require(model).imputing(table, options)


def write_rows(rows: RowResult, destination: Destination, options: Options) -> Table:
    return rows.write(destination)
