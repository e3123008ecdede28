"""`python -m hpcpar` is the `hpcpar` command."""

from hpcpar.cli.app import app

app(prog_name="hpcpar")
