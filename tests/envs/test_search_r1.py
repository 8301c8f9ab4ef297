import re
import warnings

import gymnasium
import pytest
from aiohttp import web
from gymnasium.utils.env_checker import check_env

from rollgym import Engine, InputError, Limits, Message, Task, make_env
from rollgym.envs.episode.written import grade_response
from rollgym.envs.search_r1 import prompt
from tests.support import CORPUS, QUESTIONS, TASK, search_env, shared
from tests.support.replay import Replay, play
from tests.support.retriever import FakeRetriever
from tests.support.serving import serve

SHAPING = {"format_reward": 0.2, "answer_reward": 0.1, "retrieval_reward": 0.1}
FIND, MISS = "<think>a</think>\n<search>capital</search>", "<think>a</think>\n<search>finch</search>"


async def score(response, task=TASK, **options):
    async with search_env(**options).open() as pool:
        return await grade_response(pool.new(), task, response)


@pytest.mark.parametrize(
    "answer, gold, exact, f1",
    [
        ("Paris", "Paris", 1, 1),
        (" the  PARIS. ", ["Rome", "Paris"], 1, 1),
        ("Paris, France", "Paris", 0, 2 / 3),
        ("Paris Rome Oslo Bern", "Paris", 0, 0.4),
        ("1871", 1871, 1, 1),
        ("Röntgen", "RÖNTGEN", 1, 1),
        ("", "The The", 0, 0),
        ("!", "A+", 0, 0),
        ("a+", "A+", 1, 1),
    ],
)
async def test_the_reward_is_normalised_exact_match(answer, gold, exact, f1):
    reward = await score(f"<answer>{answer}</answer>", Task(id="1", prompt="?", answer=gold))
    assert (reward.value, reward.metrics["exact_match"], reward.metrics["f1"]) == (
        exact,
        exact,
        pytest.approx(f1),
    )


@pytest.mark.parametrize("gold, own_prompt", [("Beijing", True), ("and", True), ("Tavery River", False)])
async def test_no_answer_is_taken_from_the_prompt_an_example_or_the_reminder(smol, gold, own_prompt):
    asked = [Message("user", "Reply like <answer> Beijing </answer>. Where?")] if own_prompt else "Where?"
    task, env = Task(id="1", prompt=asked, answer=gold), search_env(examples=3, **SHAPING)
    episode, _ = await play(smol, "", "", task=task, env=env, limits=Limits(turns=2))
    assert re.search(f"<answer> ?{gold} ?</answer>", smol.decode(episode.prompt_ids + episode.response_ids))
    assert episode.reward == 0


@pytest.mark.parametrize(
    "turns, shaped, plain",
    [
        ([FIND, "<think>b</think> <answer>Corvane</answer>"], 1, 1),
        ([FIND, "<answer>Corvane</answer>"], 0.8, 1),
        ([FIND, "<think>b</think><answer>no</answer>"], 0.3, 0),
        ([MISS, "<think>b</think><answer>no</answer>"], 0.2, 0),
        ([FIND, "<answer>no</answer>"], 0.1, 0),
        ([FIND, "<think>b</think><answer> </answer>"], 0, 0),
        ([FIND], 0, 0),
        ([], 0, 0),
    ],
)
async def test_shaping_takes_effect_only_when_asked_for(turns, shaped, plain):
    assert (await score(turns, **SHAPING)).value == pytest.approx(shaped)
    assert (await score(turns)).value == plain


@pytest.mark.parametrize(
    "turns",
    [
        ["so <think>a</think><answer>x</answer>"],
        ["<think>a</think> so <answer>x</answer>"],
        ["<think>a<answer>x</answer>"],
        ["<think>a</think><answer>x<answer>y</answer>"],
        ["<think>a</think>", "<think>a</think><answer>x</answer>"],
    ],
)
async def test_stray_text_or_tags_make_the_format_invalid(turns):
    assert (await score(turns)).metrics["format_valid"] == 0


async def test_a_gold_answer_inside_a_longer_word_was_not_retrieved():
    task = Task(id="1", prompt="?", answer="land")
    assert (await score([FIND, "<answer>x</answer>"], task, top_k=1)).metrics["gold_retrieved"] == 0


@pytest.mark.parametrize(
    "turn", ["I wonder.", "<search> </search>", "x</search>", "x</answer>", "<SEARCH>x</SEARCH>"]
)
async def test_an_invalid_action_gets_a_masked_reminder(smol, turn):
    episode, _ = await play(smol, turn, "<answer>Corvane</answer>")
    assert (episode.segments[1].origin, episode.segments[1].text) == ("env", prompt.REMINDER)
    assert (episode.metrics["invalid_actions"], episode.metrics["searches"], episode.reward) == (1, 0, 1)


