"""Finds on the login node the mistakes that only torch can see. It asks a process of its own, `training.checker`."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hpcpar.config.errors import InputError, Problem
from hpcpar.launch.job import Job
from hpcpar.results.run_directory import tail

_WAY_OUT = "If this works only on the nodes, pass --no-check."


def require_sound(jobs: Sequence[Job], say: Callable[[str], None], code: Path | None = None) -> list[str]:
    """Raise what is wrong with a job or a sweep's points, and return warnings. `code` is a snapshot to import from."""
    say("Checking the model, the data and the layout.")
    warnings = []
    for job in {job.experiment.changed({"seed": 0, "optimizer.lr": None}).to_yaml(): job for job in jobs}.values():
        with job.document.locating():
            warnings += check(job, lambda _: None, code=code)["warnings"]
    return list(dict.fromkeys(warnings))


def check(job: Job, say: Callable[[str], None], shrink: bool = False, code: Path | None = None) -> dict[str, Any]:
    """Build the data, model, loss, optimiser and layout. With `shrink`, also find a small `size` that they accept."""
    say("Checking the model, the data and the layout.")
    with tempfile.TemporaryDirectory(prefix="hpcpar-check-") as name:
        question, answer, log = (Path(name, file) for file in ("experiment.yaml", "answer.json", "check.log"))
        question.write_text(job.experiment.to_yaml(), encoding="utf-8")
        command = [sys.executable, "-m", "hpcpar.training.checker", str(question), str(answer), *["--shrink"] * shrink]
        with log.open("wb") as output:
            environment = {"OMP_NUM_THREADS": "2", **os.environ, **job.site.portable_env}  # a login node is shared
            environment |= {"HPCPAR_CODE": str(code)} if code else {}
            subprocess.run(command, cwd=name, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        if not answer.exists():
            raise InputError(f"The check before submission crashed.{tail(log)}\n{_WAY_OUT}")
        findings: dict[str, Any] = json.loads(answer.read_text())
    if crash := findings.get("crash"):
        raise InputError(f"Building this failed. {_WAY_OUT}\n{crash['traceback'].rstrip()}", crash["key"])
    if findings["problems"]:
        raise InputError.of(Problem(**problem) for problem in findings["problems"])
    return findings
