"""What a density fit checks and decides before it reads any data. Nothing here loads JAX."""

from collections.abc import Sequence
from typing import Any

from dask.utils import format_bytes

from tnd.budget import MORE_MEMORY, Resources
from tnd.cluster.resources import current_resources
from tnd.density.parts import validation_table
from tnd.engine.passes import PassSpec, Total
from tnd.engine.tables.categories import chosen_columns, is_counted
from tnd.engine.tensors.plan import Plan
from tnd.engine.tensors.source import Source
from tnd.errors import InputError, MemoryBudgetError
from tnd.kernels.chain.batches import Form
from tnd.labels.tensor import take_labels
from tnd.models.density.model import DensityModel
from tnd.models.density.pmf import dim_categories
from tnd.options.density import ChainOptions, DensityOptions, PmfOptions
from tnd.storage.tables.labels import Categories
from tnd.storage.tables.opening import open_table

_COPIES_OF_PARAMETERS = 24  # moments, gradients, the best so far, and the walk's own tables
_COPIES_IN_LBFGS = 2 * 90  # in double precision, with its record of past steps


def _model_bytes(form: Form, options: ChainOptions) -> int:
    copies = _COPIES_IN_LBFGS if isinstance(options, PmfOptions) else _COPIES_OF_PARAMETERS
    return 4 * copies * sum(form.sizes) * form.purification * form.real_rank**2


def form_of(options: ChainOptions, sizes: Sequence[int], resources: Resources) -> Form:
    form = Form(
        tuple(sizes),
        options.rank,
        purification=(options.purification or 2) if options.model.endswith("lps") else 1,
        squared=options.model not in ("positive", "hmm"),
        is_complex=options.model.startswith("complex"),
    )
    need = _model_bytes(form, options)
    if need > (have := min(resources.driver_memory, resources.worker_memory)):
        raise MemoryBudgetError(
            f"rank {form.rank} with {sum(sizes):,} categories needs {format_bytes(need)} and the budget is "
            f"{format_bytes(have)}; lower the rank, or {MORE_MEMORY}"
        )
    return form


def starting_model(options: ChainOptions) -> DensityModel | None:
    if options.init is None:
        return None
    init = DensityModel.require(options.init)
    same_purification = options.purification in (None, init.chain.cores[0].shape[1])
    if (init.model, init.rank) != (options.model, options.rank) or not same_purification:
        raise InputError(f"init is a {init.model} model of rank {init.rank}; ask for the same model and rank")
    return init


def plan_density(source: Any, options: DensityOptions) -> dict[str, Any]:
    """The plan's figures, without those that only reading would tell."""
    table, init = open_table(source), starting_model(options)
    names = chosen_columns(table, options, [options.split_by] if options.split_by else [])
    validation_table(table, options)
    counted = is_counted(table, options, names)
    plan = {"model": options.model, "rank": options.rank, "columns": names}
    if table.rows is not None:
        plan["rows"] = table.rows
    if init is not None or (counted and not options.min_count):
        known = table.categories if init is None else init.chain_categories
        form = form_of(options, [len(c) for c in known if c.column in names], current_resources())
        plan |= {"categories": sum(form.sizes), "model_bytes": _model_bytes(form, options)}
    return plan | {"parts": len(table.parts), "expected_passes": 2 - counted}


class TensorFit:
    """The checked and planned fit of a given tensor. Making it reads no data."""

    def __init__(self, x: Any, options: PmfOptions) -> None:
        self.init = starting_model(options)
        data, self.labels = take_labels(x)
        self.categories = tuple(dim_categories(self.labels))
        self.source = Source.of(data)
        if self.init is not None and _labels(self.init.chain_categories) != _labels(self.categories):
            raise InputError("init has other dims or labels than the tensor, or has them in another order")
        self.form = form_of(options, self.source.shape, self.source.resources)
        self.source.keep_if_room(lambda: [gradient_spec(self.form)])
        # A streamed tensor is read again at every iteration.
        passes = 1 + options.starts * options.max_iter
        self.plan = Plan.make(self.source, "l-bfgs", [gradient_spec(self.form)], passes)


def plan_pmf(x: Any, options: PmfOptions) -> Plan:
    return TensorFit(x, options).plan


def _labels(categories: Sequence[Categories]) -> list[tuple[str, tuple[str, ...]]]:
    return [(column.column, column.labels) for column in categories]


def gradient_spec(form: Form) -> PassSpec:
    core = (form.purification, form.real_rank, form.real_rank)
    return PassSpec([Total(), *(Total((mode,), core) for mode in range(len(form.sizes)))])
