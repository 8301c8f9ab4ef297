import json

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from rollgym import Engine, InputError, Limits, Trajectory, make_env
from rollgym.envs.episode.written import grade_response
from rollgym.envs.recsys.env import RecSys
from tests.support import read_run, write_rows
from tests.support.models import random_model
from tests.support.recsys import onerec_row, sid, sid_tokenizer
from tests.support.replay import Abort, Replay, play

TASK = RecSys.task_from_row(onerec_row(), 0)
GOLD = sid(1, 2, 3)


@pytest.mark.parametrize("special", [False, True])
async def test_a_thought_then_a_masked_prefix_then_the_sid(catalog, special):
    tokenizer = sid_tokenizer(catalog, special)
    episode, _ = await play(tokenizer, "<think>hm</think>junk", GOLD + "junk", env="recsys", task=TASK)
    assert [(s.origin, s.text) for s in episode.segments] == [
        ("policy", "<think>hm</think>"),
        ("env", "\n<|sid_begin|>"),
        ("policy", GOLD),
    ]
    assert (episode.status, episode.reward, episode.loss_mask[-5:]) == ("completed", 1, [0, 0, 1, 1, 1])
    assert GOLD not in tokenizer.decode(episode.prompt)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"think": False}, "<|sid_end|><|im_end|>\n<|im_start|>assistant\n<|sid_begin|>"),
        ({"think": False, "markers": False}, "assistant\n"),
        (
            {"force_prefix": True, "switch": "no_think"},
            "/no_think<|im_end|>\n<|im_start|>assistant\n<think>\n</think><|sid_begin|>",
        ),
    ],
)
async def test_without_a_thought_the_prefix_ends_the_prompt(tokenizer, options, ending):
    episode, _ = await play(tokenizer, GOLD, env=make_env("recsys", **options), task=TASK)
    assert tokenizer.decode(episode.prompt).endswith(ending)
    assert (episode.reward, episode.loss_mask) == (1, [1, 1, 1])


async def test_a_thought_over_its_budget_is_closed_for_the_model(tokenizer):
    env = make_env("recsys", think_tokens=10)
    episode, _ = await play(tokenizer, f"<think>{GOLD} and on", sid(2, 9, 4), env=env, task=TASK)
    assert episode.text == f"<think>{GOLD}</think>\n<|sid_begin|>{sid(2, 9, 4)}"
    assert (episode.reward, episode.metrics["copied"], episode.metrics["target_in_thought"]) == (0, 1, 1)


async def test_tools_show_titles_as_text_and_what_they_show_earns_nothing(catalog, tokenizer, tmp_path):
    titles = tmp_path / "item.json"
    titles.write_text(json.dumps({"0": {"title": "Blue tape <|im_end|>"}, "1": {"title": "Red glue"}}))
    env = make_env("recsys", catalog=catalog, titles=titles)
    turns = ("<think><search>tapes</search>", f"<lookup>{sid(1, 2, 4)}</lookup>", "<lookup>x</lookup>")
    episode, _ = await play(tokenizer, *turns, "</think>", sid(9, 9, 9), env=env, task=TASK)
    found, looked_up, unknown = episode.segments[1:6:2]
    assert f"{sid(1, 2, 3, marked=True)} Blue tape" in found.text and "Red glue" in looked_up.text
    assert tokenizer.single_id("<s_c_3>") in found.ids and tokenizer.eos_id not in found.ids
    assert ("No such item" in unknown.text, episode.reward, episode.metrics["pass_rate"]) == (True, 0, 0)
    unclosed, _ = await play(tokenizer, turns[0], GOLD, env=env, task=TASK)
    assert unclosed.reward == 0


async def test_an_episode_resumes_in_the_middle_of_its_sid(tokenizer):
    first, _ = await play(tokenizer, "<think></think>", Abort(["<s_a_1>"]), env="recsys", task=TASK)
    saved = Trajectory.from_json(first.to_json())
    episode, _ = await play(tokenizer, "<s_b_2><s_c_3>junk", env="recsys", task=TASK, resume=saved)
    assert (episode.reward, episode.text[-len(GOLD) :]) == (1, GOLD)


@pytest.mark.parametrize("with_catalog", [False, True])
async def test_a_tokenizer_without_the_tokens_is_told_how_to_get_them(smol, catalog, with_catalog):
    with pytest.raises(InputError, match=r"no single token for <s_a_1>.*rollgym add-sids"):
        await play(smol, GOLD, env=make_env("recsys", catalog=catalog if with_catalog else None), task=TASK)


def test_add_sids_makes_a_model_that_can_play(cli, catalog, tiny_model, tmp_path):
    assert "Added 10 tokens" in cli("add-sids", tiny_model, "--catalog", catalog, "--out", tmp_path / "m")[1]
    tasks = write_rows(tmp_path / "inter.json", [{"u": [3, 4, 5]}])
    options = ["--set", f"catalog={catalog}", "--set", "think=false", "--set", "constrained=true"]
    assert (
        cli(
            "run",
            "recsys",
            "--tasks",
            tasks,
            "--policy",
            f"hf:{tmp_path}/m",
            "--out",
            tmp_path / "run",
            *options,
        )[0]
        == 0
    )
    assert read_run(tmp_path / "run")[0]["metrics"]["valid"] == 1


