import asyncio
import json
import re
from types import SimpleNamespace

import pytest

from rollgym import Engine, Env, Limits, Message, Observation, Sampling, Turn
from rollgym.analysis.audit.checks import Audit
from rollgym.errors import InputError
from rollgym.policies.hf.policy import load_model
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.columns import Problem
from rollgym.rollout.segments import checksum
from rollgym.rollout.trajectory import Trajectory
from tests.support import TASK, search_env
from tests.support.models import random_model
from tests.support.replay import play


def stored(episode):
    """The episode's line, as objects that a test can damage."""
    return json.loads(episode.to_json(), object_hook=lambda fields: SimpleNamespace(**fields))


def check(audit, line):
    """The first problem that reading the line, or auditing it, finds."""
    try:
        return audit.check(Trajectory.from_json(json.dumps(line, default=vars)))
    except InputError as error:
        position = re.search(r"position (\d+)", str(error))
        return Problem(position and int(position[1]), str(error).partition(": ")[2])


def cover_up(line):
    """Make the checksums fit the ids."""
    for segment in line.segments:
        segment.crc = checksum(line.prompt_ids + line.response_ids[: segment.end])


@pytest.fixture
async def record(smol):
    episode, _ = await play(smol, ["he", "llo", "<search>Vessany</search>"], "<answer>Corvane</answer>")
    return stored(episode)


@pytest.fixture(scope="module")
def sampled_once(tiny_model):
    async def sample():
        settings = {"limits": Limits(turn_tokens=40), "sampling": Sampling(temperature=0.6), "seed": 0}
        async with Engine(f"hf:{tiny_model}", search_env(), **settings) as engine:
            return await engine.run(TASK)

    return asyncio.run(sample())


@pytest.fixture
def sampled(sampled_once):
    return stored(sampled_once)


@pytest.fixture
def with_model(tiny_model):
    return Audit(Tokenizer.load(tiny_model), load_model(tiny_model))


@pytest.mark.parametrize("shift", [1, -1])
def test_a_mask_shifted_by_one_fails_at_the_boundary(smol, record, shift):
    mask = record.loss_mask
    record.loss_mask = [1, *mask[:-1]] if shift == 1 else [*mask[1:], 1]
    position, text = check(Audit(smol), record)
    assert position == record.segments[0].end - (shift == -1) and "the mask is" in text


@pytest.mark.parametrize("position", [0, 3, 20, -1])
def test_a_swapped_token_fails_at_its_position(smol, record, position):
    record.response_ids[position] = 4000
    assert check(Audit(smol), record).position == position % len(record.response_ids)
    assert "not those that the model had" in check(Audit(), record).text


def test_a_changed_prompt_fails(smol, record):
    record.prompt_ids[4] += 1
    assert "from the prompt's start" in check(Audit(smol), record).text


def test_a_retokenised_response_fails(smol, record):
    record.response_ids = smol.encode_text(smol.decode(record.response_ids))
    assert check(Audit(smol), record).position <= record.segments[0].end + 1
    assert check(Audit(), record)


def test_lists_of_different_lengths_fail(smol, record):
    record.logprobs.pop()
    assert "mask entries" in check(Audit(smol), record).text


def test_a_retokenised_response_fails_even_with_everything_else_made_to_fit(smol, record):
    record.response_ids, record.loss_mask, record.logprobs = [], [], []
    for segment in record.segments:
        ids, trained = smol.encode_text(segment.text), int(segment.origin == "policy")
        segment.start, segment.end = len(record.response_ids), len(record.response_ids) + len(ids)
        record.response_ids += ids
        record.loss_mask += [trained] * len(ids)
        record.logprobs += [-1.0 * trained] * len(ids)
    assert "not those that the model had" in check(Audit(smol), record).text


