"""Stored episodes with several sequences, and shaped ones, must open in every later release."""

from pathlib import Path

from rollgym import Limits, Trajectory
from rollgym.policies.tokenizer import Tokenizer
from tests.support.replay import play
from tests.support.restarting import Looking

STORED = Path(__file__).parent / "sequences"


def test_episodes_are_read_with_all_their_sequences(cli):
    episodes = list(map(Trajectory.from_json, (STORED / "trajectories.jsonl").read_text().splitlines()))
    assert [(episode.later_sequences[0].cause, episode.left_out) for episode in episodes] == [
        ("restart", False),
        ("drop_results", False),
        ("summarize", True),
    ]
    assert episodes[1].reward < episodes[1].metrics["env_reward"] == 1
    assert (
        "audit passed: 6 episodes" in cli("audit", STORED / "trajectories.jsonl", "--tokenizer", "bytes")[1]
    )


async def test_an_episode_that_was_aborted_in_its_summary_goes_on():
    saved = Trajectory.from_json((STORED / "aborted.json").read_text())
    turns, limits = (
        [" plain.</summary>", "<answer>Corvane</answer>"],
        Limits(context=1200, when_full="summarize"),
    )
    episode, _ = await play(Tokenizer.load("bytes"), *turns, env=Looking, limits=limits, resume=saved)
    assert episode.reward == 1 and "All is plain." in episode.later_sequences[0].messages[-1].content
