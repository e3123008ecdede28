"""`make bench` never shows a win that it did not measure."""

from pathlib import Path

import pytest


@pytest.fixture
def judged(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)
    from benchmarks.speed.rows import Comparison
    from benchmarks.speed.verdicts import Measured, judge

    def judged(**peers):
        results = {"hpcpar": Measured([4, 8, 2], [2.5, 2.4]), **{name: Measured(**peers[name]) for name in peers}}
        return judge(Comparison("two peers", ("slow", "fast"), target=1.25), results, on_gpu=False)

    return judged


SLOW = {"speeds": [1, 2, 1], "losses": [2.5, 2.4]}


@pytest.mark.parametrize(
    ("speeds", "ratios", "outcome"), [([2, 4, 2], (2, 2, 1), "met"), ([4, 4, 2], (1, 2, 1), "missed")]
)
def test_the_faster_peer_is_compared_within_each_round(judged, speeds, ratios, outcome):
    verdict = judged(slow=SLOW, fast={**SLOW, "speeds": speeds})
    assert (verdict.against, verdict.ratios, verdict.outcome) == ("fast", ratios, outcome)


@pytest.mark.parametrize(
    ("fast", "reason"),
    [
        ({}, "was left out"),
        ({"fast": {"problem": "is not installed"}}, "is not installed"),
        ({"fast": {**SLOW, "losses": [2.5, 2.5]}}, "has the loss 2.500000 at step 1, not 2.400000"),
    ],
)
def test_no_target_is_met_while_a_peer_is_in_doubt(judged, fast, reason):
    assert judged(slow=SLOW, **fast).outcome == f"unknown: fast {reason}"