def test_a_token_after_the_stop_tag_fails(smol, record):
    last = record.segments[-1]
    record.response_ids += smol.encode_text("!")
    record.loss_mask.append(1)
    record.logprobs.append(-1.0)
    last.end, last.text = last.end + 1, last.text + "!"
    cover_up(record)
    assert check(Audit(smol), record) == (last.end - 1, "a sampled token follows the stop tag")


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda r: setattr(r, "status", "failed"), "failed, yet its reward is 1"),
        (lambda r: r.segments.pop(), "ends on an observation"),
        (lambda r: setattr(r, "segments", r.segments[:1]), "the segments cover"),
        (lambda r: r.segments.pop(1), "the next segment spans"),
        (lambda r: r.logprobs.__setitem__(20, -0.5), "under mask 0"),
        (lambda r: r.logprobs.__setitem__(0, 0.5), "the log-prob is 0.5"),
        (lambda r: r.response_ids.__setitem__(0, -3), "no vocabulary"),
    ],
)
def test_other_damage_is_named(smol, record, damage, message):
    damage(record)
    assert message in check(Audit(smol), record).text


def test_every_sampled_token_is_recomputed_at_its_temperature(with_model, sampled):
    assert check(with_model, sampled) is None
    assert with_model.result.recomputed == sum(sampled.loss_mask) > 0 and not with_model.result.unchecked
    sampled.segments[0].temperature = 1.0
    assert check(with_model, sampled).position == 0


def test_a_log_prob_just_beyond_the_tolerance_fails_at_its_position(with_model, sampled):
    sampled.logprobs[7] -= 0.002
    assert check(with_model, sampled).position == 7


def test_the_model_finds_a_swap_that_was_covered_up(with_model, sampled):
    sampled.response_ids[5] ^= 1
    for segment in sampled.segments:
        segment.text = with_model.tokenizer.decode(sampled.response_ids[segment.start : segment.end])
    cover_up(sampled)
    assert check(with_model, sampled).position == 5


def test_another_model_fails(sampled):
    assert check(Audit(model=random_model(seed=1)), sampled).position == 0


def test_what_cannot_be_reproduced_is_counted_as_unchecked(with_model, sampled):
    turn = sampled.segments[0]
    turn.weight_versions = [
        {"version": "old", "start": 0, "end": 10},
        {"version": "new", "start": 10, "end": turn.end},
    ]
    sampled.logprobs[3] -= 1
    with_model.versions = ["new"]
    assert check(with_model, sampled) is None
    turn.logprob_kind = "constrained"
    assert check(with_model, sampled) is None
    assert with_model.result.unchecked == {
        "sampled by weight version old": 10,
        "sampled under a constraint or penalty": turn.end,
    }


class Forgetful(Env):
    """Starts a new context after each of its first two turns."""

    @classmethod
    def may_restart(cls, options):
        return True

    async def areset(self, task, *, seed=None):
        self.turns = 0
        return Observation(task.prompt, Turn(max_tokens=12))

    async def astep(self, action):
        self.turns += 1
        messages = [Message(role="user", content=f"Try {self.turns} more.")]
        return Observation(messages, Turn(max_tokens=12), restart=True) if self.turns < 3 else None

    async def agrade(self, actions):
        return 0.0


async def test_every_sequence_of_an_episode_is_checked(with_model, tiny_model):
    async with Engine(f"hf:{tiny_model}", Forgetful, seed=0) as engine:
        clean = await engine.run(TASK)
    assert len(clean.sequences) == 3 and with_model.check(clean) is None
    assert (
        with_model.result.recomputed
        == with_model.result.sampled
        == sum(sum(s.loss_mask) for s in clean.sequences)
    )
    damages = {
        "has log-prob": lambda sequence: sequence.logprobs.__setitem__(1, sequence.logprobs[1] - 0.01),
        "the mask is 0": lambda sequence: sequence.loss_mask.__setitem__(1, 0),
        "not the recorded text": lambda sequence: setattr(sequence.segments[0], "text", "other"),
    }
    for number in (2, 3):
        for message, damage in damages.items():
            record = stored(clean)
            damage(record.later_sequences[number - 2])
            text = check(with_model, record).text
            assert text.startswith(f"in sequence {number} of 3, ") and message in text
    record = stored(clean)
    record.later_sequences[1].prompt_ids[3] += 1
    assert "in sequence 3 of 3, the ids from the prompt's start" in check(Audit(), record).text


def test_an_episode_that_is_left_out_must_not_be_trained_on(record):
    record.left_out = True
    assert "left out of training" in check(Audit(), record).text
