"""Faults that come of stating one fact in several places."""

import asyncio
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rollgym import (
    ChatModel,
    Engine,
    Env,
    Generation,
    Judge,
    Limits,
    Message,
    Observation,
    Policy,
    RollgymError,
    Scorer,
    ScriptPolicy,
    SearchR1,
    Trajectory,
    make_env,
)
from rollgym.errors import InputError
from tests.support import CORPUS, ROOT, TASK, vocabularies
from tests.support.chat import FakeChat
from tests.support.replay import Abort, Replay, spell
from tests.support.restarting import Looking
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang
from tests.trainers.conftest import close_players  # noqa: F401
from tests.trainers.test_slime_contract import generate

ANSWER = "<answer>Corvane</answer>"


class RestartsUnannounced(Env):
    async def areset(self, task, *, seed=None):
        self.turns = 0
        return Observation(task.prompt)

    async def astep(self, action):
        self.turns += 1
        return None if self.turns == 3 else Observation([Message("user", "Again.")], restart=True)

    async def agrade(self, actions):
        return 1


@pytest.mark.usefixtures("close_players")
async def test_slime_trains_on_every_sequence_of_an_undeclared_restart_or_on_none(smol):
    with serve(FakeSGLang(smol, lambda body: spell(smol, "Done."))) as server:
        args = SimpleNamespace(
            rollgym={"env": RestartsUnannounced},
            hf_checkpoint=smol,
            sglang_router_ip="127.0.0.1",
            sglang_router_port=server.url.rpartition(":")[2],
            n_samples_per_prompt=4,
            advantage_estimator="grpo",
            rewards_normalization=True,
            grpo_std_normalization=False,
            custom_reward_post_process_path="rollgym.trainers.slime.normalize_rewards",
        )
        try:
            result = await generate(args)
        except RollgymError as error:
            if "may_restart" in str(error):
                return
            raise
    samples = result if isinstance(result, list) else [result]
    assert [sample.reward for sample in samples if any(sample.loss_mask)] in ([1, 1, 1], [])


class CountsItsTurns(SearchR1):
    turns = 0

    async def astep(self, action):
        self.turns += 1
        return await super().astep(action)

    async def agrade(self, actions):
        return self.turns


async def test_a_subclass_of_a_built_in_earns_the_same_after_a_resume():
    class Interrupted(ScriptPolicy):
        turns = 0

        async def generate(self, request):
            self.turns += 1
            return Generation([], [], "abort") if self.turns == 3 else await super().generate(request)

    policy = Interrupted(["<search>Vessany</search>", "<search>Orrin</search>", ANSWER])
    async with Engine(policy, make_env(CountsItsTurns, retriever=CORPUS)) as engine:
        aborted = await engine.run(TASK)
        resumed = await engine.run(TASK, resume=Trajectory.from_json(aborted.to_json()))
        unbroken = await engine.run(TASK)
    assert (aborted.status, resumed.reward, unbroken.reward) == ("aborted", 3, 3)


async def test_a_scorer_that_two_users_enter_at_once_opens_once():
    class Watched(Judge):
        openings = 0

        async def __aenter__(self):
            self.openings += 1
            return await super().__aenter__()

    with serve(FakeChat(lambda body: "")) as api:
        judge = Watched(ChatModel(api.base), "It is right.")
        scorer = Scorer(judge)
        await asyncio.gather(scorer.__aenter__(), scorer.__aenter__())
        for _ in range(2):
            await scorer.__aexit__(None, None, None)
        for _ in range(judge.openings - 1):  # what the scorer left open
            await judge.__aexit__(None, None, None)
    assert judge.openings == 1


def test_a_process_that_used_compute_score_exits_in_silence():
    program = (
        "from rollgym.trainers.verl import compute_score\n"
        "print(compute_score('nq', '<answer>Paris</answer>', 'Paris', env='search-r1')['score'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, text=True, capture_output=True, check=True
    )
    assert done.stdout == "1.0\n" and "Task was destroyed but it is pending" not in done.stderr


class Summarising(Policy):
    """Makes the call until it is asked for a summary, writes that, and then answers."""

    def __init__(self, call, summary, answer):
        self.call, self.summary, self.answer = call, summary, answer
        self.contexts, self.contexts_after_summary, self.was_asked = [], [], False

    async def start(self, tokenizer):
        self.tokenizer = tokenizer
        return tokenizer

    async def generate(self, request):
        self.contexts.append(self.tokenizer.decode(request.ids))
        text = self.answer if self.was_asked else self.call
        if "</summary>" in request.stop:
            text, self.was_asked = self.summary, True
        elif self.was_asked:
            self.contexts_after_summary.append(self.contexts[-1])
        ids = [*spell(self.tokenizer, text), self.tokenizer.eos_id]
        kept = ids[: request.max_tokens]
        return Generation(kept, [-1.0] * len(kept), "eos" if kept == ids else "length")


async def summarise(policy, **settings):
    async with Engine(
        policy, Looking, limits=Limits(context=1500, when_full="summarize"), **settings
    ) as engine:
        await engine.run(TASK)
    if not policy.was_asked:
        pytest.fail("no summary was asked for")


async def test_no_text_about_a_summary_stands_in_a_header_of_gpt_oss():
    call = '<|channel|>commentary to=functions.look <|constrain|>json<|message|>{"thing": "oak"}<|call|>'
    policy = Summarising(call, "All is plain.</summary>", "<|channel|>final<|message|>Corvane<|return|>")
    tokenizer = vocabularies.for_template((vocabularies.trl_templates() / "gptoss.jinja").read_text())
    await summarise(policy, tokenizer=tokenizer, calls="auto")
    header = re.compile(r"<\|start\|>(.*?)(?:<\|message\|>|\Z)", re.DOTALL)
    assert [found for text in policy.contexts for found in header.findall(text) if "summar" in found] == []


@pytest.mark.parametrize("summary", ["", "\n</summary>"])
async def test_an_episode_does_not_go_on_from_an_empty_summary_alone(summary):
    policy = Summarising("<look>oak</look>", summary, ANSWER)
    await summarise(policy, tokenizer="bytes")
    assert [text for text in policy.contexts_after_summary if "oak" not in text] == []


async def test_a_built_in_keeps_its_call_counts_over_a_resume(smol):
    class CountsItsCalls(SearchR1):
        async def agrade(self, actions):
            return self.call_counts[0]

    policy = Replay("<search>Vessany</search>", Abort([]), ANSWER)
    async with Engine(policy, make_env(CountsItsCalls, retriever=CORPUS), tokenizer=smol) as engine:
        aborted = await engine.run(TASK)
        resumed = await engine.run(TASK, resume=Trajectory.from_json(aborted.to_json()))
    assert aborted.checkpoint and resumed.reward == 1


@pytest.mark.parametrize("arguments", [{"format": "pair"}, {"tokenizer": "bytes"}, {"device": "cpu"}])
def test_a_scorer_that_is_a_function_refuses_a_models_arguments(arguments):
    with pytest.raises(InputError, match="would have no effect, since it is a function"):
        Scorer(len, **arguments)
