"""From the speeds of a row's rounds to ratios, and whether each meets its target."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import median

from benchmarks.speed.rows import Comparison

# For the first two losses. A step amplifies rounding, and a GPU's convolutions round to TF32.
_TOLERANCES = {"cpu": (1e-4, 5e-4), "gpu": (5e-3, 5e-2)}


@dataclass
class Measured:
    speeds: list[float] = field(default_factory=list)  # in each round: samples, or commands, a second
    losses: list[float] = field(default_factory=list)
    setup: str = ""
    problem: str = ""
    seconds: float = 0.0  # of all its timed turns
    cpu_seconds: float = 0.0


@dataclass(frozen=True)
class Verdict:
    comparison: Comparison
    outcome: str  # met, missed, nothing where there is no target, or why it cannot be said
    against: str = ""
    ratios: tuple[float, ...] = ()


def judge(comparison: Comparison, results: dict[str, Measured], on_gpu: bool) -> Verdict:
    """A peer that is missing, or computes something else, might have been the fastest: then no target is met."""
    subject = results[comparison.subject]
    if subject.problem:
        return Verdict(comparison, f"unknown: {comparison.subject} {subject.problem}")
    problems = {name: _problem(results.get(name), subject, on_gpu) for name in comparison.others}
    doubt = "; ".join(f"{name} {problem}" for name, problem in problems.items() if problem)
    if not (timed := [name for name in comparison.others if name in results and not results[name].problem]):
        return Verdict(comparison, f"unknown: {doubt}")
    against = max(timed, key=lambda name: median(results[name].speeds))
    ratios = tuple(ours / theirs for ours, theirs in zip(subject.speeds, results[against].speeds, strict=True))
    outcome = "" if comparison.target is None else "met" if median(ratios) >= comparison.target else "missed"
    return Verdict(comparison, f"unknown: {doubt}" if doubt else outcome, against, ratios)


def _problem(other: Measured | None, subject: Measured, on_gpu: bool) -> str:
    if other is None or other.problem:
        return other.problem if other else "was left out"
    tolerances = _TOLERANCES["gpu" if on_gpu else "cpu"]
    for step, (ours, theirs, tolerance) in enumerate(zip(subject.losses, other.losses, tolerances, strict=False)):
        if not math.isclose(ours, theirs, rel_tol=tolerance):
            return f"has the loss {theirs:.6f} at step {step}, not {ours:.6f}"
    return ""
