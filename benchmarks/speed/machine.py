"""The hardware and the versions that a table was measured with."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.speed.processes import ROOT
from hpcpar.runtime.cores import allowed_cores

_PEERS = {"physicsnemo": "nvidia-physicsnemo", "deepspeed": "deepspeed"}
_VERSIONS = "from importlib.metadata import distributions as d; found = {each.name: each.version for each in d()}"
_GPUS = "from torch import cuda; found = [cuda.get_device_name(at) for at in range(cuda.device_count())]"


@dataclass(frozen=True)
class Machine:
    processor: str
    gpus: list[str]
    peers_python: Path
    peers: dict[str, str]  # the version of each that is installed

    @classmethod
    def find(cls, peers_environment: Path, use_gpus: bool) -> Machine:
        python = peers_environment.absolute() / "bin" / "python"
        versions = _ask(python, _VERSIONS) if python.exists() else {}
        has_driver = shutil.which("nvidia-smi") or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd")))
        gpus = _ask(Path(sys.executable), _GPUS) if use_gpus and has_driver else []
        return cls(
            _processor(), gpus, python, {key: versions[name] for key, name in _PEERS.items() if name in versions}
        )

    def __str__(self) -> str:
        gpus = f"{len(self.gpus)} x {self.gpus[0]}" if self.gpus else "no GPU"
        versions = {"Python": platform.python_version(), "PyTorch": metadata.version("torch"), **self.peers}
        return (
            f"{len(allowed_cores())} cores of {self.processor}, {gpus}; fp32, one thread a rank; hpcpar {_commit()}, "
            + ", ".join(f"{name} {version}" for name, version in versions.items())
        )


def _ask(python: Path, program: str) -> list[str] | dict[str, str]:
    return json.loads(subprocess.check_output([python, "-c", f"import json; {program}; print(json.dumps(found))"]))


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return found[1] if found else platform.machine()


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    described = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout if shutil.which("git") else ""
    return described.strip() or metadata.version("hpcpar")
