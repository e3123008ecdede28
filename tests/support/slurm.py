"""Asking the private Slurm about jobs."""

import re
import subprocess

from support.commands import wait_until


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def ending(job):
    """Wait for a job, and return its state and exit code."""
    wait_until(
        lambda: slurm("squeue", "-h", "-t", "all", "-j", job, "-o", "%T") not in ("PENDING", "RUNNING", "COMPLETING")
    )
    return re.search(r"JobState=(\S+).* ExitCode=(\S+)", slurm("scontrol", "-o", "show", "job", job)).groups()


def job_of(run):
    return (run / "job.id").read_text().split()[0]
