"""The commands that write and run pipelines, and look after jobs."""

from pathlib import Path
from typing import Any

import click

import tnd
from tnd.cli import output as printing
from tnd.cli.flags import flags
from tnd.errors import InputError
from tnd.options.cluster import ClusterOptions

_SET = click.Option(
    ["--set"], multiple=True, metavar="NAME=VALUE", help="Change a parameter, or STEP.OPTION."
)
_OVERWRITE = click.Option(["--overwrite"], is_flag=True, help="Do every step anew.")
_PIPELINE = [click.Argument(["pipeline"]), _SET, *flags(ClusterOptions), _OVERWRITE]
_JOB_COLUMNS = ("id", "state", "pipeline", "step", "progress", "error")
#: `templates/` links to the repository's own examples.
_TEMPLATES = {path.stem: path for path in sorted(Path(__file__).with_name("templates").glob("*.yaml"))}


@click.command()
@click.argument("kind", type=click.Choice(list(_TEMPLATES)))
@click.option("-o", "--output", metavar="PATH", help="Where to write it. Default: KIND.yaml.")
def new(kind: str, output: str | None) -> None:
    """Write a starter pipeline, or a profile for a kind of cluster."""
    path = Path(output or f"{kind}.yaml").expanduser()
    content = _TEMPLATES[kind].read_bytes()
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{path} exists, and is never replaced; choose another path with -o") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    click.echo(path)


@click.command(params=[*_PIPELINE, printing.QUIET, printing.JSON])
@click.option("--dry-run", is_flag=True, help="Print each step's state and plan, and read no data.")
def run(pipeline: str, quiet: bool, as_json: bool, **options: Any) -> None:
    """Run the steps of a pipeline that are not done yet, or a Python script."""
    with printing.progress(quiet):
        results = tnd.run(pipeline, **options)
    printing.show_steps(getattr(results, "summaries", results), as_json)


@click.command(params=[*_PIPELINE, printing.JSON])
@click.option("--begin", metavar="TIME", help="Start no earlier than 22:00, 2030-01-31T22:00 or +2h.")
@click.option("--after", metavar="JOB", help="Start once that job is done.")
def submit(pipeline: str, as_json: bool, **options: Any) -> None:
    """Start a pipeline as a job that runs on by itself, and print its id."""
    job = tnd.submit(pipeline, **options)
    if as_json:
        printing.show({"id": job.id}, as_json)
    else:
        click.echo(job.id)


def _show(status: Any, as_json: bool) -> None:
    if as_json:
        printing.show(status.summary(), as_json)
    else:
        click.echo(printing.aligned(pair for pair in status.summary().items() if pair[1] is not None))


@click.command(params=[printing.JSON])
@click.argument("job", required=False)
def status(job: str | None, as_json: bool) -> None:
    """Show a job's state, step, progress and error, or list all jobs."""
    if job is not None:
        _show(tnd.Job(job).status(), as_json)
        return
    rows = [each.status().summary() for each in tnd.list_jobs()]
    printing.show(rows if as_json else [{key: row[key] for key in _JOB_COLUMNS} for row in rows], as_json)


@click.command()
@click.argument("job")
@click.option("-f", "--follow", is_flag=True, help="Go on printing until the job ends.")
def logs(job: str, follow: bool) -> None:
    """Print what a job has printed."""
    for piece in tnd.Job(job).follow() if follow else [tnd.Job(job).logs()]:
        click.echo(piece, nl=False)


@click.command(params=[printing.JSON])
@click.argument("job")
def cancel(job: str, as_json: bool) -> None:
    """Stop a job. Its finished steps and checkpoints stay."""
    _show(tnd.Job(job).cancel(), as_json)


@click.command(params=[printing.JSON])
@click.argument("job")
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Give up after this long.")
def wait(job: str, timeout: float | None, as_json: bool) -> None:
    """Wait for a job, and print its results. The exit code is 0 only if it is done."""
    waited = tnd.Job(job)
    waited.wait(timeout)
    printing.show_steps(waited.results(), as_json)


COMMANDS = (new, run, submit, status, logs, cancel, wait)
