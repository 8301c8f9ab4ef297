"""Roles: whose sequences are whose, what each is paid, and what reads that afterwards."""

import asyncio
import json
import shutil
from contextlib import nullcontext

import pyarrow.parquet
import pytest

from rollgym import Engine, InputError, Limits, Reward, Run, ScriptPolicy, Trajectory
from rollgym.analysis.difficulty import pass_rates
from rollgym.rollout.gateway import conversation
from rollgym.rollout.transcripts import transcript_of
from tests.support import read_run
from tests.support.agents import ASK, QUESTION, Refused, causes, chat, env_of, play, post

MORE = {"role": "user", "content": "Go on."}


async def say(endpoint, *messages, **fields):
    return await chat(endpoint, list(messages or [ASK]), tools=[], **fields)


def game(rewards):
    """Both sides get the same prompts, and white answers twice. A greeting comes first."""

    async def agent(endpoint):
        white, black = endpoint.role("white"), endpoint.role("black")
        await say(endpoint.role("greeter", trained=False), {"role": "user", "content": "Hello?"})
        first = await say(white)
        await say(white, model=black.model)
        await say(endpoint, ASK, first, MORE, model="white")
        return rewards() if callable(rewards) else rewards

    return agent


async def test_each_role_has_its_own_sequences_and_reward():
    rewards = {"white": Reward(1, {"moves": 2}, notes={"why": "mate"}), "black": -0.5, "greeter": 9}
    episode, _ = await play(
        game(rewards), ["Yes."], limits=Limits(turns=3), attributes={"forfeit_reward": -1}
    )
    turns = [
        (one.role, sum(s.origin == "policy" for s in one.segments), any(one.loss_mask))
        for one in episode.sequences
    ]
    assert turns == [("white", 2, True), ("black", 1, True), ("greeter", 1, False)]
    assert (episode.status, episode.reward, episode.role_rewards) == (
        "completed",
        0.25,
        {"white": 1, "black": -0.5},
    )
    assert [action.role for action in episode.actions] == ["white", "black", "white"]
    assert [episode.metrics[name] for name in ("white/moves", "black/reward", "greeter/reward")] == [
        2,
        -0.5,
        9,
    ]
    assert episode.notes == {"white/why": "mate"} and causes(episode) == [None, None]
    assert episode.sampled_tokens == sum(sum(one.loss_mask) for one in episode.sequences)
    assert "Hello?" not in transcript_of(episode).response


async def test_one_reward_is_for_every_role():
    episode, _ = await play(game(0.5), ["Yes."])
    assert (episode.role_rewards, episode.reward_of("black")) == ({}, 0.5)


@pytest.mark.parametrize(
    ("rewards", "words"),
    [
        ({"white": 1}, "no reward for the role 'black'"),
        ({"white": 1, "black": 0, "whte": 1}, "'whte', but the roles are"),
        ({"white": 1, "black": None}, "not a finite number"),
        ({}, "no reward for the role"),
    ],
)
async def test_rewards_that_do_not_fit_the_roles_are_refused(rewards, words):
    with pytest.raises(InputError, match=words):
        await play(game(rewards), ["Yes."])


async def test_a_role_is_named_by_text_and_is_either_trained_or_not():
    async def agent(endpoint):
        assert endpoint.role("a", trained=False) == endpoint.role("a", trained=False)
        for name, words in (("a", "untrained already"), (0, "a text"), ("", "a text"), ("a\n", "a text")):
            with pytest.raises(InputError, match=words):
                endpoint.role(name)
        with pytest.raises(Refused, match="401"):
            await say(type(endpoint)(endpoint.url, endpoint.key[:-1] + "x"))
        await say(endpoint.role("a", trained=False), model="policy")
        await say(endpoint, {"role": "user", "content": endpoint.role("b").key})

    episode, _ = await play(agent, ["Yes."])
    assert [one.role for one in episode.sequences] == ["policy", "a"] and "rg-" not in episode.to_json()


async def test_an_untrained_role_uses_none_of_the_limits_but_does_come_to_an_end(monkeypatch):
    async def agent(endpoint):
        other = endpoint.role("other", trained=False)
        for _ in range(5):
            assert (await say(other, {"role": "user", "content": "long " * 50}))["content"] == "Yes."
        await say(endpoint)
        if ask_again:
            with pytest.raises(Refused, match="limit on turns"):
                await say(other)

    monkeypatch.setattr(conversation, "MOST_UNTRAINED_REQUESTS", 5)
    for ask_again in (False, True):
        episode, _ = await play(agent, ["Yes."], limits=Limits(turns=1, tokens=5, prompt_tokens=40))
        assert episode.status == ("truncated" if ask_again else "completed") and episode.response_tokens == 5


@pytest.mark.parametrize(("reward", "status"), [(1, "failed"), ({"policy": 1}, "completed")])
async def test_an_episode_of_untrained_turns_alone_needs_a_reward_by_role(reward, status):
    async def agent(endpoint):
        await say(endpoint.role("opponent", trained=False))
        return reward

    episode, _ = await play(agent, ["Yes."], shape=lambda episode: episode.reward)
    assert episode.status == status and not episode.trained_sequences


async def test_a_loser_cannot_gain_by_running_into_a_limit():
    rewards = {"white": 1, "black": -1}
    async with Engine(ScriptPolicy(["Yes."] * 3), env_of(game(rewards))) as engine:
        await engine.run(QUESTION)
        with pytest.raises(InputError, match="forfeit_reward"):
            await engine.run(QUESTION, limits=Limits(turns=2))


