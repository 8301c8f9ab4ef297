import asyncio
import random
import threading
from typing import ClassVar

import gymnasium
import pytest
from gymnasium import spaces

from rollgym import Engine, InputError, Limits, Trajectory, check_env, make_env
from rollgym.envs.episode.written import play_response
from rollgym.envs.gymnasium.actions import NumberedActions
from rollgym.envs.gymnasium.game import colours_as_words
from rollgym.policies.tokenizer import Tokenizer
from tests.support import read_run, write_rows
from tests.support.replay import Abort, Replay, play

BYTES = Tokenizer.load("bytes")
TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
FIRM_LAKE = {"id": "FrozenLake-v1", "kwargs": {"is_slippery": False}}


class Door(gymnasium.Env):
    """The password is open. This docstring is not for the model."""

    observation_space, action_space = spaces.Text(40), spaces.Text(8)
    made: ClassVar[list["Door"]] = []
    waiting, release = threading.Event(), threading.Event()

    def __init__(self, drifting=False):
        self.calls, self.threads, self.drifting = [], {threading.get_ident()}, drifting
        self.made.append(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return "Knock", {}

    def step(self, action):
        self.threads.add(threading.get_ident())
        if action == "wait":
            self.waiting.set()
            assert self.release.wait(30)
        if action == "break":
            raise RuntimeError("the hinge broke")
        self.calls.append(action)
        return (
            f"Shut{len(self.made) if self.drifting else ''}",
            float(action == "open"),
            action == "open",
            False,
            {},
        )

    def close(self):
        self.threads.add(threading.get_ident())
        self.calls.append("close")


class Dial(Door):
    action_space = spaces.Box(0, 1)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for kind in (Door, Dial, Toll):
        name = f"{kind.__name__}-v0"
        spec = gymnasium.envs.registration.EnvSpec(name, kind, disable_env_checker=True)
        monkeypatch.setitem(gymnasium.registry, name, spec)
    for name in ("Blackjack-v1", "MountainCar-v0", "Acrobot-v1"):
        spec = gymnasium.envs.registration.EnvSpec(
            f"{name}-words",
            lambda name=name: InWords(gymnasium.make(name)),
            max_episode_steps=gymnasium.spec(name).max_episode_steps,
            disable_env_checker=True,
        )
        monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    Door.made.clear()


def tagged(*moves):
    return [move if isinstance(move, Abort) else f"<action>{move}</action>" for move in moves]


async def episode_of(options, *moves, seed=0, **settings):
    spec = make_env("gymnasium", **options)
    [task] = spec.read_tasks([{"seed": seed}])
    return (await play(BYTES, *tagged(*moves), env=spec, task=task, **settings))[0]


@pytest.mark.parametrize("name", ["FrozenLake-v1", TAXI, "CliffWalking-v1"])
@pytest.mark.parametrize("seed", range(3))
async def test_rewards_and_endings_are_those_of_the_game_itself(name, seed):
    game, draws = gymnasium.make(name, max_episode_steps=9), random.Random(seed)
    game.reset(seed=seed)
    moves, rewards, terminated, truncated = [], [], False, False
    while not (terminated or truncated):
        moves.append(draws.randrange(game.action_space.n))
        _, reward, terminated, truncated, _ = game.step(moves[-1])
        rewards.append(reward)
    episode = await episode_of({"id": name, "kwargs": {"max_episode_steps": 9}}, *moves, seed=seed)
    assert (list(episode.turn_rewards), episode.reward) == (rewards, sum(rewards))
    ending = ("completed", None) if terminated else ("truncated", "environment")
    assert (episode.status, episode.reason) == ending


async def test_the_model_is_told_the_actions_and_sees_where_it_stands():
    episode = await episode_of(FIRM_LAKE, "down", 1, "Move Right", "2: right", "DOWN", "right")
    prompt = episode.messages[0].content
    assert "crossing a frozen lake" in prompt and "0: Move left\n1: Move down" in prompt
    assert "[on red: S]FFF\nFHFH\nFFFH\nHFFG" in prompt and "\x1b" not in episode.text
    assert "SFFF\n[on red: F]HFH" in episode.segments[1].text
    assert (episode.status, episode.turn_rewards) == ("completed", (0, 0, 0, 0, 0, 1))
    assert (
        "Actions that apply now: 0, 1"
        in (await episode_of({"id": TAXI}, 0, limits=Limits(turns=1))).messages[0].content
    )


@pytest.mark.parametrize("illegal", ["", "4", "-1", "move", "1: left", "left or right", "1.0", "9" * 5000])
def test_only_one_legal_action_is_read(illegal):
    actions = NumberedActions(spaces.Discrete(4), ["Move left", "Move down", "Move right", "Move up"])
    assert actions.read(illegal) is None


def test_a_whole_name_outranks_a_word_and_numbers_start_where_the_space_does():
    actions = NumberedActions(spaces.Discrete(3, start=-1), ["UP", "UP_FIRE", "FIRE"])
    assert list(map(actions.read, ["up", "up fire", "-1", "2"])) == [-1, 0, -1, None]


async def test_an_illegal_action_is_answered_without_a_step():
    episode = await episode_of({"id": "Door-v0", "illegal_reward": -0.25}, "far too long", "push", "open")
    assert Door.made[-1].calls == ["push", "open", "close"]
    assert (episode.turn_rewards, episode.metrics) == ((-0.25, 0, 1), {"steps": 2, "illegal_actions": 1})
    assert "no legal action" in episode.segments[1].text and "1 to 8 of these" in episode.segments[1].text
    assert "password" not in episode.messages[0].content


async def test_a_logged_episode_is_graded_as_it_was_played():
    spec = make_env("gymnasium", id="CliffWalking-v1", illegal_reward=-5)
    episode = await episode_of(spec.given, "up", "jump", "right", limits=Limits(turns=3))
    async with spec.open() as pool:
        graded = await play_response(pool.new(), *spec.read_tasks(limit=1), episode.text)
    assert graded.turn_rewards == episode.turn_rewards == (-1, -5, -1)


class InWords(gymnasium.ObservationWrapper):
    def observation(self, observation):
        return str(observation)


class Toll(gymnasium.Env):
    """Only a player who knows the word meets the toll, and any other word raises."""

    observation_space, action_space = spaces.Text(9), spaces.Text(9)

    def reset(self, *, seed=None, options=None):
        return "Gate", {}

    def step(self, action):
        return "Gate", {"pay": -7}[action], False, False, {}


@pytest.mark.parametrize(
    ("name", "never_playing"),
    [
        ("FrozenLake-v1", 0),
        ("CliffWalking-v1", -20_000),
        (TAXI, -4010),
        ("Blackjack-v1-words", -1),
        ("MountainCar-v0-words", -401),
        ("Acrobot-v1-words", -1001),
    ],
)
async def test_stalling_or_being_cut_never_beats_playing_on(name, never_playing):
    spec, draws = make_env("gymnasium", id=name), random.Random(0)
    async with spec.open() as pool:

        async def reward(task, moves, limit=None):
            return (await play_response(pool.new(), task, tagged(*moves), limit)).reward.value

        for task in spec.read_tasks(limit=6):
            moves = [draws.choice([0, 1, 1, "?"]) for _ in range(10)]
            cut = draws.randrange(len(moves))
            playing_on = await reward(task, moves)
            assert await reward(task, []) == never_playing <= playing_on
            assert await reward(task, moves[:cut]) <= playing_on
            assert await reward(task, moves, cut + 1) <= playing_on
            assert await reward(task, moves[:cut] + ["?"] * 10, 10) <= playing_on
            assert await reward(task, [*moves[:cut], "?", *moves[cut:]]) <= playing_on
        assert await reward(task, ["?"] * pool.limits.turns) == never_playing


@pytest.mark.parametrize("limit", [{"turns": 2}, {"tokens": 30}, {"turn_tokens": 5}, {"context": 700}])
async def test_no_limit_cuts_a_walk_to_more_than_its_best_path_or_a_walk_off_the_cliff(limit):
    cliff, best = {"id": "CliffWalking-v1"}, ["up", *["right"] * 11, "down"]
    assert (await episode_of(cliff, *best)).reward == -13
    cut = await episode_of(cliff, *best, limits=Limits(**limit))
    assert cut.status == "truncated" and cut.reward < (await episode_of(cliff, "right", *best)).reward


async def test_a_penalty_that_random_play_misses_counts_once_the_episode_meets_it():
    episode = await episode_of({"id": "Toll-v0"}, "", "pay", "", limits=Limits(turns=3))
    assert (episode.turn_rewards, episode.reward) == ((0, -7, -7), -7 * 199)


def test_probe_finds_that_junk_earns_less_than_wandering_unless_the_charges_are_off(cli):
    probe = "probe", "gymnasium", "--set", "id=CliffWalking-v1", "--limit", 1, "--allow", -200
    assert cli(*probe)[0] == 0
    assert cli(*probe, "--set", "illegal_reward=0", "--set", "unplayed_reward=0")[0] == 1


async def test_an_aborted_game_goes_on_as_it_would_have():
    lake = {"id": "FrozenLake-v1", "kwargs": {"max_episode_steps": 5}, "illegal_reward": -1}
    whole = await episode_of(lake, 3, "x", 3, 3, 3, 3, seed=1)
    aborted = await episode_of(lake, 3, "x", 3, Abort([]), seed=1)
    resumed = await episode_of(lake, 3, 3, 3, seed=1, resume=Trajectory.from_json(aborted.to_json()))
    assert (resumed.text, resumed.turn_rewards, resumed.metrics) == (
        whole.text,
        whole.turn_rewards,
        whole.metrics,
    )


async def test_a_game_that_replays_differently_fails_and_is_not_graded():
    door = {"id": "Door-v0", "kwargs": {"drifting": True}}
    resumed = await episode_of(door, "open", resume=await episode_of(door, "push", Abort([])))
    assert resumed.status == "failed" and "went differently" in resumed.reason


async def test_a_blocked_step_leaves_the_loop_free_and_every_game_is_closed_on_its_own_thread():
    spec = make_env("gymnasium", id="Door-v0", illegal_reward=0, unplayed_reward=0)
    [task] = spec.read_tasks(limit=1)
    async with Engine(Replay(*tagged("wait", "open", "break")), spec, tokenizer=BYTES) as engine:
        blocked = asyncio.create_task(engine.run(task))
        assert await asyncio.to_thread(Door.waiting.wait, 30)
        waiter = Door.made[-1]
        assert (await engine.run(task)).reward == 1
        blocked.cancel()
        with pytest.raises(RuntimeError, match="the hinge broke"):
            await engine.run(task)
        assert waiter.calls == []
        Door.release.set()
        await asyncio.gather(blocked, return_exceptions=True)
    assert waiter.calls == ["wait", "close"]
    for door in Door.made:
        assert door.calls.count("close") == 1
        assert len(door.threads) == 1 and threading.get_ident() not in door.threads


@pytest.mark.parametrize(
    "options, message",
    [
        ({}, "name the game"),
        ({"id": "FrozenLak-v1"}, "no game 'FrozenLak-v1'"),
        ({"id": "CartPole-v1"}, "cannot be shown as text: its observation is a Box"),
        ({"id": "Dial-v0"}, "cannot be played in words: its action is a Box"),
        ({"id": "FrozenLake-v1", "kwargs": {"slippery": False}}, "unexpected keyword argument 'slippery'"),
        ({"id": "FrozenLake-v1", "kwargs": {"render_mode": "human"}}, "render_mode"),
        ({"id": "FrozenLake-v1", "actions": ["a", "b"]}, "4 actions, but there are 2 names"),
        ({"id": "Door-v0", "actions": ["a"]}, "takes text"),
    ],
)
async def test_a_game_that_cannot_be_played_is_refused_at_start_up(options, message):
    with pytest.raises(InputError, match=message):
        async with make_env("gymnasium", **options).open():
            pass
    assert all(door.calls == ["close"] for door in Door.made)


def test_rows_of_another_environment_are_refused():
    with pytest.raises(InputError, match="needs a `seed`"):
        list(make_env("gymnasium", **FIRM_LAKE).read_tasks([{"question": "?", "answer": "a"}]))


@pytest.mark.parametrize(
    "screen, words",
    [
        ("\x1b[43m\x1b[35mR\x1b[0m\x1b[0m:", "[magenta on yellow: R]:"),
        ("\x1b[34;1mG\x1b[m \x1b[2J\x1b[1mB", "[blue: G] B"),
        ("\x1b[38;5;41ma\nb\x1b[39mc", "[colour 41: a]\n[colour 41: b]c"),
    ],
)
def test_colours_become_words(screen, words):
    assert colours_as_words(screen) == words


def test_the_command_line_plays_a_lake_and_a_game_of_ones_own(cli, tmp_path):
    script = write_rows(tmp_path / "script.jsonl", [{"response": tagged(1, 1, 2, 2, 1, 2)}])
    run = "run", "gymnasium", "--limit", 2, "--policy", f"script:{script}", "--out"
    lake = "--set", "id=FrozenLake-v1", "--set", 'kwargs={"is_slippery": false}'
    (tmp_path / "mine.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Pond-v0', 'gymnasium.envs.toy_text:FrozenLakeEnv', max_episode_steps=1)"
    )
    assert cli(*run, tmp_path / "lake", *lake)[0] == cli("audit", tmp_path / "lake")[0] == 0
    assert [(e["source"], e["reward"]) for e in read_run(tmp_path / "lake")] == [("FrozenLake-v1", 1)] * 2
    assert cli(*run, tmp_path / "pond", "--set", f"id={tmp_path}/mine.py:Pond-v0")[0] == 0
    del gymnasium.registry["Pond-v0"]
    assert {len(e["turn_rewards"]) for e in read_run(tmp_path / "pond")} == {1}
    assert cli("probe", "gymnasium", *lake, "--limit", 2)[0] == 0
    check_env(make_env("gymnasium", id="FrozenLake-v1"), limit=1)
