"""`python -m jid` is the `jid` command."""

from jid.edges.cli import app

app(prog_name="jid")
