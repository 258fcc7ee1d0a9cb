"""Writes reference.md from tnd's own declarations. Run it with `make reference`."""

import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

import tnd
from tnd import errors
from tnd.api.catalog import OPERATIONS
from tnd.cli import commands
from tnd.cli.flags import flags
from tnd.options import yaml_file
from tnd.pipeline import file, parameters, tasks

PAGE = Path(__file__).with_name("reference.md")
CONTEXT = click.Context(commands.tnd)

INTRODUCTION = """\
# Reference

`make reference` writes this page from the declarations, and a test fails while it is out of date.

[Commands](#commands) · [Pipelines and jobs](#pipelines-and-jobs) · [Shared options](#shared-options) ·
[Python](#python) · [Errors](#errors) · [Settings](#settings) · [Limits](#limits)

An option is the same in a command, a pipeline step and a Python call. Messages spell it as Python does.

| Help shows | Command | Pipeline step | Python |
| --- | --- | --- | --- |
| `N`, `X` | `--max-error 0.1` | `max_error: 0.1` | `max_error=0.1` |
| `A,B,…` | `--rows y,x`, or `--rows y --rows x` | `rows: [y, x]` | `rows=["y", "x"]` |
| `NAME=A,…` | `--rank y=4,x=5` | `rank: {y: 4, x: 5}` | `rank={"y": 4, "x": 5}` |
| `[…]` | `--center`, after the input | `center: true` | `center=True` |
| | `--validation none` | `validation: null` | `validation=None` |

Results go to standard output, and progress to standard error."""

EXIT_CODES = """\
A command that does not succeed prints one line that names the cause. An earlier result stays until its
replacement is whole.

| Exit code | Meaning |
| --- | --- |
| 0 | Done |
| 1 | The work failed: a lost cluster, a full disk, a failed job |
| 2 | Bad input: an `InputError`, or a slip in the command |
| 130 | Interrupted by Ctrl-C or SIGTERM; the workers that it started are stopped |"""