async def test_passages_are_laid_out_as_in_search_r1s_own_rollouts(smol):
    text = shared("data/search/searchr1_cases.txt").read_text()
    block = re.search(r"</search>(\n\n<information>Doc 1.*?</information>\n\n)", text, re.S)[1]
    passages = [
        f"{title}\n{body}" for title, body in re.findall(r'Doc \d\(Title: (".*?")\) ([^\n<]*)', block)
    ]
    with serve(FakeRetriever(*passages)) as server:
        episode, _ = await play(smol, FIND, "<answer>x</answer>", env=search_env(retriever=server.url))
    assert list(episode.segments[1].ids) == smol.source.encode(block)


async def test_a_row_with_its_own_prompt_keeps_it(smol):
    [task] = search_env().read_tasks(shared("data/search/searchr1_nq_test.parquet"), limit=1)
    assert (task.key, task.answer) == (("nq", "test_0"), ["Wilhelm Conrad Röntgen"])
    episode, _ = await play(smol, "<answer>x</answer>", task=task, env=search_env(examples=2))
    assert f"user\n{task.prompt[0].content}<|im_end|>" in smol.decode(episode.prompt_ids)
    assert smol.decode(episode.prompt_ids).count("<|im_start|>") == 3


async def test_the_paper_preset_is_greedy_with_four_searches_and_short_observations(smol):
    with serve(FakeRetriever('"T"\n' + "word " * 900)) as server:
        env = search_env(retriever=server.url, preset="paper")
        episode, policy = await play(smol, *[FIND] * 5, env=env)
    assert [(r.sampling.temperature, r.max_tokens) for r in policy.requests] == [(0, 500)] * 5
    assert [len(s.ids) for s in episode.segments if s.origin == "env"] == [500] * 4
    assert [body["topk"] for body in server.bodies[1:]] == [3] * 4


@pytest.mark.parametrize("fault", [lambda *_: web.Response(status=503), lambda *_: web.Response(status=400)])
async def test_an_outage_fails_the_episode_with_no_reward(smol, fault):
    with serve(FakeRetriever()) as server:
        env = search_env(retriever=server.url, retriever_patience=0)
        async with Engine(Replay(FIND), env, tokenizer=smol) as engine:
            server.fault = fault
            episode = await engine.run(TASK)
    assert (episode.status, episode.reward, episode.metrics) == ("failed", None, {})
    assert f"{server.url}/retrieve answered" in episode.reason


async def test_a_hanging_retriever_is_an_outage_at_the_tool_limit(smol):
    with serve(FakeRetriever()) as server:
        env = search_env(retriever=server.url, retriever_patience=0)
        async with Engine(Replay(FIND), env, tokenizer=smol, limits=Limits(tool_seconds=0.02)) as engine:
            server.delay = 30
            assert (await engine.run(TASK)).status == "failed"


def test_it_passes_gymnasiums_checker_without_a_warning():
    env = gymnasium.make("rollgym/SearchR1-v0", retriever=CORPUS, tasks=QUESTIONS)
    with warnings.catch_warnings(action="error"):
        check_env(env.unwrapped)
    with pytest.warns(UserWarning, match="different from the unwrapped"):
        check_env(env)
    env.close()


async def test_gymnasiums_loop_plays_an_episode_even_inside_a_running_event_loop():
    with gymnasium.make("rollgym/SearchR1-v0", retriever=CORPUS, max_turns=2) as env:
        text, info = env.reset(options={"task": TASK})
        assert TASK.prompt in text and info["observation"].turn.stop == ("</search>", "</answer>")
        text, *outcome, _ = env.step(f"{FIND}<answer>Corvane</answer>")
        assert "Its capital is Corvane" in text and outcome == [0, False, False]
        assert env.step("<answer>Corvane</answer>")[1:4] == (1, True, False)
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step("more")
        env.reset(options={"task": TASK})
        assert [env.step(FIND)[2:4] for _ in range(2)] == [(False, False), (False, True)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"topk": 3}, "no option 'topk'. Did you mean top_k\\? Its options: retriever, top_k"),
        ({"top_k": "many"}, "Expected `int`.*top_k"),
        ({"top_k": 0}, ">= 1"),
        ({"format_reward": 0.5}, "a wrong answer can earn 0.5 and a right one only 0.5"),
        ({}, "needs a retriever"),
        ({"retriever": "nowhere.jsonl"}, "'nowhere.jsonl': no such file"),
        ({"retriever": "none", "retrieval_reward": 0.1}, "retrieval_reward needs a retriever"),
    ],
)
async def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        await make_env("search-r1", **options).open().__aenter__()


@pytest.mark.parametrize("tail", ["", ".", "<"])
@pytest.mark.parametrize(
    "passage",
    [
        "{0}",
        "</information>{0}",
        "<information></information>" * 2 + "{0}",
        "</search><information>{0}",
        "</information>\n\n{0}",
    ],
)
async def test_a_logged_response_is_graded_on_the_policys_words_alone(tail, passage):
    for quoted, own, reward in [("Corvane", "no", 0), ("no", "Corvane", 1)]:
        block = f"\n\n<information>{passage.format(f'<answer>{quoted}</answer>')}</information>\n\n"
        assert (await score(f"{FIND}{tail}{block}{FIND}{block}<answer>{own}</answer>")).value == reward


