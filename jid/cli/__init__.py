"""The `jid` command. Each subcommand has a module of its own."""

import os

import jax
import platformdirs
import typer

from jid.cli.demo import demo
from jid.cli.design import design
from jid.cli.identify import identify
from jid.cli.mechanisms import estimate, identifiability
from jid.cli.reproduce import reproduce

_CACHE_BYTES = 500_000_000

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Recover a governing equation from one experiment, with a certificate."""
    jax.config.update("jax_enable_x64", True)
    # JAX's own variables, such as JAX_ENABLE_COMPILATION_CACHE=false, take precedence.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("jid"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


for command in (identify, estimate, identifiability, design, demo, reproduce):
    app.command()(command)
