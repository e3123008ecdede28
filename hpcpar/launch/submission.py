"""What `submit` and `render` do, from the jobs that were read to the end of the command."""

from __future__ import annotations

import json
import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from hpcpar.config.consistency import idle_settings
from hpcpar.config.errors import InputError
from hpcpar.config.limits import limit_problems
from hpcpar.launch import preflight, queueing, slurm
from hpcpar.launch.arrays import Points, require_allowed, write_arrays
from hpcpar.launch.downloads import fetch_missing
from hpcpar.launch.job import Job, slurm_is_here
from hpcpar.launch.launchers import find_mpirun
from hpcpar.launch.predecessors import Predecessors
from hpcpar.launch.provenance import provenance
from hpcpar.launch.snapshot import Snapshot
from hpcpar.launch.supervisor import supervise
from hpcpar.launch.waiting import wait_for, wait_for_all
from hpcpar.results.history import FINAL_STATES, History
from hpcpar.results.journal import Journal
from hpcpar.results.progress import Display, report_failure
from hpcpar.results.recorder import Recorder
from hpcpar.results.run_directory import RunDirectory
from hpcpar.results.summary import read_summary
from hpcpar.results.sweep_directory import SweepDirectory


@dataclass(frozen=True)
class Options:
    out: Path | None = None
    wait: bool = False
    check: bool = True
    after: Sequence[Path] = ()


class Outcome(NamedTuple):
    path: Path  # of the run or the sweep
    succeeded: bool  # False only if it is known not to have


class Submitted(NamedTuple):
    points: Points
    sweep: SweepDirectory | None
    job_ids: list[str]
    journal: Journal  # the first run's, read into `history` up to the submission
    history: History


def submit(jobs: Sequence[Job], options: Options, display: Display) -> Outcome:
    """Queue a job or a sweep, or run it here if its site is this machine."""
    RunDirectory.require_free(options.out)
    after = Predecessors(options.after, jobs[0].site)
    get_ready(list(map(after.as_checkable, jobs)), options.check, display)
    existed = _exists(options.out)
    points, sweep = _prepare(jobs, options.out, after.attribute, display)
    try:
        submitted = queue(points, sweep, after.dependencies, display)
    except slurm.RefusedError:  # undone, so that the same command can be tried again
        _undo((sweep or points[0][1]).path, existed)
        raise
    return see_to(submitted, options.wait, display)


def render(jobs: Sequence[Job], out: Path | None, display: Display) -> str:
    """Prepare a run or a sweep, and return the script that runs it."""
    RunDirectory.require_free(out)
    _fetch(jobs, display)
    found = (
        replace(problem, place=problem.place or job.document.place_of(problem.key))
        for job in jobs
        for problem in (*idle_settings(job.experiment), *limit_problems(job.experiment, job.site, job.placement))
    )
    for problem in dict.fromkeys(found):
        display.say(f"Warning: {problem}")
    _warn_of_site(jobs, False, display)
    points, sweep = _prepare(jobs, out, "[]", display)
    if sweep:
        arrays = write_arrays(sweep, points, slurm.most_array_tasks())
        display.say(f"Prepared {len(points)} points in {len(arrays)} array{'s' * (len(arrays) > 1)}: {sweep.path}")
        return queueing.by_hand(arrays)
    job, run = points[0]
    times = f" {job.submissions} times, for a chain," * (job.submissions > 1)
    display.say(f"Prepared {queueing.describe(job)}. Submit it{times} with: sbatch {shlex.quote(str(run.script))}")
    return job.script(run)


def get_ready(jobs: Sequence[Job], check: bool, display: Display, code: Path | None = None) -> None:
    site = jobs[0].site
    if not site.is_local and not slurm_is_here():
        message = "There is no sbatch on this machine. Submit from the cluster's login node, or pass --local."
        raise InputError(message, place=f"site {site.name}")
    if site.is_local and any(job.experiment.parallel.needs_mpi for job in jobs):
        find_mpirun(site)
    _fetch(jobs, display)
    for warning in preflight.require_sound(jobs, display.say, code) if check else ():
        display.say(f"Warning: {warning}")
    _warn_of_site(jobs, check, display)


def take_snapshot(jobs: Sequence[Job], display: Display) -> Snapshot:
    with jobs[0].document.locating():
        snapshot = Snapshot([job.experiment for job in jobs])
    for link in snapshot.links:
        display.say(f"Warning: {link} is a link, so it is not saved with the run, but read when the job starts.")
    return snapshot


def queue(points: Points, sweep: SweepDirectory | None, after: list[str], display: Display) -> Submitted:
    """Hand prepared runs to Slurm, unless they are to run here."""
    job, run = points[0]
    submitted = Submitted(points, sweep, [], Journal(run.journal), History())
    submitted.history.apply(submitted.journal.read_new())
    try:
        if job.site.is_local:
            display.say(f"Running {job.experiment.name} on this machine.")
        elif sweep:
            queueing.queue_arrays(write_arrays(sweep, points, slurm.most_array_tasks()), after, display.say)
        else:
            submitted.job_ids.extend(queueing.queue_run(job, run, after, display.say))
    except KeyboardInterrupt:
        display.say(f"What Slurm has taken stays queued. See: hpcpar status {shlex.quote(str((sweep or run).path))}")
        raise
    display.say(f"{'Sweep' if sweep else 'Run'} directory: {(sweep or run).path}")
    return submitted


