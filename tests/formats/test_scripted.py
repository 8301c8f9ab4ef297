"""Under tags, each built-in gives the ids that release 0.1 gave."""

import json
from pathlib import Path

import pytest

from tests.formats.scripted import CASES, play

RECORDED = [
    json.loads(line) for line in (Path(__file__).parent / "1/scripted.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("case", CASES)
@pytest.mark.real
async def test_scripted_episodes_are_reproduced_id_for_id(case, tmp_path):
    recorded = [episode for episode in RECORDED if episode["case"] == case]
    assert await play(case, len(recorded), tmp_path) == recorded
