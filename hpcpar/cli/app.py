"""The `hpcpar` command. Each command imports what it needs, so that `--help` is quick."""

import os
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from hpcpar.cli import checking, results, schemas, sites
from hpcpar.cli.options import Account, Experiment, Overrides, Site, bad_input_exits_2

app = typer.Typer(
    help="Train your own PyTorch model on a Slurm cluster: in tiles, in a pipeline, or in replicas.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory, in place of runs/<name>-<time>.")]
Wait = Annotated[bool, typer.Option("--wait", help="Show the job's progress until it ends.")]
Local = Annotated[bool, typer.Option("--local", help="Run on this machine, in the foreground.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show the script and try a few steps on CPU.")]
NoCheck = Annotated[bool, typer.Option("--no-check", help="Do not build the model and data beforehand.")]


@app.callback()
def _before_any_command() -> None:
    # The processes that we start work in other folders.
    if folders := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, folders.split(os.pathsep)))


@app.command()
def submit(
    experiment: Experiment,
    site: Site = None,
    account: Account = None,
    overrides: Overrides = None,
    out: Out = None,
    wait: Wait = False,
    local: Local = False,
    dry_run: DryRun = False,
    no_check: NoCheck = False,
) -> None:
    """Submit an experiment to Slurm."""
    from hpcpar.launch import submission
    from hpcpar.launch.job import Job, slurm_is_here
    from hpcpar.results.progress import Display

    with bad_input_exits_2(), closing(Display(sys.stdout)) as display:
        unasked = not (local or site or dry_run or slurm_is_here())
        job = Job.read(experiment, "local" if local or unasked else site or "generic", overrides or (), account)
        if unasked:
            display.say("There is no Slurm on this machine, so the job runs locally.")
        if dry_run:
            succeeded = submission.rehearse(job, out, not no_check, display)
        else:
            succeeded = submission.submit(job, out, wait, not no_check, display)
    raise typer.Exit(0 if succeeded else 1)


@app.command()
def resume(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The run directory.", show_default=False)],
    site: Site = None,
    account: Account = None,
    overrides: Overrides = None,
    allow: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Accept a change that alters the maths. Repeatable.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Go on in a copy, and leave RUN as it is.")] = None,
    wait: Wait = False,
    local: Local = False,
    dry_run: DryRun = False,
    no_check: NoCheck = False,
) -> None:
    """Go on with a run from its newest checkpoint."""
    from hpcpar.launch import submission
    from hpcpar.launch.resumption import Resumption
    from hpcpar.results.progress import Display

    with bad_input_exits_2(), closing(Display(sys.stdout)) as display:
        resumption = Resumption(run, "local" if local else site, overrides or (), account, allow or ())
        if resumption.finished:
            display.say("This run has completed, and is not run again. To train on, raise train.epochs with --set.")
            succeeded = True
        elif dry_run:
            succeeded = submission.rehearse(resumption.job_to_check, out or run, not no_check, display)
        else:
            succeeded = resumption.submit(out, wait, not no_check, display)
    raise typer.Exit(0 if succeeded else 1)


@app.command()
def render(
    experiment: Experiment, site: Site = None, account: Account = None, overrides: Overrides = None, out: Out = None
) -> None:
    """Prepare a run directory, and print a script for plain sbatch."""
    from hpcpar.launch import submission
    from hpcpar.launch.job import Job
    from hpcpar.results.progress import Display

    with bad_input_exits_2():
        job = Job.read(experiment, site or "generic", overrides or (), account)
        sys.stdout.write(submission.render(job, out, Display(sys.stderr)))


@app.command()
def verify(
    experiment: Experiment,
    overrides: Overrides = None,
    size: Annotated[str | None, typer.Option(metavar="HxW", help="The image size to compare at.")] = None,
    full_size: Annotated[bool, typer.Option("--full-size", help="Do not shrink large images.")] = False,
) -> None:
    """Compare the layout's gradients with those of one process, on this machine's CPU."""
    from hpcpar.launch import verification
    from hpcpar.launch.job import Job
    from hpcpar.results.progress import Display

    with bad_input_exits_2():
        job = Job.read(experiment, "local", [*(overrides or ()), *([f"data.size={size}"] if size else [])])
        matches = verification.verify(job, full_size or size is not None, Display(sys.stdout))
    raise typer.Exit(0 if matches else 1)


app.add_typer(checking.app)
app.add_typer(results.app)
app.add_typer(schemas.app)
app.add_typer(sites.app, name="site")
