"""The results, as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from statistics import median, quantiles

from benchmarks.speed.machine import Machine
from benchmarks.speed.rows import Row
from benchmarks.speed.verdicts import Measured, Verdict


@dataclass(frozen=True)
class Result:
    name: str
    row: Row
    measured: dict[str, Measured]
    verdicts: list[Verdict]
    seconds: float


def markdown(results: list[Result], machine: Machine) -> str:
    return "\n".join(
        [
            f"{machine}.",
            "Each figure is the median of the rounds, with their quartiles. Above 1, hpcpar is the faster.",
            "",
            *_table(["Case", "Compared with", "Ratio of speeds", "Target", ""], _ratios(results)),
            "",
            *_table(
                ["Row", "Contender", "Rounds", "Samples or commands a second", "First losses", "Cores busy", ""],
                _speeds(results),
            ),
        ]
    )


def _ratios(results: list[Result]) -> Iterator[list[str]]:
    for result in results:
        title = result.row.title.format(**asdict(result.row.case))
        for at, verdict in enumerate(result.verdicts):
            comparison = verdict.comparison
            label = comparison.label + f" (`{verdict.against}`)" * bool(verdict.against and comparison.others[1:])
            yield [title * (at == 0), label, _spread(verdict.ratios), str(comparison.target or ""), verdict.outcome]


def _speeds(results: list[Result]) -> Iterator[list[str]]:
    for result in results:
        for at, (name, each) in enumerate(result.measured.items()):
            losses = ", ".join(f"{loss:.6f}" for loss in each.losses)
            cores = f"{each.cpu_seconds / each.seconds:.2f}" if each.cpu_seconds else ""
            rounds, speeds = str(len(each.speeds)), _spread(each.speeds)
            yield [result.name * (at == 0), name, rounds, speeds, losses, cores, each.problem or each.setup]


def _spread(values: Sequence[float]) -> str:
    if not values:
        return ""
    middle = median(values)
    low, _, high = quantiles(values, method="inclusive") if values[1:] else [middle] * 3
    form = ",.0f" if middle >= 100 else ".2f" if middle >= 1 else ".3f"
    return f"{middle:{form}} ({low:{form}} to {high:{form}})"


def _table(heads: list[str], lines: Iterator[list[str]]) -> list[str]:
    rows = [heads, ["---"] * len(heads), *lines]
    return ["| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |" for cells in rows]
