"""verl's own trainer loops over our agent loop. A prompt lists what becomes of its group's episodes."""

import json
import math
import re
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from verl.experimental.teacher_loop import teacher_manager

from rollgym import InputError, RollgymError, Unavailable
from tests.installed.told import OUTAGE, Told
from tests.installed.verl_cpu.launch import MANAGER, MODES, ROLLOUT
from tests.installed.verl_in_process import TOLD, Verl
from tests.support import read_run
from tests.support.chat import FakeChat, verdict
from tests.support.serving import serve
from tests.trainers.scenes import RANKED_ADVANTAGES, Duel

pytestmark = pytest.mark.usefixtures("close_players")
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
both_trainers = pytest.mark.parametrize("mode", [MODES["sync"], MODES["legacy"]], ids=["v1", "legacy"])
v1_modes = pytest.mark.parametrize("mode", [MODES["sync"], MODES["async"]], ids=["sync", "async"])
OTHER, RESTARTING = "tests.installed.told:Other", "tests.installed.told:Restarting"
MASKING = "tests.installed.told:mask_if_told"
FILTER = "algorithm.filter_groups.enable=True"


@pytest.fixture
def verl(tiny_model, tmp_path, monkeypatch):
    return Verl(tiny_model, tmp_path, monkeypatch)


def advantages(update):
    return sorted((row.text, round(row.advantage, 5)) for row in update if row.advantage is not None)


@every_mode
async def test_failed_and_masked_episodes_are_in_no_baseline(verl, mode):
    loops = [verl.loop(shape=MASKING)]
    trained = await verl.fit(["1 0 down masked", "1 down 0 masked"], *mode, loops=loops)
    assert advantages(trained.updates[0]) == [("0", -0.70711)] * 2 + [("1", 0.70711)] * 2
    assert trained.steps[1]["rollgym/failed"] == 0.25 and trained.steps[1]["rollgym/seconds/model/share"] > 0


@both_trainers
@pytest.mark.parametrize(
    "estimator, low, high",
    [
        ("rloo", -1, 1),
        ("opo", -0.5, 0.5),
        ("grpo_passk", 0, 1.41421),
        ("reinforce_plus_plus_baseline", -0.86603, 0.86603),
    ],
)
async def test_verls_own_estimators_see_graded_episodes_only(verl, mode, estimator, low, high):
    rows, loops = ["3 2 down masked", "5 down down masked"], [verl.loop(shape=MASKING)]
    trained = await verl.fit(rows, *mode, f"algorithm.adv_estimator={estimator}", loops=loops)
    # The only one left of its group has nothing to be compared with.
    assert dict(advantages(trained.updates[0])) == pytest.approx({"2": low, "3": high, "5": 0}, abs=1e-4)


@every_mode
async def test_a_failed_episode_is_in_none_of_verls_means_and_the_range_is_logged(verl, mode):
    settings = *mode, f"{ROLLOUT}.val_kwargs.n=2"
    # The rows have the same rewards, since the asynchronous trainer takes whichever groups end first.
    trained = await verl.fit(["3 2 down 2.5", "2.5 down 3 2"], *settings, validation=["1 1", "0.25 down"])
    step, before = trained.steps[1], trained.steps[0]
    assert step["critic/score/mean"] == step["critic/rewards/mean"] == step["rollgym/reward"] == 2.5
    assert step["critic/score/min"] == 2
    assert (step["rollgym/reward_low"], step["rollgym/reward_high"]) == (15 / 8, 21 / 8)
    assert before["val-core/told/reward/mean@2"] == before["val-aux/told/told/mean@2"] == 0.75
    assert [before[f"val-aux/told/reward_{end}/mean@2"] for end in ("low", "high")] == [2.25 / 4, 3.25 / 4]


