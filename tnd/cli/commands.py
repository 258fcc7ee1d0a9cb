"""One command for each operation, and the group of all commands."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from tnd.api.catalog import OPERATIONS
from tnd.api.operation import Call, Operation
from tnd.cli import output as printing
from tnd.cli.flags import as_flag, flags, given
from tnd.cli.pipelines import COMMANDS
from tnd.errors import unknown_name
from tnd.options.base import unknown_option
from tnd.options.cluster import ClusterOptions
from tnd.options.tables import OpenDataOptions

#: They store nothing, and only feed later steps.
STEPS_ONLY = ("open", "select")
OWN, READING, RUNNING = "Options", "Reading the input", "Running"


def _perform(operation: Operation, /, **typed: Any) -> None:
    values = given(*operation.all_option_sets)
    if operation.on_tensor_models:
        from tnd.api.loading import holds_tensor_model

        operation = operation.on_tensor_models if holds_tensor_model(typed["model"]) else operation
    # A mistake in an option is reported before the slow imports.
    call = Call(operation, values, typed.get("output"), typed.get("overwrite", False))
    cluster = ClusterOptions.parse(given(ClusterOptions)) if operation.heavy else None
    dry_run = typed.get("dry_run", False)
    if operation.output and operation.output.required and not typed["output"] and not dry_run:
        raise click.UsageError("say where the result goes with -o")

    from tnd.api.results import summarize
    from tnd.api.shared_storage import check_shared_storage
    from tnd.cluster.connect import connect
    from tnd.storage.files.locations import locate

    listed = {name: typed[name] if kind.many else [typed[name]] for name, kind in operation.inputs.items()}
    paths = {name: each[0] if len(each) == 1 else each for name, each in listed.items()}
    with ExitStack() as stack:
        stack.enter_context(printing.progress(typed.get("quiet", True)))
        destination = call.destination(paths)
        inputs = call.open(paths)
        shared = [locate(path) for each in listed.values() for path in each]
        if destination and not dry_run:
            shared.append(stack.enter_context(destination.leased()).parent)
        if cluster:
            check_shared_storage(stack.enter_context(connect(cluster)), shared)
        summary = summarize(call.plan(inputs) if dry_run else call.compute(inputs, destination))
    printing.show(summary, typed["as_json"])


def _sections(operation: Operation) -> dict[str, list[click.Option]]:
    own = {flag.name: flag for variant in operation.variants for flag in flags(variant.options)}
    if issubclass(operation.options, OpenDataOptions):  # it opens its input itself
        own = {name: flag for name, flag in own.items() if name not in OpenDataOptions.model_fields}
    every = {flag.name: flag for options in operation.all_option_sets for flag in flags(options)}
    output = []
    running = [*flags(ClusterOptions), printing.QUIET] if operation.heavy else []
    if stored := operation.output:
        where = f"Where to write the {stored.kind}, such as NAME{stored.suffix}."
        output.append(click.Option(["-o", "--output"], metavar="PATH", help=where))
        running.append(printing.OVERWRITE)
    return {
        OWN: [*output, *own.values()],
        READING: [flag for name, flag in every.items() if name not in own],
        RUNNING: [*running, *([printing.DRY_RUN] if operation.plan else []), printing.JSON],
    }


class OperationCommand(click.Command):
    """Its help keeps the operation's own few options apart from the many that all commands share."""

    def __init__(self, operation: Operation) -> None:
        self.sections: Mapping[str, list[click.Option]] = _sections(operation)
        arguments = [
            click.Argument([name], nargs=-1 if kind.many else 1, required=True)
            for name, kind in operation.inputs.items()
        ]
        options = [flag for section in self.sections.values() for flag in section]
        perform = partial(_perform, operation)
        super().__init__(operation.name, None, perform, [*arguments, *options], operation.help)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            if not error.option_name.startswith("--"):
                raise
            known = [name[2:] for flag in self.params for name in flag.opts if name.startswith("--")]
            name, *known = (each.replace("-", "_") for each in (error.option_name[2:], *known))
            if name in known:  # typed with underscores
                raise unknown_name("option", error.option_name, [as_flag(name)]) from None
            raise unknown_option(name, known, as_flag) from None

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in self.sections.items():
            if section:
                with formatter.section(title):
                    formatter.write_dl([record for flag in section if (record := flag.get_help_record(ctx))])


class _Commands(click.Group):
    """Makes an operation's command when it is asked for, since making all their flags takes time."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*(name for name in OPERATIONS if name not in STEPS_ONLY), *self.commands]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in (names := self.list_commands(ctx)):
            if ctx.resilient_parsing:
                return None
            raise unknown_name("command", cmd_name, names)
        return self.commands.get(cmd_name) or OperationCommand(OPERATIONS[cmd_name])

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        operations = [(name, each.help) for name, each in OPERATIONS.items() if name not in STEPS_ONLY]
        others = [(name, command.help or "") for name, command in self.commands.items()]
        for title, rows in (("Commands", operations), ("Pipelines and jobs", others)):
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(
    cls=_Commands,
    commands=COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="tnd")
def tnd() -> None:
    """Factorize labelled tensors that are too large for memory."""
