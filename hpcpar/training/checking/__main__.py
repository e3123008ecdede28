"""The program behind `launch.preflight`: `python -m hpcpar.training.checking QUESTIONS ANSWERS`."""

from __future__ import annotations

import gc
import pickle
import sys
from pathlib import Path

from hpcpar.runtime.leaving import leave
from hpcpar.runtime.startup import importing_torch


def main(questions: str, answers: str) -> None:
    del sys.argv[1:]  # the user's modules may parse it
    with importing_torch():
        from hpcpar.training.checking.examining import examine

    findings = []
    for question in pickle.loads(Path(questions).read_bytes()):
        findings.append(examine(question))
        gc.collect()  # or one point's data would count towards the next one's memory
    Path(answers).write_bytes(pickle.dumps(findings))
    leave(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
