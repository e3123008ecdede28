"""What `submit` and `render` do, from the files to the end of the command."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

from hpcpar.config.errors import InputError
from hpcpar.launch import dry_run, preflight, slurm
from hpcpar.launch.downloads import fetch_missing
from hpcpar.launch.job import Job, slurm_is_here
from hpcpar.launch.launchers import find_mpirun
from hpcpar.launch.supervisor import supervise
from hpcpar.launch.waiting import wait_for
from hpcpar.results.atomic import replacing
from hpcpar.results.history import History
from hpcpar.results.journal import Journal
from hpcpar.results.progress import Display, report_failure
from hpcpar.results.run_directory import RunDirectory, default_path


def submit(job: Job, out: Path | None, wait: bool, check: bool, display: Display) -> bool:
    """Queue the job, or run it here if its site is this machine. Returns False if it is known to have failed."""
    RunDirectory.require_free(out)
    get_ready(job, check, display)
    run = job.prepare(out)
    try:
        return start(job, run, wait, display, queue(job, run, display))
    except slurm.RefusedError:
        run.discard()
        raise


def queue(job: Job, run: RunDirectory, display: Display) -> tuple[list[str], Journal, History]:
    """Hand a prepared run to Slurm, unless it is to run here. Returns the jobs, and the run as it was before them."""
    journal, history, job_ids = Journal(run.journal), History(), list[str]()
    history.apply(journal.read_new())
    for _ in range(0 if job.site.is_local else job.submissions):
        try:
            job_ids.append(slurm.submit(run, job.site))
        except InputError as error:
            if not job_ids:
                raise
            display.say(f"The chain ends after {len(job_ids)} of {job.submissions} jobs. {error}")
            break
        with replacing(run.job_id) as temporary:
            temporary.write_text("".join(f"{job_id}\n" for job_id in job_ids))
    return job_ids, journal, history


def start(
    job: Job, run: RunDirectory, wait: bool, display: Display, queued: tuple[list[str], Journal, History]
) -> bool:
    job_ids, journal, history = queued
    if job.site.is_local:
        display.say(f"Running {job.experiment.name} on this machine.\nRun directory: {run.path}")
        return _conclude(supervise(run, display), run, display)
    chain = f", and {', '.join(job_ids[1:])} to go on after it" * (len(job_ids) > 1)
    display.say(f"Submitted job {job_ids[0]}: {_describe(job)}{chain}.\nRun directory: {run.path}")
    if not wait:
        display.say(f"Follow it with: tail -F {shlex.quote(str(run.job_log))}")
        return True
    try:
        return _conclude(wait_for(run, job_ids, display, journal, history), run, display)
    except KeyboardInterrupt:
        display.say(f"The job goes on. To end it: scancel {' '.join(job_ids)}")
        raise


def rehearse(job: Job, out: Path | None, check: bool, display: Display) -> bool:
    """Show the script, then run a few steps here. Nothing is submitted, and nothing is left behind."""
    display.say(job.script(RunDirectory(out or default_path(job.experiment.name))))
    with job.document.locating():
        fetch_missing(job.experiment.data, display.say)
        size = preflight.check(job, display.say, shrink=True)["size"] if check else None
        small, cuts = dry_run.shrink(job, size)
        get_ready(small, False, display)
    display.say(f"Dry run: nothing is submitted. Running up to {dry_run.STEPS} steps on this machine's CPU with gloo.")
    history = dry_run.run(small, cuts, display)
    display.summarize(history, None)
    if history.state != "completed":
        print(f"{history.attributes['error'].rstrip()}\nThe dry run failed.", file=sys.stderr)
        return False
    display.say("The dry run passed.")
    return True


def render(job: Job, out: Path | None, display: Display) -> str:
    """Prepare a run directory, and return the script that runs it."""
    RunDirectory.require_free(out)
    with job.document.locating():
        fetch_missing(job.experiment.data, display.say)
    run = job.prepare(out)
    times = f" {job.submissions} times, for a chain," * (job.submissions > 1)
    display.say(f"Prepared {_describe(job)}. Submit it{times} with: sbatch {shlex.quote(str(run.script))}")
    return job.script(run)


def get_ready(job: Job, check: bool, display: Display) -> None:
    if not job.site.is_local and not slurm_is_here():
        message = "There is no sbatch on this machine. Submit from the cluster's login node, or pass --local."
        raise InputError(message, place=f"site {job.site.name}")
    with job.document.locating():
        if job.site.is_local and job.experiment.parallel.needs_mpi:
            find_mpirun(job.site)
        fetch_missing(job.experiment.data, display.say)
        if check:
            warnings = preflight.check(job, display.say)["warnings"]
            for warning in [] if job.site.is_local else warnings:  # a job repeats them when it starts
                display.say(f"Warning: {warning}")


def _conclude(history: History, run: RunDirectory, display: Display) -> bool:
    display.summarize(history, run)
    report_failure(history, run, sys.stderr)
    return history.state == "completed"


def _describe(job: Job) -> str:
    placement = job.placement
    ranks, nodes = placement.ranks, placement.nodes
    gpus = 0 if placement.local else placement.gpus_per_node * nodes
    counts = [f"{n or 'no'} {noun}{'s' * (n != 1)}" for n, noun in ((ranks, "rank"), (nodes, "node"), (gpus, "GPU"))]
    return f"{counts[0]} on {counts[1]} with {counts[2]}, site {job.site.name}"
