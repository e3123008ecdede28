"""The one process that every way in starts: submitit, plain sbatch and `--local`.

It imports no torch. It starts the ranks, owns the signals, and is the only writer of the run's metrics and state.
"""

from __future__ import annotations

import dataclasses
import json
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hpcpar.config.errors import InputError
from hpcpar.config.layout import Layout
from hpcpar.launch import slurm
from hpcpar.launch.attempt import Attempt
from hpcpar.launch.channel import Channel
from hpcpar.launch.failures import explain
from hpcpar.launch.job import Job
from hpcpar.launch.launchers import Ranks
from hpcpar.results.history import FINAL_STATES, History
from hpcpar.results.progress import Display, report_failure
from hpcpar.results.recorder import Recorder
from hpcpar.results.run_directory import RunDirectory


def supervise(run: RunDirectory, display: Display, slurm_job_id: str = "", task: str = "train") -> History:
    """Run a prepared directory to its end. The ranks' `task` is `train` or `verify`."""
    recorder = Recorder(run)
    if recorder.history.state in FINAL_STATES or not run.claim(slurm_job_id or f"{socket.gethostname()}-{os.getpid()}"):
        message = "Another job has already run here, and a run is never overwritten. Submit the experiment anew."
        raise InputError(message, place=str(run.path))
    # Leaving the stack hangs up on the ranks and waits for them. The end is recorded first: SIGKILL may be near.
    with _caught_signals() as signals, ExitStack() as stack:
        try:
            attempt = _start(run, recorder, slurm_job_id, task, stack)
            while not signals and attempt.advance():
                recorder.publish_if_due()
                display.update(recorder.history)
        except Exception as error:
            recorder.end("failed", "failed", str(error) if isinstance(error, InputError) else traceback.format_exc())
            return recorder.history
        if attempt.completed:
            recorder.end("completed", "completed")
        elif signals:
            by_slurm = slurm_job_id and signals[0] == signal.SIGTERM
            reason = slurm.why_terminated(slurm_job_id) if by_slurm else signals[0].name
            recorder.end("cancelled" if reason == "cancelled" else "interrupted", reason, f"Stopped: {reason}.")
        elif slurm_job_id and slurm.why_terminated(slurm_job_id) == "preempted":
            # With a grace time, Slurm signals only the ranks at first. Leaving now would count as failing, and the job
            # would not be requeued; so wait for our own signal, which ends the grace time.
            recorder.end("interrupted", "preempted", "Stopped: preempted.")
            while not signals:
                time.sleep(0.2)
        else:
            recorder.end("failed", "failed", explain(attempt.failures, run))
    return recorder.history


def _start(run: RunDirectory, recorder: Recorder, slurm_job_id: str, task: str, stack: ExitStack) -> Attempt:
    job = Job.read(run.experiment, run.site)
    placement, parallel = job.placement, job.experiment.parallel
    recorder.start_attempt(slurm_job_id, placement.ranks)
    channel = Channel(placement.nodes)
    # A file that only its owner can read: arguments are visible to every user, and not every launcher passes variables.
    with tempfile.NamedTemporaryFile("w", dir=run.path, prefix=".contact-", delete=False) as contact:
        stack.callback(Path(contact.name).unlink, missing_ok=True)
        orders = {
            "task": task,
            "placement": dataclasses.asdict(placement),
            "plan": recorder.history.attributes.get("plan"),
        }
        json.dump({**channel.contact, **orders}, contact)
    program = [sys.executable, "-m", "hpcpar.training.rank", contact.name]
    ranks = Ranks(job.site, placement, parallel.needs_mpi, program, run.launcher_log)
    stack.callback(ranks.end)
    stack.callback(channel.close)
    return Attempt(Layout.of(parallel), channel, ranks, recorder)


@contextmanager
def _caught_signals() -> Iterator[list[signal.Signals]]:
    """Note the signals that ask us to stop, in place of dying from them. One that is ignored, as by nohup, stays so."""
    caught: list[signal.Signals] = []
    before = {
        number: signal.signal(number, lambda received, _: caught.append(signal.Signals(received)))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def main() -> int:
    run, display = RunDirectory(Path(sys.argv[1])), Display(sys.stdout)
    try:
        history = supervise(run, display, os.environ.get("SLURM_JOB_ID", ""))
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    display.summarize(history, run)
    report_failure(history, run, sys.stderr)
    return int(history.state != "completed")


if __name__ == "__main__":
    sys.exit(main())