@both_trainers
async def test_a_source_whose_episodes_all_fail_has_no_mean_and_acc_counts_no_failure(verl, mode):
    rows = [{"prompt": "down", "data_source": "out"}, "1", "down", "1"]
    loops = [verl.loop(env="tests.installed.told:Accurate")]
    before = (await verl.fit(["1 0", "0 1"], *mode, loops=loops, validation=rows)).steps[0]
    assert before["val-core/told/acc/mean@1"] == 1
    out = {name.split("/")[2]: value for name, value in before.items() if "/out/" in name}
    assert out == {"failed": 1, "reward_low": 0, "reward_high": 1}


@both_trainers
async def test_a_refused_episode_is_left_out_and_not_tried_again(verl, mode):
    trained = await verl.fit(["1 0 refused 0", "0 1"], *mode, loops=[verl.loop(retries=2)])
    assert trained.steps[1]["rollgym/failed"] == 1 / 8 and len(verl.server.words) == 8
    assert [each["fault"] for each in read_run(verl.record) if each["status"] == "failed"] == ["setup"]


async def test_an_episode_that_outgrows_the_models_context_is_truncated_and_graded(verl):
    context = 48
    verl.server.context = context
    setting = f"+actor_rollout_ref.model.override_config.max_position_embeddings={context}"
    trained = await verl.fit(["1+1+1+1", "0"], setting)
    assert trained.steps[1]["rollgym/failed"] == 0
    assert {each["reason"] for each in read_run(verl.record) if each["reward"]} == {"context"}


@pytest.mark.parametrize("words, status", [(25, "completed"), (400, "truncated")])
async def test_a_later_prompt_over_verls_lengths_does_not_fail_its_episode(verl, monkeypatch, words, status):
    monkeypatch.setattr(Told, "again", "top " * words)
    trained = await verl.fit(["-1/2 0", "0"], loops=[verl.loop(env=RESTARTING)])
    assert {each["status"] for each in read_run(verl.record) if each["reward"]} == {status}
    assert dict(advantages(trained.updates[0]))["-1/2"] < 0


@both_trainers
async def test_each_episode_is_recorded_with_its_step_sample_and_split(verl, mode):
    # Validation samples as training does, and has a row too few for the two workers.
    settings = "trainer.total_training_steps=2", f"{ROLLOUT}.val_kwargs.temperature=1.0"
    await verl.fit(["1 0 silent 0", "0 0 1 silent"], *mode, *settings, validation=["1", "0", "silent"])
    places = sorted((each["split"], each["step"], each["sample"]) for each in read_run(verl.record))
    training = [("train", step, sample) for step in (1, 2) for sample in (0, 0, 1, 1, 2, 2, 3, 3)]
    assert places == training + [("validation", 0, 0)] * 3


async def test_a_failed_episode_is_as_fresh_as_its_step(verl):
    trained = await verl.fit(["1 0 silent 0", "0 0 1 down"], "trainer.total_training_steps=2")
    for step in trained.steps.values():
        assert [step[f"training/off_policy/trajectory_staleness/{end}"] for end in ("min", "max")] == [0, 0]


@both_trainers
@pytest.mark.parametrize("routing", ["agent_name", "mix"])
async def test_workers_that_play_different_environments_need_no_list_of_metrics(verl, mode, routing):
    rows = [{"prompt": "1 0", "data_source": "a"}, {"prompt": "2 down 4 6", "data_source": "b"}]
    loops = [verl.loop(env="mix", options={"routes": {"a": {"env": TOLD}, "b": {"env": OTHER}}})]
    if routing == "agent_name":
        rows[1]["agent_name"] = "second"
        loops = [verl.loop(), verl.loop("second", env=OTHER)]
    trained = await verl.fit(rows, *mode, loops=loops, validation=rows)
    before, step = trained.steps[0], trained.steps[1]
    assert (before["val-aux/a/told/mean@1"], before["val-aux/b/other/mean@1"]) == (1, 2)
    assert "val-aux/a/other/mean@1" not in before
    assert (step["rollgym/told"], step["rollgym/other"]) == (0.5, 4)
    assert len(read_run(verl.record)) == 2 + 8


