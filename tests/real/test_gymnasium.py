"""FrozenLake with no code of the user's, played by a real model."""

import pytest

from tests.support import SMOL, read_run

pytestmark = pytest.mark.real
# With the game's own rules, a model this small seldom writes the tag.
RULES = (
    "Your whole reply must be <action>1</action> or <action>2</action>. "
    "Write <action>1</action>. Write <action>2</action>."
)


def test_a_real_model_plays_frozen_lake_and_passes_the_audit(cli, tmp_path):
    lake = "gymnasium", "--set", "id=FrozenLake-v1", "--set", f"rules={RULES}", "--limit", 2, "-n", 2
    short = "--max-turns", 3, "--max-turn-tokens", 20, "--temperature", 0.7, "--seed", 0
    assert cli("run", *lake, *short, "--policy", f"hf:{SMOL}", "--out", tmp_path)[0] == 0
    episodes = read_run(tmp_path)
    assert sorted(episode["env_seed"] for episode in episodes) == [0, 0, 1, 1]
    for episode in episodes:
        assert len(episode["turn_rewards"]) == sum(s["origin"] == "policy" for s in episode["segments"])
    assert any(episode["metrics"]["steps"] > 1 for episode in episodes)
    assert cli("audit", tmp_path, "--model", SMOL)[0] == 0