async def test_a_scorer_and_a_shape_get_each_role_by_itself():
    def by_turns(episode):
        return episode.reward + 10 * len(episode.actions) + 100 * len(episode.sequences)

    def scorer(transcript):
        return len(transcript.steps)

    settings = {"shape": by_turns, "scorer": scorer, "scorer_weight": 0.5}
    episode, _ = await play(game({"white": 4, "black": 0}), ["Yes."], **settings)
    assert (episode.role_rewards, episode.reward) == ({"white": 123, "black": 110.5}, 116.75)
    assert [episode.metrics[name] for name in ("white/reward", "white/env_reward", "env_reward")] == [
        123,
        4,
        2,
    ]
    assert episode.role_parts["black"].unshaped == 0.5 and episode.reward_parts.unshaped == 1.75


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Five groups of two games, in which each side wins one."""
    results = iter([{"white": 1, "black": 0}, {"white": 0, "black": 1}] * 5)
    engine = Engine(ScriptPolicy(["Yes."] * 3), env_of(game(results.__next__)), concurrency=1)
    rows = [{"question": f"Game {n}.", "answer": "-"} for n in range(5)]
    return asyncio.run(Run.play(engine, rows, tmp_path_factory.mktemp("games") / "run", n=2)).folder


@pytest.fixture
def run(played, tmp_path):
    return shutil.copytree(played, tmp_path / "run")


def test_export_gives_each_trained_sequence_its_role_and_reward(run, cli, tmp_path):
    assert cli("export", run, "--out", tmp_path / "all.parquet")[1].startswith("wrote 10 episodes")
    rows = pyarrow.parquet.read_table(tmp_path / "all.parquet").to_pylist()
    assert [(row["role"], row["reward"]) for row in rows[:4]] == [
        ("white", 1),
        ("black", 0),
        ("white", 0),
        ("black", 1),
    ]
    cli(
        "export",
        run,
        "--as",
        "messages",
        "--min-reward",
        1,
        "--max-per-task",
        1,
        "--out",
        tmp_path / "won.jsonl",
    )
    won = list(map(json.loads, (tmp_path / "won.jsonl").read_text().splitlines()))
    assert [(row["role"], row["sample"], len(row["messages"])) for row in won] == [
        ("white", 0, 4),
        ("black", 1, 2),
    ] * 5


def test_the_report_shows_each_role_and_takes_no_zero_sum_group_for_flat(run, cli, monkeypatch):
    monkeypatch.chdir(run.parent)
    status, out, _ = cli("report", "run", "--metric", "reward")
    assert not status and "as white" in out and "no gradient" not in out


def test_the_audit_finds_an_untrained_role_in_the_loss_and_a_role_without_a_reward(run, cli):
    assert not cli("audit", run)[0]
    line = read_run(run)[0]
    line["later_sequences"][0]["trained"] = False
    with pytest.raises(InputError, match=r"sequence 2 of 3 \(role black\), the role 'black' is not trained"):
        Trajectory.from_json(json.dumps(line))
    line = read_run(run)[0]
    del line["role_rewards"]["black"]
    with pytest.raises(InputError, match="'black' is trained, yet has no reward"):
        Trajectory.from_json(json.dumps(line))


def test_the_signal_and_the_pass_rates_go_by_role(run, cli):
    assert (
        "0% of 10 groups give no gradient" in cli("signal", run)[1] and "pass@1" not in cli("report", run)[1]
    )
    assert set(pass_rates(Run(run).trajectories(), 1).values()) == {0.5}


async def test_a_forfeit_counts_in_each_roles_mean():
    settings = {"limits": Limits(turns=2), "shape": lambda episode: 2 * episode.reward}
    episode, _ = await play(
        game({"white": 1, "black": 1}), ["Yes."], attributes={"forfeit_reward": -1}, **settings
    )
    assert [episode.metrics[name] for name in ("white/reward", "black/reward", "black/env_reward")] == [
        -2,
        -2,
        -1,
    ]


@pytest.mark.parametrize("gives_up", [False, True])
async def test_an_untrained_request_over_the_context_truncates_only_an_agent_that_gives_up(gives_up):
    async def agent(endpoint):
        await say(endpoint)
        with nullcontext() if gives_up else pytest.raises(Refused, match="limit on context"):
            await say(endpoint.role("title", trained=False), {"role": "user", "content": "long " * 99})

    episode, _ = await play(agent, ["Yes."], limits=Limits(context=50))
    assert (episode.reason, episode.reward) == (("context", 0) if gives_up else (None, 1))


async def test_a_scorer_reads_what_each_role_was_asked():
    async def agent(endpoint):
        riddle = await say(endpoint.role("setter"))
        await say(endpoint.role("solver"), {"role": "user", "content": riddle["content"]})
        return {"setter": 0, "solver": 1}

    read = []
    await play(
        agent, ["What flies?", "Time."], scorer=lambda one: read.append((one.question, one.response)) or 0
    )
    assert read == [(ASK["content"], "What flies?"), ("What flies?", "Time.")]


async def test_a_side_request_is_known_by_how_it_begins():
    async def agent(endpoint):
        endpoint.role("summary", trained=False, opening="Sum up")
        await post(endpoint, {"input": "Please say 'hello, world'"}, "responses")
        await say(endpoint, {"role": "system", "content": "Sum up the work."}, ASK)
        await say(endpoint, ASK, {"role": "user", "content": "Sum up"})

    episode, _ = await play(agent, ["Yes."], limits=Limits(turns=1))
    assert [(one.role, one.trained) for one in episode.sequences] == [
        ("policy", True),
        ("side", False),
        ("summary", False),
    ]