async def test_a_legacy_validation_in_batches_keeps_to_one_set_of_metrics(verl):
    rows = [{"prompt": "1", "agent_name": name} for name in ("rollgym", "rollgym", "second", "second")]
    loops = [verl.loop(), verl.loop("second", env=OTHER)]
    settings = *MODES["legacy"], "data.val_batch_size=2", "trainer.test_freq=1"
    trained = await verl.fit(rows, *settings, loops=loops, validation=rows)
    assert trained.steps[1]["val-aux/told/other/mean@1"] == 1


async def test_a_listed_metric_is_in_the_first_legacy_validation_in_batches(verl):
    rows = [{"prompt": "1", "agent_name": name} for name in ("rollgym", "rollgym", "second", "second")]
    loops = [verl.loop(metrics=["other"]), verl.loop("second", env=OTHER)]
    trained = await verl.fit(rows, *MODES["legacy"], "data.val_batch_size=2", loops=loops, validation=rows)
    assert trained.steps[0]["val-aux/told/other/mean@1"] == 1


async def test_gdpo_trains_on_a_metric_that_a_failed_episode_lacks(verl):
    settings = "algorithm.adv_estimator=gdpo", "+algorithm.gdpo_reward_keys=[told]"
    trained = await verl.fit(["1 0 down 0", "0"], *MODES["legacy"], *settings)
    assert max(advantages(trained.updates[0]), key=lambda pair: pair[1])[0] == "1"
    assert all(map(math.isfinite, (value for row in trained.updates[0] for value in row.advantages)))


@every_mode
async def test_rows_that_would_never_reach_rollgym_are_refused(verl, mode):
    with pytest.raises(InputError, match=r"would play no episode.*default_agent_loop=rollgym"):
        await verl.fit(["1 0", "0 1"], *mode, f"{ROLLOUT}.agent.default_agent_loop=single_turn_agent")


async def test_a_loop_that_the_rows_name_in_place_of_ours_is_pointed_out(verl, caplog):
    await verl.fit(["1 0", {"prompt": "0 1", "agent_name": "missing"}])
    assert "rollgym does not play the rows whose `agent_name` is missing" in caplog.text
    assert verl.trained.steps[1]["rollgym/failed"] == 0.5


@v1_modes
@pytest.mark.parametrize("flat", ["1 1 1 down", "1 1 1 masked", "down down down 1", "masked"])
async def test_a_group_that_is_flat_but_for_a_left_out_episode_does_not_pass_the_filter(verl, mode, flat):
    trained = await verl.fit([flat, "2 3 down 2"], *mode, FILTER, loops=[verl.loop(shape=MASKING)])
    assert {row.text for row in trained.updates[0]} == {"2", "3", ""}
    assert trained.steps[1]["training/filter_groups/evicted_samples"] >= 1


@pytest.mark.parametrize("metric, texts", [("reward", {"1", "1.0", "2", "3"}), ("env_reward", {"2", "3"})])
async def test_the_filter_may_look_at_the_reward_before_shaping(verl, metric, texts):
    loops = [verl.loop(shape="overlong_penalty(limit=8, buffer=8)")]
    trained = await verl.fit(
        ["1 1.0", "2 3"], FILTER, f"algorithm.filter_groups.metric={metric}", loops=loops
    )
    assert {row.text for row in trained.updates[0]} == texts


@pytest.mark.parametrize("mode", [*MODES.values(), [FILTER]], ids=[*MODES, "filter"])
@pytest.mark.parametrize("validating", [False, True])
async def test_a_lasting_outage_stops_training_and_names_the_service(verl, mode, validating):
    rows, loops = ["down 1 down down", "down"], [verl.loop(max_failures=3)]
    with pytest.raises(Unavailable, match=f"tries failed: {OUTAGE}"):
        await verl.fit(rows, *mode, loops=loops, validation=["down"] * 4 if validating else None)
    assert not verl.trained.steps and not verl.trained.updates


async def test_the_episodes_that_stop_training_are_recorded(verl):
    with pytest.raises(Unavailable):
        await verl.fit(["down", "1 down"], loops=[verl.loop(max_failures=2)])
    assert Counter(each.get("fault") for each in read_run(verl.record)) == {None: 2, "service": 6}


