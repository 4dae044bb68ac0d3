"""The `jid` command."""

from typing import Annotated

import jax
import typer

from jid.edges import demo as demonstration

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Recover a governing equation from one experiment, with a certificate."""
    jax.config.update("jax_enable_x64", True)


@app.command()
def demo(
    trials: Annotated[int, typer.Option(min=1, max=1_000_000, help="Monte Carlo trials.")] = 5_000,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The random seed.")] = 0,
) -> None:
    """Identify Lorenz from one trajectory, then from thousands of random ones."""
    demonstration.demo(trials, seed, typer.echo)
