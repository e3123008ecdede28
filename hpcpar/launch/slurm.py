"""Hands a script to Slurm, and asks Slurm about the job."""

from __future__ import annotations

import contextlib
import io
import os
import re
import subprocess
import tempfile
from pathlib import Path

from hpcpar.config.errors import InputError
from hpcpar.config.site import Site
from hpcpar.results.run_directory import RunDirectory

FORGOTTEN = "UNKNOWN"  # as a job is some minutes after it ends
ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
_DEFAULTS = ("account", "partition", "qos", "reservation")  # options that users set once, in their shell


def submit(run: RunDirectory, site: Site) -> str:
    """Submit the run's script through submitit, and return the job id."""
    import submitit  # slow to import, and `render` does without it

    script = run.script.read_text(encoding="utf-8")

    class ScriptExecutor(submitit.SlurmExecutor):
        """Submits our script in place of submitit's own, whose pickles and signal handling suit one process only."""

        def _make_submission_file_text(self, command: str, uid: str) -> str:
            return script

        def _make_submission_command(self, submission_file_path: Path) -> list[str]:
            return ["sbatch", str(run.script)]

    # `clean_env` hides the job that we may be inside of, and the SBATCH_ variables that would override the script.
    # It also hides how to reach Slurm, and defaults that the script leaves open.
    needed = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT"]
    needed += [f"SBATCH_{option.upper()}" for option in _DEFAULTS if f"#SBATCH --{option}=" not in script]
    kept = {name: os.environ[name] for name in needed if name in os.environ}
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            submitit.helpers.clean_env(),
            contextlib.redirect_stderr(io.StringIO()),  # submitit prints the refusal that it also raises
        ):
            os.environ.update(kept)
            job_id = ScriptExecutor(folder)._submit_command("").job_id
    except submitit.core.utils.FailedJobError as error:
        if "timed out" in str(error):  # Slurm may have taken the job all the same, and the job needs its directory
            raise InputError(f"{error}\nLook in squeue before you submit again.", place=str(run.script)) from None
        run.discard()
        advice = "Check the site file and the experiment's resources; --dry-run shows the script."
        raise InputError(f"Slurm refused the job:\n{error}\n{advice}", place=f"site {site.name}") from None
    run.job_id.write_text(f"{job_id}\n")
    return job_id


def job_state(job_id: str) -> str | None:
    """Slurm's word for a job's state, FORGOTTEN if it knows no such job, or None if it does not answer.

    This needs no accounting, which not every cluster has.
    """
    answer = _ask("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}")
    if answer is None or (answer.returncode and "Invalid job id" not in answer.stderr):
        return None
    return answer.stdout.strip() or FORGOTTEN


def why_terminated(job_id: str) -> str:
    """Why Slurm sent SIGTERM to the job that we are in: `time limit`, `preempted`, `requeued` or `cancelled`.

    The job's state is COMPLETING in each case, so the reason has to be read from other fields.
    """
    answer = _ask("scontrol", "--oneliner", "show", "job", job_id, timeout=2)
    fields = dict(reversed(re.findall(r"(\w+)=(\S*)", answer.stdout))) if answer else {}
    if fields.get("Reason") == "TimeLimit":
        return "time limit"
    if fields.get("StartTime", "") <= fields.get("PreemptTime", "None") != "None":  # not in an earlier attempt
        return "preempted"
    if int(fields.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return "requeued"
    return "cancelled" if fields.get("JobState") in ("COMPLETING", "CANCELLED") else "SIGTERM"


def _ask(*command: str, timeout: float = 60) -> subprocess.CompletedProcess[str] | None:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SLURM_TIME_"))}
    try:
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout, env=environment
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
