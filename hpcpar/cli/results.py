"""`hpcpar report` and `hpcpar export`."""

import typer

app = typer.Typer()
