"""A stored run with roles and a group shape must open in every later release."""

from pathlib import Path

from rollgym import Run

STORED = Path(__file__).parent / "roles"


def test_the_roles_and_the_parts_of_their_rewards_are_read(cli, tmp_path):
    first, second = Run(STORED).trajectories()
    assert [(one.role, one.trained) for one in first.sequences] == [
        ("white", True),
        ("black", True),
        ("greeter", False),
    ]
    assert (first.role_rewards, second.role_rewards) == ({"white": 1, "black": 0}, {"white": 0, "black": 1})
    assert (first.role_parts["white"].before_group, first.notes) == (5, {"ignored": "user"})
    assert "audit passed: 2 episodes" in cli("audit", STORED)[1] and not cli("report", STORED)[0]
    assert "as 4 sequences" in cli("export", STORED, "--out", tmp_path / "rows.jsonl")[1]