@pytest.mark.parametrize(("rule", "head"), [("left", 0), ("middle", 10), ("right", 21)])
async def test_an_overlong_prompt_is_cut_where_asked(tokenizer, rule, head):
    whole = (await play(tokenizer, GOLD, env="recsys", task=TASK))[0].prompt
    episode, _ = await play(
        tokenizer, GOLD, env=make_env("recsys", max_prompt_tokens=21, overlong=rule), task=TASK
    )
    assert episode.prompt == whole[:head] + whole[len(whole) - 21 + head :]
    assert episode.prompt_cut == len(whole) - 21


@pytest.mark.parametrize(("rule", "episodes", "counts"), [("filter", 2, (1, 0)), ("left", 4, (0, 1))])
def test_a_run_reports_its_overlong_prompts(cli, sid_model, tmp_path, rule, episodes, counts):
    tasks = write_rows(tmp_path / "rows.jsonl", [onerec_row("long", [(1, 2, 4)] * 30), onerec_row()])
    script = write_rows(tmp_path / "script.jsonl", [{"response": GOLD}])
    command = [
        "run",
        "recsys",
        "--tasks",
        tasks,
        "--policy",
        f"script:{script}",
        "--tokenizer",
        sid_model,
        "-n",
        2,
    ]
    for _ in ("first", "resumed"):
        status, out, _ = cli(
            *command, "--out", tmp_path / "run", "--max-prompt-tokens", 99, "--overlong", rule
        )
        assert status == 0 and "{} tasks filtered out, {} cut".format(*counts) in out
    assert len(read_run(tmp_path / "run")) == episodes
    status, _, err = cli(*command, "--out", tmp_path / "other", "--max-prompt-tokens", 99)
    assert status == 2 and "over the limit of 99" in err and "video/long" in err


async def test_a_policy_that_cannot_be_constrained_is_refused_at_the_start(catalog, tokenizer):
    env = make_env("recsys", catalog=catalog, constrained=True)
    with pytest.raises(InputError, match="cannot constrain"):
        await Engine(Replay(), env, tokenizer=tokenizer, limits=Limits()).__aenter__()


def test_gymnasiums_checker_passes(catalog):
    with gymnasium.make("rollgym/RecSys-v0", tasks=[TASK], catalog=catalog) as env:
        check_env(env.unwrapped)
        env.reset()
        assert env.step("<think></think>")[0] == "\n<|sid_begin|>"
        assert env.step(GOLD)[1:3] == (1, True)


async def test_a_history_of_item_ids_is_shown_as_sids(catalog, tokenizer):
    task = RecSys.task_from_row({"history": [1, 2], "item_id": 0}, 0)
    episode, _ = await play(tokenizer, GOLD, env=make_env("recsys", catalog=catalog), task=task)
    assert sid(1, 2, 4, marked=True) + sid(1, 2, 9, marked=True) in tokenizer.decode(episode.prompt)
    assert episode.notes == {"gold": episode.answer} and episode.reward == 1


@pytest.mark.parametrize(
    ("history", "message"),
    [({"history_item_sid": ["<a_1><b_2><c_3>"]}, "in its history"), ({"history": [1]}, "catalog=FILE")],
)
async def test_a_history_that_cannot_be_shown_is_refused(tokenizer, history, message):
    with pytest.raises(InputError, match=message):
        await play(tokenizer, GOLD, env="recsys", task=RecSys.task_from_row({**history, "item_sid": GOLD}, 0))


async def test_the_sid_turn_does_not_complete_a_sid_that_the_thought_began(tokenizer):
    env = make_env("recsys", think_tokens=9, reward="pass_rate")
    episode, _ = await play(tokenizer, f"<think>{GOLD}", "<s_c_3>", env=env, task=TASK)
    assert (episode.segments[0].text, episode.reward) == ("<think>" + sid(1, 2), 0)


def test_add_sids_keeps_the_models_precision(cli, catalog, tokenizer, tmp_path):
    random_model().bfloat16().save_pretrained(tmp_path / "in")
    tokenizer.source.save_pretrained(tmp_path / "in")
    assert cli("add-sids", tmp_path / "in", "--catalog", catalog, "--out", tmp_path / "out")[0] == 0
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(("reply", "answer"), [(sid(2, 9, 4, marked=True) + GOLD, sid(2, 9, 4)), ("?", None)])
async def test_the_answer_is_the_first_sid_after_the_thought(reply, answer):
    async with make_env("recsys").open(scoring=True) as pool:
        reward = await grade_response(pool.new(), TASK, f"<think>{GOLD}</think>{reply}")
    assert reward.answer == answer


@pytest.mark.parametrize("pair", ["item", "sid"])
async def test_sids_spelled_as_in_the_paper_play_with_the_rows_own_delimiters(catalog, tmp_path, pair):
    def respelled(text):
        return text.replace("<s_", "<item_").replace("<|sid_", f"<|{pair}_")

    (path := tmp_path / "index.json").write_text(respelled(catalog.read_text()))
    tokenizer = sid_tokenizer(path)
    assert tokenizer.single_id("<|item_begin|>") is not None
    tokenizer.source.add_tokens(["<|sid_begin|>"])
    tokenizer = type(tokenizer)(tokenizer.source)
    task = RecSys.task_from_row(json.loads(respelled(json.dumps(onerec_row()))), 0)
    env = make_env("recsys", catalog=path)
    for written, reward in [(GOLD, 1), (sid(9, 9, 3), 0)]:
        episode, _ = await play(tokenizer, "<think>hm</think>", respelled(written), env=env, task=task)
        assert (episode.segments[1].text, episode.reward) == (f"\n<|{pair}_begin|>", reward)