@every_mode
async def test_losing_exactly_half_of_each_step_stops_training(verl, mode):
    with pytest.raises(Unavailable, match=f"3 steps in a row, and 4 of 8 in the last: {OUTAGE}"):
        await verl.fit(["1 down 0 down", "down 1 down 0"], *mode, "trainer.total_training_steps=4")
    assert list(verl.trained.steps) == [1, 2]


@every_mode
@pytest.mark.parametrize(
    "rows, error, message",
    [
        (["down", "masked down"], Unavailable, f"6 of its 8 episodes failed: {OUTAGE}"),
        (["masked", "masked"], InputError, "all 8 episodes are masked"),
    ],
)
async def test_a_step_with_nothing_to_train_says_why(verl, mode, rows, error, message):
    # Without a batch sampled ahead, the asynchronous trainer's first step is these rows.
    settings = *mode, "trainer.v1.colocate_async.num_warmup_batches=0"
    with pytest.raises(error, match=message):
        await verl.fit(rows, *settings, loops=[verl.loop(shape=MASKING)])


@v1_modes
@pytest.mark.parametrize(
    "settings, message",
    [({}, "KeyError.*a bug"), ({"env": "search-r1", "options": {"retriever": "none.jsonl"}}, r"none\.jsonl")],
)
async def test_any_error_in_a_v1_worker_stops_the_trainer(verl, mode, settings, message):
    with pytest.raises(RollgymError, match=message):
        await verl.fit(["1 bug", "0 bug"], *mode, loops=[verl.loop(**settings)])


async def test_an_error_that_an_earlier_run_left_in_the_queue_is_forgotten(verl):
    with pytest.raises(RollgymError):
        await verl.fit(["bug", "bug"], loops=[verl.loop(record=None)])
    verl.queue.tags["train"].clear()
    assert (await verl.fit(["1 0", "0 1"])).steps[1]["rollgym/reward"] == 0.5


