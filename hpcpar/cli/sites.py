"""`hpcpar site`."""

import typer

app = typer.Typer()
