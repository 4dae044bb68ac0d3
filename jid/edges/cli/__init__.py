"""The `jid` command. Each subcommand has a module of its own."""

import jax
import typer

from jid.edges.cli.demo import demo
from jid.edges.cli.design import design
from jid.edges.cli.identify import identify
from jid.edges.cli.reproduce import reproduce

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Recover a governing equation from one experiment, with a certificate."""
    jax.config.update("jax_enable_x64", True)


for command in (identify, design, demo, reproduce):
    app.command()(command)