@both_trainers
@pytest.mark.parametrize("ranks", [1, 2])
async def test_no_mini_batch_is_without_a_token_to_train(verl, mode, ranks):
    verl.ranks = ranks
    rows = ["1 down down 0", "down", "down", "down"]
    trained = await verl.fit(rows, *mode, "actor_rollout_ref.actor.ppo_mini_batch_size=1")
    [update] = trained.updates
    assert advantages(update) == [("0", -0.70711), ("1", 0.70711)]
    # Each rank takes an equal run of the rows, and a mini-batch of 4 is a slice of each run.
    tokens = torch.tensor([sum(row.mask) for row in update]).reshape(ranks, -1, 4 // ranks)
    assert tokens.sum((0, 2)).all()


@both_trainers
async def test_a_report_on_verls_dump_agrees_with_what_was_logged(verl, mode, cli):
    dump = verl.folder / "dump"
    trained = await verl.fit(["1 0 down 1", "down 0 0 0"], *mode, f"trainer.rollout_data_dir={dump}")
    [run] = json.loads(cli("report", dump, "--json")[1])["runs"]
    [section] = run["sections"].values()
    assert (section["counts"]["tasks"], section["counts"]["episodes"]) == (2, 8)
    assert section["counts"]["failed"] / 8 == trained.steps[1]["rollgym/failed"] == 0.25


async def test_an_episode_of_three_sequences_counts_once(verl):
    loops = [verl.loop(env=RESTARTING)]
    rows = ["1 0 0 0", "1/3 0 0 0"]
    trained = await verl.fit(rows, loops=loops)
    # Two groups differ only in that one episode restarts twice.
    assert advantages(trained.updates[0]) == [("0", -0.5)] * 6 + [("1", 1.5)] + [("1/3", 1.5)] * 3
    step = trained.steps[1]
    assert (step["rollgym/reward"], step["rollgym/failed"]) == (0.25, 0)


async def test_an_episodes_kl_penalty_is_the_same_however_it_is_split(verl):
    settings = "algorithm.use_kl_in_reward=True", "algorithm.kl_ctrl.kl_coef=0.1"
    # Both words are said in 12 tokens: one three times, and the other once.
    rows = ["1/3 1.000000000 0 0", "0"]
    trained = await verl.fit(rows, *settings, loops=[verl.loop(env=RESTARTING)])
    by_text = dict(advantages(trained.updates[0]))
    assert by_text["1/3"] == by_text["1.000000000"] > 0
    assert trained.steps[1]["actor/reward_kl_penalty"] > 0


@v1_modes
async def test_sequences_and_their_padding_leave_failures_and_masks_as_they_are(verl, mode, cli):
    loops = [verl.loop(env=RESTARTING, shape=MASKING)]
    dump = verl.folder / "dump"
    rows = ["1/3 0/2 down masked", "0/2 masked 1/3 down"]
    trained = await verl.fit(rows, *mode, f"trainer.rollout_data_dir={dump}", loops=loops, validation=rows)
    assert advantages(trained.updates[0]) == [("0/2", -0.70711)] * 4 + [("1/3", 0.70711)] * 6
    assert trained.steps[1]["rollgym/failed"] == 0.25
    assert trained.steps[0]["val-aux/told/score/mean@1"] == 0.5
    assert cli("audit", verl.record)[0] == 0


async def test_an_agent_that_calls_the_policy_over_http_is_trained_on_its_exact_tokens(verl, cli):
    trained = await verl.fit(["1 0 0 0", "5"], loops=[verl.loop(env="tests.installed.told:Agent")])
    # The first sequence has two replies, and the second has one.
    wrong, right = [("0", -0.5)] * 3 + [("00", -0.5)] * 3, [("1", 1.5), ("11", 1.5)]
    assert advantages(trained.updates[0]) == wrong + right + [("5", 0)] * 4 + [("55", 0)] * 4
    assert trained.steps[1]["rollgym/turns"] == 3
    assert cli("audit", verl.record)[0] == 0


@pytest.mark.parametrize(
    "settings, advice",
    [
        (MODES["legacy"], "trainer.use_v1=True"),
        (["algorithm.adv_estimator=rloo"], "rloo would take each for an episode"),
        (["algorithm.adv_estimator=reinforce_plus_plus"], "adv_estimator=rollgym_grpo"),
    ],
)
async def test_several_sequences_are_refused_where_they_cannot_be_trained(verl, settings, advice):
    with pytest.raises(InputError, match=f"several sequences.*{advice}"):
        await verl.fit(["1", "0"], *settings, loops=[verl.loop(env=RESTARTING)])
    assert not verl.server.words


@both_trainers
async def test_a_turns_reward_lies_on_its_last_token_for_an_estimator_that_reads_it(verl, mode):
    trained = await verl.fit(["1+2+4", "0"], *mode, "algorithm.adv_estimator=reinforce_plus_plus")
    row = next(row for row in trained.updates[0] if row.text == "1+2+4" * 3)
    last_tokens = [at for at, kept in enumerate(row.mask) if kept and not any(row.mask[at + 1 : at + 2])]
    assert {at: score for at, score in enumerate(row.scores) if score} == dict(
        zip(last_tokens, [1, 2, 4], strict=True)
    )
    # What a turn has been paid is no part of a later turn's return.
    first, second, third = (row.advantages[at] for at in last_tokens)
    assert (first - second) / (second - third) == pytest.approx(1 / 2, rel=1e-4)


async def test_equal_sums_of_different_turn_rewards_give_no_advantage(verl):
    trained = await verl.fit(["0.1+0.2+0.4 0.4+0.1+0.2 0.7", "0"])
    assert {row.advantage for row in trained.updates[0]} == {0}


async def test_a_teacher_is_asked_about_the_exact_tokens(verl, monkeypatch):
    async def teach(sequence_ids, **_):
        ids = torch.tensor(sequence_ids)[:, None]
        return ids, torch.zeros(ids.shape)

    teacher = SimpleNamespace(compute_teacher_logprobs_single=teach)
    monkeypatch.setattr(teacher_manager, "AsyncTeacherLLMServerManager", lambda **_: teacher)
    trained = await verl.fit(["1+2 down 0 0", "0 1"], "distillation.enabled=True")
    for row in trained.updates[0]:
        assert torch.equal(row.fields["teacher_ids"][:, 0], row.fields["input_ids"])
    with pytest.raises(InputError, match=r"several sequences.*Turn off distillation"):
        await verl.fit(["1", "0"], "distillation.enabled=True", loops=[verl.loop(env=RESTARTING)])


async def test_the_loop_plays_nothing_without_our_manager_where_plug_ins_are_turned_off(verl):
    with pytest.raises(InputError, match=r"needs its manager.*hooks\.LegacyManager"):
        await verl.fit(["1 0", "0 1"], "trainer.use_v1=False", f"{MANAGER}=null")
    assert not verl.server.words


@both_trainers
async def test_where_indexes_start_is_decided_over_the_training_file(verl, mode):
    rows = [{"prompt": "1 0 1 0", "choices": ["x", "y", "z"], "answer": gold} for gold in (0, 3)]
    with pytest.raises(RollgymError, match=r"train\.parquet, row 1 counts from 0, and .*row 2 from 1"):
        await verl.fit(rows, *mode)


@v1_modes
async def test_each_role_is_compared_with_the_same_role(verl, mode):
    verl.ranks = 2  # so that the rows are padded
    trained = await verl.fit(
        ["a", "b"],
        *mode,
        FILTER,
        "algorithm.filter_groups.metric=reward",
        loops=[verl.loop(env="tests.trainers.scenes:Duel")],
        validation=["c"],
    )
    rows = [row for update in trained.updates for row in update if row.advantage is not None]
    roles = [re.search(r"(\w+) moves", verl.tokenizer.decode(row.fields["prompts"]))[1] for row in rows]
    assert Counter(roles) == {"white": 8, "black": 10}
    assert sorted(sum(row.scores) for row in rows) == sorted([0, 0, 0, 0, 1, 1, 1, 3, 3] * 2)
    expected = [Duel.ADVANTAGES[role, sum(row.scores)] for role, row in zip(roles, rows, strict=True)]
    assert [row.advantage for row in rows] == pytest.approx(expected, abs=1e-4)
    assert (
        trained.steps[0]["val-core/told/reward/mean@1"] == 0.5
        and trained.steps[1]["rollgym/black/reward"] == 1
    )


@v1_modes
async def test_a_group_that_a_judge_ranks(verl, mode, tmp_path):
    def prefer_the_lower(body):
        first, second = (
            json.loads(body["messages"][1]["content"])[name][0]["content"] for name in ("first", "second")
        )
        return verdict(body, "first" if first < second else "second")

    with serve(FakeChat(prefer_the_lower)) as api:
        judge = f"import rollgym\nrank = rollgym.RankingJudge(rollgym.ChatModel({api.base!r}), 'It is low.')"
        (tmp_path / "judges.py").write_text(judge)
        loops = [verl.loop(group_shape=f"{tmp_path}/judges.py:rank")]
        trained = await verl.fit(["1 9 2 2", "2 2 9 1"], *mode, loops=loops)
    expected = sorted(zip("1922" * 2, RANKED_ADVANTAGES * 2, strict=True))
    assert advantages(trained.updates[0]) == expected
    assert {(each["metrics"]["env_reward"], each["reward"]) for each in read_run(verl.record)} == {
        (1, 1),
        (9, 0),
        (2, 0.5),
    }


async def test_a_group_shape_is_refused_where_a_group_may_span_workers(verl):
    with pytest.raises(InputError, match=r"`group_shape` needs trainer\.use_v1"):
        await verl.fit(
            ["1 0", "0 1"], *MODES["legacy"], loops=[verl.loop(group_shape="tests.trainers.scenes:by_rank")]
        )


async def test_a_bug_in_one_episode_does_not_leave_its_group_waiting(verl):
    with pytest.raises(Exception, match="could not convert"):
        await verl.fit(["1 0 word 1", "0 1"], loops=[verl.loop(group_shape="tests.trainers.scenes:by_rank")])
