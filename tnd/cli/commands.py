"""One command for each operation."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from tnd.api.catalog import OPERATIONS
from tnd.api.operation import Operation
from tnd.cli import output as printing
from tnd.cli.flags import flags, given
from tnd.cli.pipelines import COMMANDS
from tnd.options.base import Options
from tnd.options.cluster import ClusterOptions


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="tnd")
def tnd() -> None:
    """Factorize labelled tensors that are too large for memory."""


def _option_sets(operation: Operation) -> list[type[Options]]:
    return [options for variant in operation.variants for options in variant.option_sets]


def _perform(operation: Operation, /, **typed: Any) -> None:
    values = {name: value for options in _option_sets(operation) for name, value in given(options).items()}
    if operation.on_decompositions:
        from tnd.api.loading import is_decomposition

        operation = operation.on_decompositions if is_decomposition(*typed["model"]) else operation
    operation.parse(values)  # a slip in an option is reported before the slow imports
    cluster = ClusterOptions.parse(given(ClusterOptions)) if operation.heavy else None

    from tnd.api.call import Call
    from tnd.api.reach import check_reach
    from tnd.api.results import summarize
    from tnd.cluster.connect import connect
    from tnd.storage.locations import locate

    dry_run = typed.get("dry_run", False)
    if operation.output and operation.output.required and typed["output"] is None and not dry_run:
        raise click.UsageError("say where the result goes with -o")
    call = Call(operation, values, typed.get("output"), typed.get("overwrite", False))
    paths = {name: typed[name][0] if len(typed[name]) == 1 else typed[name] for name in operation.inputs}
    destination, inputs = call.destination(paths), call.open(paths)
    with ExitStack() as stack:
        stack.enter_context(printing.progress(typed.get("quiet", True)))
        shared = [locate(path) for name in operation.inputs for path in typed[name]]
        if destination and not dry_run:
            shared.append(stack.enter_context(destination.claimed()).parent)
        if cluster:
            check_reach(stack.enter_context(connect(cluster)), shared)
        summary = summarize(call.plan(inputs) if dry_run else call.compute(inputs, destination))
    printing.show(summary, typed["as_json"])


def _alone(context: click.Context, parameter: click.Parameter, path: str) -> tuple[str]:
    return (path,)


def _command(operation: Operation) -> click.Command:
    parameters: list[click.Parameter] = [
        click.Argument([name], nargs=-1, required=True)
        if kind.many
        else click.Argument([name], callback=_alone)
        for name, kind in operation.inputs.items()
    ]
    if operation.output:
        where = f"Where to write the {operation.output.kind}."
        parameters.append(click.Option(["-o", "--output"], metavar="PATH", help=where))
    parameters += {flag.name: flag for options in _option_sets(operation) for flag in flags(options)}.values()
    parameters += [*flags(ClusterOptions), printing.QUIET] if operation.heavy else []
    parameters += [printing.OVERWRITE] if operation.output else []
    parameters += [printing.DRY_RUN] if operation.plan else []
    parameters.append(printing.JSON)
    return click.Command(operation.name, None, partial(_perform, operation), parameters, operation.help)


for _operation in OPERATIONS.values():
    if _operation.name not in ("open", "select"):  # steps only: they store nothing, and feed later steps
        tnd.add_command(_command(_operation))
for _pipeline_command in COMMANDS:
    tnd.add_command(_pipeline_command)
