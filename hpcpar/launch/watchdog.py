"""Reads the ranks' pulses: whether one hangs, and how long a stop would take."""

from __future__ import annotations

import time
from collections import defaultdict
from datetime import timedelta

from hpcpar.launch.channel import Message

_SILENT, _STUCK = 60.0, 300.0  # the least seconds without a pulse, and without progress, that count as a hang
_SLOWEST = 10  # times the longest step so far
_AWAY = 2.0
_PATIENCE = 3600.0  # for starting up, the first step and saving, whose times nothing foretells


class Watchdog:
    def __init__(self, limit: timedelta | None) -> None:
        self._limit = limit.total_seconds() if limit else None
        self._pulses: dict[int, Message] = {}
        self._heard: dict[int, float] = {}
        self._moved = self._looked = time.monotonic()

    def note(self, rank: int, pulse: Message) -> None:
        now = time.monotonic()
        if pulse["ticks"] != self._pulses.get(rank, {}).get("ticks"):
            self._moved = now
        self._pulses[rank], self._heard[rank] = pulse, now

    def forget(self, rank: int) -> None:
        """It has finished."""
        self._heard.pop(rank, None)

    def seconds_to_pause(self) -> float:
        """For the rank furthest behind to catch up, and then for the longest step or validation so far."""
        pulses = self._pulses.values()
        furthest = max((pulse["place"] for pulse in pulses), default=0)
        return max((pulse["longest"] + (furthest - pulse["place"]) * pulse["pace"] for pulse in pulses), default=0.0)

    def hang(self) -> str | None:
        now, pulses = time.monotonic(), self._pulses.values()
        away, self._looked = now - self._looked, now
        if away > _AWAY:  # on a slow disk, or suspended with the job: that is not the ranks' silence
            self._moved, self._heard = self._moved + away, {rank: heard + away for rank, heard in self._heard.items()}
        if not self._heard:
            return None
        usual = _SLOWEST * max(pulse["longest"] for pulse in pulses)
        quiet = min(self._heard, key=self._heard.__getitem__)
        # While torch or the data loads, a rank's other threads may get no turn for long.
        silent = (self._limit or max(_SILENT, usual)) if self._pulses[quiet]["place"] >= 0 else _PATIENCE
        if self._pulses[quiet]["patient"]:
            silent = min(_SLOWEST * silent, max(silent, _PATIENCE))
        if now - self._heard[quiet] > silent:
            return f"Rank {quiet} has been frozen or out of reach for {silent:.0f} s."
        stuck = max(self._limit or max(_STUCK, usual), _PATIENCE * any(pulse["patient"] for pulse in pulses))
        if now - self._moved > stuck:
            return f"No rank has made progress for {stuck:.0f} s. If that is normal, raise resources.watchdog."
        return None

    def stacks(self) -> str:
        """Where each rank was at its last pulse. Ranks at the same place are listed together, the rarest first."""
        ranks = defaultdict(list)
        for rank, pulse in sorted(self._pulses.items()):
            ranks[tuple(pulse["stack"])].append(str(rank))
        return "\n".join(
            "\n    ".join([f"Rank {', '.join(ranks[stack])}:", *stack])
            for stack in sorted(ranks, key=lambda s: len(ranks[s]))
        )
