"""The harness's end of a contender's gates: it wakes the ranks for a turn, and times it.

Between turns all its processes are suspended. Ranks that only waited at their gates would still take a few percent of a
core for gloo's polling, and a supervisor or a loader's workers could do their work in somebody else's turn.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import psutil

ROOT = Path(__file__).resolve().parents[2]

_PATIENCE = 900.0  # seconds for a turn, or for starting, in which DeepSpeed may compile
_TUNING = ("THP_MEM_ALLOC_ENABLE", "MALLOC_", "PYTHONDONTWRITEBYTECODE")


class ContenderError(Exception):
    """It cannot be measured, and this says why."""


def environment(**more: str) -> dict[str, str]:
    """One thread, this checkout's code, and none of the shell's tuning, which would reach peers meant to lack it."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_TUNING)}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**kept, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONPATH": path, **more}


def last_words(text: str) -> str:
    lines = [line.strip() for line in text.splitlines() if any(map(str.isalpha, line))]
    last = next((line for line in reversed(lines) if "Error:" in line), lines[-1] if lines else "")
    return last.strip("│ ")[:300]


class Processes:
    def __init__(self, address: Path, ranks: int, log: Path, suspends: bool) -> None:
        self.reports: list[dict[str, Any]] = []  # each rank's latest
        self._ranks, self._log, self._suspends = ranks, log, suspends
        self._started: list[subprocess.Popen[bytes]] = []
        self._family: list[psutil.Process] = []
        self._gates: list[IO[bytes]] = []
        self._server = socket.create_server(str(address), family=socket.AF_UNIX)

    def start(self, command: Iterable[object], variables: dict[str, str]) -> None:
        with self._log.open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._started.append(subprocess.Popen(list(map(str, command)), cwd=ROOT, env=variables, **streams))

    def wait_until_ready(self) -> None:
        while len(self._gates) < self._ranks:
            self._wait_for(self._server)
            with self._server.accept()[0] as connection:
                self._gates.append(connection.makefile("rwb", buffering=0))
        self._collect()

    def turn(self) -> float:
        self._wake()
        self._collect()
        return max(report["ended"] for report in self.reports) - min(report["started"] for report in self.reports)

    def run_to_the_end(self) -> None:
        self._wake()
        for process in self._started:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_PATIENCE)
            if process.returncode != 0:
                raise self._failure()

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                total += sum(process.cpu_times()[:2])
        return total

    def close(self) -> None:
        for process in self._find_family():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for each in (self._server, *self._gates):
            each.close()
        for started in self._started:
            started.wait()

    def _find_family(self) -> list[psutil.Process]:
        family = []
        for started in self._started:
            if started.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family += [parent := psutil.Process(started.pid), *parent.children(recursive=True)]
        return family

    def _signal(self, number: int) -> None:
        for process in self._family if self._suspends else ():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def _wake(self) -> None:
        self._signal(signal.SIGCONT)
        for gate in self._gates:
            with contextlib.suppress(OSError):  # reading tells what became of it
                gate.write(b"\n")

    def _collect(self) -> None:
        self.reports = []
        for gate in self._gates:
            self._wait_for(gate)
            try:
                self.reports.append(json.loads(gate.readline()))
            except (OSError, ValueError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._started[0].wait(5)  # for it to say why
                raise self._failure() from None
        self._family = self._find_family()
        self._signal(signal.SIGSTOP)

    def _wait_for(self, source: Any) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not select.select([source], [], [], 1)[0]:
            if any(process.poll() is not None for process in self._started):
                raise self._failure()
            if time.monotonic() > deadline:
                raise ContenderError(f"gave no sign for {_PATIENCE:.0f} s")

    def _failure(self) -> ContenderError:
        return ContenderError(f"failed: {last_words(self._log.read_text(errors='replace'))}")
