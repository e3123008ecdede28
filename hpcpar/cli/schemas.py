"""`hpcpar schema`."""

import typer

app = typer.Typer()