SETTINGS = """\
## Settings

dask's configuration holds the keys: `dask.config.set({"tnd.memory": "2GiB"})`, or `DASK_TND__MEMORY=2GiB`.

| Key or variable | Meaning |
| --- | --- |
| `tnd.memory` | [The memory budget](decompositions.md#memory) |
| `tnd.checkpoint-overhead`, `tnd.checkpoint-space` | [When a fit saves its work](pipelines.md#checkpoints) |
| `tnd.lease-seconds` | [When a silent run loses its output](pipelines.md#crashes-and-rival-runs) |
| `tnd.cluster-seconds` | [When a cluster is given up](clusters.md#where-work-runs) |
| `tnd.retry-seconds` | [How long a failed request is repeated](clusters.md#urls) |
| `TND_JOBS` | [Where jobs keep their state](clusters.md#jobs) |
| `TND_DEBUG=1` | Commands show tracebacks |"""


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(headings), *map(list, rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|")


def option_rows(options: Iterable[click.Parameter]) -> list[tuple[str, str]]:
    return [
        (f"`{', '.join(each.opts)} {each.metavar or ''}".rstrip() + "`", each.help or "")
        for each in options
        if isinstance(each, click.Option)
    ]


def options_table(rows: list[tuple[str, str]]) -> list[str]:
    return [table(("Option", "Meaning"), rows)] if rows else []


def usage(command: click.Command) -> str:
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    return " ".join(["tnd", str(command.name), *(each.make_metavar(CONTEXT) for each in arguments)])


def operations(shared: dict[str, dict[str, str]]) -> Iterator[str]:
    """It also gathers the options that commands share."""
    yield "## Commands"
    yield "Each is also a pipeline step: `do` names it, and its arguments are `model` and `input`."
    for name, operation in OPERATIONS.items():
        command = commands.OperationCommand(operation)
        rows = {title: option_rows(section) for title, section in command.sections.items()}
        yield f"### {name}"
        if name in commands.STEPS_ONLY:
            yield f"Only a pipeline step, which takes `{'`, `'.join(operation.inputs)}`. {operation.help}"
            yield from options_table(option_rows(flags(operation.options)))
            continue
        yield f"`{usage(command)}`: {operation.help}"
        yield from options_table(rows.pop(commands.OWN))
        for title, section in rows.items():
            shared.setdefault(title, {}).update(section)
        names = [f"`{flag.opts[0]}`" for flag in command.sections[commands.RUNNING]]
        reading = ["[those for reading its input](#reading-the-input)"] if rows[commands.READING] else []
        yield f"Also: {', '.join([*reading, *names])}."


def job_commands() -> Iterator[str]:
    yield "## Pipelines and jobs"
    for name, command in commands.tnd.commands.items():
        yield f"### {name}\n\n`{usage(command)}`: {command.help}"
        yield from options_table(option_rows(command.params))


def summary(thing: object) -> str:
    return (inspect.getdoc(thing) or "").partition("\n\n")[0]


def call(name: str, function: object) -> str:
    """Without annotations. The many options of a fit are those of its command."""
    found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    if hasattr(function, "__signature__"):
        words = [*(each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD), "**options"]
        return f"`{name}({', '.join(words)})`"
    return f"`{name}{inspect.Signature([each.replace(annotation=each.empty) for each in found])}`"


def python() -> Iterator[str]:
    public = {name: getattr(tnd, name) for name in sorted(tnd.__all__)}
    yield "## Python"
    yield "A fit takes the options of its command, and returns its result unsaved. `help()` tells more."
    functions = {name: each for name, each in public.items() if not inspect.isclass(each)}
    yield table(
        ("Function", "What it does"), ((call(f"tnd.{n}", f), summary(f)) for n, f in functions.items())
    )
    yield (
        "Their results are described with [decompositions](decompositions.md#results), "
        "[density models](density.md#questions), [embeddings](embeddings.md) and [jobs](clusters.md#jobs). "
        f"The types are {', '.join(f'`{name}`' for name in public if is_result(public[name]))}."
    )


def is_result(thing: object) -> bool:
    return inspect.isclass(thing) and not issubclass(thing, Exception)


def error_classes() -> Iterator[str]:
    classes = [
        each for each in vars(errors).values() if inspect.isclass(each) and issubclass(each, Exception)
    ]
    rows = [
        (f"`{c.__name__}`", ", ".join(f"`{b.__name__}`" for b in c.__bases__), summary(c)) for c in classes
    ]
    yield from ("## Errors", table(("In `tnd.errors`", "Derives from", "Meaning"), rows), EXIT_CODES)


def limits() -> Iterator[str]:
    yield "## Limits\n\nInput past a limit is refused before any work."
    rows = {
        "Size of a pipeline file, a script or a profile": f"{yaml_file.LARGEST_FILE // 2**10} KiB",
        "Its nesting": f"{yaml_file.DEEPEST_NESTING} levels",
        "Its values, with aliases expanded": f"{yaml_file.MOST_VALUES:,}",
        "Text that its parameters insert": f"{parameters.MOST_INSERTED // 2**20} MiB",
        "Steps": f"{file.MOST_STEPS:,}",
        "Results of a step, with the sweeps that it follows": f"{tasks.LARGEST_SWEEP:,}",
        "Results of a pipeline": f"{file.MOST_TASKS:,}",
        "Categories in a column; cells of a marginal": "See [density models](density.md)",
        "Cells of a long table": "See [tensors from tables](tensors-from-tables.md)",
        "Size of a chunk": "See [tensor input](data.md)",
        "Ranks and sizes of a fit": "What fits in [the memory budget](decompositions.md#memory)",
    }
    yield table(("What", "At most"), rows.items())


def page() -> str:
    shared: dict[str, dict[str, str]] = {}
    parts = [INTRODUCTION, *operations(shared), *job_commands(), "## Shared options"]
    for title, rows in shared.items():
        parts += [f"### {title}", *options_table(list(rows.items()))]
    return "\n\n".join([*parts, *python(), *error_classes(), SETTINGS, *limits()]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
