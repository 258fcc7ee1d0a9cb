"""The command that writes a file to start from. `templates/` links to the repository's own examples."""

from pathlib import Path

import click

from tnd.errors import InputError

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
