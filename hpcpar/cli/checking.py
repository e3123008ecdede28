"""`hpcpar check`."""

import typer

app = typer.Typer()
