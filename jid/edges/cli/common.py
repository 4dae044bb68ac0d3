"""What the subcommands share."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The random seed.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, RuntimeError) as error:
        typer.echo(f"Error: {' '.join(str(error).split())}", err=True)
        raise typer.Exit(1) from None
