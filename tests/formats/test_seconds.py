"""A stored run with its phases' seconds and its cached tokens must open in every later release."""

from pathlib import Path

from rollgym import Run

STORED = Path(__file__).parent / "seconds"


def test_the_seconds_and_the_cached_tokens_are_read(cli):
    first, _ = Run(STORED).trajectories()
    assert [first.seconds[name] for name in ("total", "grade", "tools/stock")] == [
        0.399406,
        0.299776,
        0.050988,
    ]
    assert [turn.cached_tokens for turn in first.segments if turn.origin == "policy"] == [0, 130]
    out = cli("report", STORED)[1]
    assert "26.9% of the prompt tokens" in out and "bound by the grader" in out