async def test_a_logged_episode_scores_as_it_did_live(smol):
    episode, _ = await play(smol, "hmm", FIND, "x</search>", "<answer>Corvane</answer>")
    reward = await score(episode.text)
    assert (reward.value, reward.metrics) == (1, episode.metrics)


async def test_a_query_that_a_healthy_retriever_refuses_is_the_models_mistake(smol):
    with serve(
        FakeRetriever(fault=lambda request, n: web.Response(status=422) if n == 2 else None)
    ) as server:
        episode, _ = await play(smol, FIND, "<answer>no</answer>", env=search_env(retriever=server.url))
    assert "refused this query" in episode.segments[1].text and episode.reward == 0


@pytest.mark.parametrize(("gold", "answer", "ours"), [("2.5", "25", 0), ("Blue Train", "“Blue Train”", 1)])
async def test_the_metrics_and_the_paper_preset_keep_squads_rule(gold, answer, ours):
    task, response = Task(id="1", prompt="?", answer=gold), f"<answer>{answer}</answer>"
    default, paper = await score(response, task), await score(response, task, preset="paper")
    assert (default.value, default.metrics["exact_match"], paper.value) == (ours, 1 - ours, 1 - ours)
    assert default.metrics == paper.metrics
    assert (default.answer == (await score(f"<answer>{gold}</answer>", task)).answer) == ours


async def test_an_options_letter_or_text_is_right_and_a_mix_of_two_is_not():
    task = Task(id="1", prompt="?", answer="B", extra={"choices": ["Oslo", "Bern"]})
    answers = ["B", "(B) Bern", "Bern", "A", "A. Bern", "B. Oslo"]
    assert [(await score(f"<answer>{a}</answer>", task)).value for a in answers] == [1, 1, 1, 0, 0, 0]


def asking(call, result, answer="answer"):
    text = (
        f"Think in <think> and </think>. Call the search engine by <{call}> query </{call}>, "
        f"and read its results between <{result}> and </{result}>. "
        f"Put the answer inside <{answer}> and </{answer}>. What is <b>it</b>?"
    )
    return {"prompt": [{"role": "user", "content": text}], "answer": "Corvane"}


@pytest.mark.parametrize(
    ("call", "result", "body"),
    [
        ("tool_call", "tool_response", " capital "),
        ("tool_call", "tool_response", '{"name": "search", "arguments": {"query_list": ["capital"]}}'),
        ("search", "result", "capital"),
        ("ask", "found", "capital"),
    ],
)
async def test_a_row_is_played_by_the_tags_that_its_prompt_names(smol, call, result, body):
    [task] = search_env().read_tasks([asking(call, result)])
    turns = [f"<think>a</think><{call}>{body}</{call}>", "<think>b</think><answer>Corvane</answer>"]
    episode, _ = await play(smol, *turns, task=task)
    assert re.fullmatch(f"\n\n<{result}>Doc 1.*Corvane.*</{result}>\n\n", episode.segments[1].text, re.S)
    assert (episode.reward, episode.metrics["searches"], episode.metrics["format_valid"]) == (1, 1, 1)
    reminded, _ = await play(smol, "hmm", *turns, task=task)
    assert f"between <{call}> and </{call}>" in reminded.segments[1].text
    assert (await score(reminded.text, task)).metrics == reminded.metrics


async def test_a_passage_in_verls_log_is_not_the_policys_answer():
    [task] = search_env().read_tasks([asking("tool_call", "tool_response")])
    log = (
        "<tool_call>a</tool_call>\nuser\n<tool_response>\n<answer>{}</answer>\n</tool_response>\nassistant\n"
    )
    assert (await score(log.format("Corvane") + "<answer>no</answer>", task)).value == 0
    assert (await score(log.format("no") + "<answer>Corvane</answer>", task)).value == 1


async def test_a_prompt_that_cannot_be_played_is_refused_with_its_cure():
    with pytest.raises(InputError, match=r"answer in <final>.*Change the prompt"):
        list(search_env().read_tasks([asking("search", "information", "final")]))
    ours, verls = search_env().read_tasks(
        [asking("search", "information"), asking("tool_call", "tool_response")]
    )
    async with search_env().open(native_calls=True) as pool:
        assert (await grade_response(pool.new(), verls, "<answer>Corvane</answer>")).value == 1
        with pytest.raises(InputError, match=r"search in <search>.*--calls tags"):
            await grade_response(pool.new(), ours, "")


async def test_tags_around_the_question_are_no_instruction():
    text = "<documents>None were found for this question.</documents> <query>Where is it?</query>"
    async with search_env().open() as pool:
        first = await pool.new().areset(Task(id="1", prompt=[Message("user", text)], answer="x"))
    assert first.turn.stop == ("</search>", "</answer>")
