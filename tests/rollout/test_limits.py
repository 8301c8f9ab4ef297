import pytest
from transformers import AutoTokenizer

from rollgym import Env, InputError, Limits, Markup, Message, Observation, Rendered, Task, Turn
from tests.support import SMOL, search_env
from tests.support.replay import play
from tests.support.retriever import FakeRetriever
from tests.support.serving import serve

SEARCH, ANSWER = "<search>Vessany</search>", "<answer>Corvane</answer>"


def saying(content, turn=None):
    """An environment that answers the first turn with this content."""

    class Saying(Env):
        async def areset(self, task, *, seed=None):
            self.said = False
            return Observation(task.prompt, turn or Turn())

        async def astep(self, action):
            said, self.said = self.said, True
            return None if said else Observation(content)

        async def agrade(self, actions):
            return len(actions)

    return Saying


async def test_the_turn_limit_ends_on_the_models_turn_and_spares_the_last_search(smol):
    with serve(FakeRetriever()) as server:
        env = search_env(retriever=server.url)
        episode, _ = await play(smol, SEARCH, "<search>late</search>", env=env, limits=Limits(turns=2))
    assert (episode.status, episode.reason, episode.reward) == ("truncated", "turns", 0)
    assert [segment.origin for segment in episode.segments] == ["policy", "env", "policy"]
    assert ["late"] not in [body["queries"] for body in server.bodies]


async def test_an_answer_in_the_last_turn_completes(smol):
    episode, _ = await play(smol, SEARCH, ANSWER, limits=Limits(turns=2))
    assert (episode.status, episode.reward) == ("completed", 1)


async def test_the_token_limit_holds_for_every_budget(smol):
    full, _ = await play(smol, SEARCH, ANSWER)
    first, passages, _ = (len(segment.ids) for segment in full.segments)
    for budget in range(1, len(full.response_ids) + 1):
        episode, _ = await play(smol, SEARCH, ANSWER, limits=Limits(tokens=budget))
        no_room_to_answer = first <= budget <= first + passages
        assert episode.response_ids == full.response_ids[: first if no_room_to_answer else budget]
        fits = budget == len(full.response_ids)
        assert (episode.reason, episode.reward) == ((None, 1) if fits else ("tokens", 0))
        assert episode.metrics["gold_retrieved"] == (budget > first + passages)


async def test_the_engines_turn_cap_truncates_and_the_environments_does_not(smol):
    cut, _ = await play(smol, "a b c d e", limits=Limits(turn_tokens=3))
    assert (cut.status, cut.reason, cut.text) == ("truncated", "tokens", "a b c")
    own, _ = await play(smol, "a b c d e", "f", env=saying("!", Turn(max_tokens=3)))
    assert (own.status, own.text) == ("completed", "a b c!f<|im_end|>")


@pytest.mark.parametrize(
    "reply, status, reward", [("x" + " x" * 40, "truncated", 0), ([49152], "completed", 1)]
)
async def test_a_request_fits_a_nearly_full_context(reply, status, reward):
    source = AutoTokenizer.from_pretrained(SMOL)
    source.add_tokens([ANSWER])
    task = Task(id="1", prompt=Rendered("x" + " x" * 59), answer="Corvane")
    episode, policy = await play(source, reply, task=task, limits=Limits(context=64, turn_tokens=32))
    assert [(len(request.ids), request.max_tokens) for request in policy.requests] == [(60, 4)]
    assert (episode.status, episode.reward) == (status, reward)


async def test_a_long_observation_is_cut_counted_and_keeps_its_closing_tag(smol):
    with serve(FakeRetriever('"T"\nx' + " x" * 879)) as server:
        env = search_env(retriever=server.url)
        whole, _ = await play(smol, SEARCH, ANSWER, env=env)
        episode, _ = await play(smol, SEARCH, ANSWER, env=env, limits=Limits(observation_tokens=500))
    passage = episode.segments[1]
    assert (len(whole.segments[1].ids), len(passage.ids), passage.cut) == (898, 500, 398)
    assert passage.text.startswith("\n\n<information>Doc 1") and passage.text.endswith(" x</information>\n\n")


@pytest.mark.parametrize("cap", range(12, 18))
async def test_plain_text_keeps_its_closing_tag_and_whole_characters(smol, cap):
    env = saying(f"<out>{'🙂' * 50}</out>\n")
    episode, _ = await play(smol, "a", "b", env=env, limits=Limits(observation_tokens=cap))
    seen = episode.segments[1]
    assert seen.text.endswith("🙂</out>\n") and "\ufffd" not in seen.text and cap - 3 <= len(seen.ids) <= cap


async def test_the_longest_message_gives_way_and_the_framing_stays(smol):
    env = saying([Message("user", "short one"), Message("user", f"<out>{'word ' * 900}</out>")])
    episode, _ = await play(smol, "a", "b", env=env, limits=Limits(observation_tokens=60))
    seen = episode.segments[1]
    assert 55 <= len(seen.ids) <= 60 and seen.cut > 800 and "short one" in seen.text
    assert seen.text.endswith("</out><|im_end|>\n<|im_start|>assistant\n")


@pytest.mark.parametrize(
    "content", [(Markup("<open>"), "text " * 9, Markup("</open>")), [Message("user", "a b c")]]
)
async def test_a_cap_below_the_markup_is_an_error(smol, content):
    with pytest.raises(InputError, match="limited to 4 tokens, but their markup needs"):
        await play(smol, "a", "b", env=saying(content), limits=Limits(observation_tokens=4))


async def test_only_markup_becomes_a_control_token(smol):
    episode, _ = await play(smol, "a", "b", env=saying(("<repo_name>", Markup("<repo_name>"))))
    assert list(map(smol.is_control, episode.segments[1].ids)).count(True) == 1
    assert episode.segments[1].ids[-1] == smol.source.convert_tokens_to_ids("<repo_name>")


def test_a_limit_must_be_positive():
    with pytest.raises(InputError, match="turn tokens must be positive"):
        Limits(turn_tokens=0)
