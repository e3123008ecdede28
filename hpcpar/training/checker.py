"""The program behind `launch.preflight`: `python -m hpcpar.training.checker EXPERIMENT ANSWER [--shrink]`."""

from __future__ import annotations

import json
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hpcpar.config.errors import InputError
from hpcpar.config.experiment import read_experiment
from hpcpar.runtime.leaving import leave
from hpcpar.runtime.startup import importing_torch


def main(question: str, answer: str, *flags: str) -> None:
    del sys.argv[1:]  # the user's modules may parse it
    with importing_torch():
        from hpcpar.training.check import CrashError, check

    findings: dict[str, Any] = {"problems": [], "size": None}
    try:
        findings |= check(read_experiment(Path(question))[0], "--shrink" in flags)
    except InputError as error:
        findings["problems"] = [asdict(problem) for problem in error.problems]
    except CrashError as error:
        findings["crash"] = {"key": str(error), "traceback": "".join(traceback.format_exception(error.__cause__))}
    Path(answer).write_text(json.dumps(findings))
    leave(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
