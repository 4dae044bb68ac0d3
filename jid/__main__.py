"""`python -m jid` is the `jid` command."""

from jid.cli import app

app(prog_name="jid")