def see_to(submitted: Submitted, wait: bool, display: Display) -> Outcome:
    """Run it here, or wait for it, or say how to follow it."""
    points, sweep, job_ids, journal, history = submitted
    job, run = points[0]
    shown = shlex.quote(str(path := (sweep or run).path))
    if job.site.is_local:
        return Outcome(
            path, _run_in_turn(points, display) if sweep else _conclude(_run_here(run, display), run, display)
        )
    if not wait:
        display.say(f"Follow it with: hpcpar {'status' if sweep else 'logs'} {shown}")
        return Outcome(path, True)
    try:
        if sweep:
            ended = wait_for_all([run for _, run in points], display.say)
            return Outcome(path, all(status.state == "completed" for status in ended))
        return Outcome(path, _conclude(wait_for(run, job_ids, display, journal, history), run, display))
    except KeyboardInterrupt:
        display.say(f"It goes on. To end it: hpcpar cancel {shown}")
        raise


def _fetch(jobs: Sequence[Job], display: Display) -> None:
    for job in {(job.experiment.data.name, job.experiment.data.root): job for job in jobs}.values():
        with job.document.locating():
            fetch_missing(job.experiment.data, display.say)


def _warn_of_site(jobs: Sequence[Job], checked: bool, display: Display) -> None:
    site = jobs[0].site
    if site.offline and not checked and any(job.experiment.model.args.get("weights") for job in jobs):
        display.say(
            f"Warning: model.args.weights: The nodes of {site.label} cannot download, and only the check fetches "
            "pretrained weights. Unless they are in your cache, run hpcpar check before the job starts."
        )
    for option, _, cluster in (directive.partition("=") for directive in site.directives):
        if option in ("--clusters", "--cluster") and cluster != os.environ.get("SLURM_CLUSTERS"):
            display.say(
                f"Warning: This goes to the cluster {cluster}, where status, cancel and resume find it only after: "
                f"export SLURM_CLUSTERS={shlex.quote(cluster)}"
            )


def _exists(out: Path | None) -> bool:
    return out is not None and os.path.exists(RunDirectory(out).path)


def _undo(folder: Path, existed: bool) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if existed:
        folder.mkdir(exist_ok=True)


def _prepare(
    jobs: Sequence[Job], out: Path | None, after: str, display: Display
) -> tuple[Points, SweepDirectory | None]:
    first, sweep, existed = jobs[0], None, _exists(out)
    groups = {job.experiment.workdir: list[Job]() for job in jobs}
    for job in jobs:
        groups[job.experiment.workdir].append(job)
    snapshots = {workdir: take_snapshot(group, display) for workdir, group in groups.items()}
    origins = {workdir: provenance(workdir) for workdir in groups}
    name, runs = first.experiment.name, first.runs_folder(out)
    if first.point:
        sweep = SweepDirectory.create(name, out, runs, [job.point for job in jobs], first.max_running)
    points: list[tuple[Job, RunDirectory]] = []
    try:
        if shared := sweep is not None and len(groups) == 1:
            snapshots[first.experiment.workdir].save(sweep.code)
        for number, job in enumerate(jobs):
            run = RunDirectory.create(name, sweep.point(number, len(jobs)) if sweep else out, runs)
            points.append((job, run))
            if not shared:
                snapshots[job.experiment.workdir].save(run.code)
            recorder = Recorder(run)
            recorder.describe(**origins[job.experiment.workdir], point=json.dumps(job.point), after=after)
            job.write(run, recorder)
        if sweep:
            with first.document.locating():
                require_allowed(sweep, points)
    except BaseException:  # Ctrl-C too: what there is of a sweep would pass for all of it
        if sweep or points:
            _undo((sweep or points[0][1]).path, existed)
        raise
    return points, sweep


def _run_here(run: RunDirectory, display: Display) -> History:
    return supervise(run, display)


def _run_in_turn(points: Points, display: Display) -> bool:
    """A point that fails does not stop the others. One that is interrupted does."""
    completed = 0
    for job, run in points:
        if read_summary(run)["state"] in FINAL_STATES:  # cancelled while it waited
            continue
        display.say(f"Point {run.path.name}: {', '.join(f'{key}={value}' for key, value in job.point.items())}")
        completed += _conclude(history := _run_here(run, display), run, display)
        if history.state == "interrupted" and history.columns["attempts"]["reason"][-1].startswith("SIG"):
            break
    display.say(f"{completed} of {len(points)} points completed.")
    return completed == len(points)


def _conclude(history: History, run: RunDirectory, display: Display) -> bool:
    display.summarize(history, run)
    report_failure(history, run, sys.stderr)
    return history.state == "completed"
