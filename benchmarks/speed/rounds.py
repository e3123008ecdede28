"""Runs one row: all contenders start, each warms up, and then they take turns in rotating order."""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.speed.case import write_cifar
from benchmarks.speed.contenders import Contender, Setting, contender
from benchmarks.speed.machine import Machine
from benchmarks.speed.processes import ContenderError
from benchmarks.speed.rows import Row
from benchmarks.speed.verdicts import Measured


def measure(row: Row, machine: Machine, logs: Path, show_pids: bool) -> dict[str, Measured]:
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    with tempfile.TemporaryDirectory(prefix="bench") as folder:
        if row.case.data == "cifar":
            write_cifar(Path(folder), row.case.samples)
        setting = Setting(row.case, machine, Path(folder), logs, show_pids)
        field = _Field([contender(name, entry, setting) for name, entry in row.contenders.items()])
        try:
            field.warm_up(show_pids)
            field.take_turns(row.case.rounds)
            field.finish()
        finally:
            for each in list(field.running):
                field.retire(each)
    return field.results


class _Field:
    def __init__(self, contenders: list[Contender]) -> None:
        self.running = contenders
        self.results = {each.name: Measured() for each in contenders}

    def warm_up(self, show_pids: bool) -> None:
        for each in list(self.running):
            with self._failing(each):
                each.start()
        for each in list(self.running):
            with self._failing(each):
                if each.processes:
                    each.processes.wait_until_ready()
        os.sync()  # or the data would be written to the disk during somebody's turn
        for each in list(self.running):
            with self._failing(each):
                each.turn()
        for each in self.running if show_pids else ():
            if each.processes:
                _say(f"  {each.name}'s ranks: {' '.join(str(rank['pid']) for rank in each.processes.reports)}")

    def take_turns(self, rounds: int) -> None:
        for number in range(rounds):
            first, times = number % max(len(self.running), 1), {}
            for each in self.running[first:] + self.running[:first]:
                with self._failing(each):
                    result, cpu = self.results[each.name], _cpu(each)
                    times[each.name] = each.turn()
                    result.speeds.append(each.work / times[each.name])
                    result.seconds += times[each.name]
                    result.cpu_seconds += _cpu(each) - cpu
            _say(f"  {number + 1}/{rounds}  " + "  ".join(f"{n} {times[n]:.3f} s" for n in self.results if n in times))

    def finish(self) -> None:
        for each in list(self.running):
            with self._failing(each):
                each.finish()
                self.results[each.name].losses, self.results[each.name].setup = each.losses, each.setup

    def retire(self, each: Contender) -> None:
        self.running.remove(each)
        if each.processes:
            each.processes.close()

    @contextmanager
    def _failing(self, each: Contender) -> Iterator[None]:
        """One contender's failure leaves the others to be measured."""
        try:
            yield
        except ContenderError as error:
            self.results[each.name].problem = str(error)
            _say(f"  {each.name} {error}" + f" (see {each.log})" * each.log.exists())
            self.retire(each)


def _cpu(each: Contender) -> float:
    return each.processes.cpu_seconds() if each.processes else 0.0


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
