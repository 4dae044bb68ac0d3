"""The `jid` command. Each subcommand has a module of its own."""

import os

import jax
import typer

from jid.cli.cache import use_cache
from jid.cli.demo import demo
from jid.cli.design import design
from jid.cli.identify import identify
from jid.cli.mechanisms import estimate, identifiability
from jid.cli.reproduce import reproduce

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Recover a governing equation from one experiment, with a certificate."""
    jax.config.update("jax_enable_x64", True)
    # JAX would reserve three quarters of a GPU, however small the work.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    use_cache()


for command in (identify, estimate, identifiability, design, demo, reproduce):
    app.command()(command)
