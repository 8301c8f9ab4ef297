"""slime's own rollouts, filters, evaluation and conversion, over a stand-in server."""

import math
import re
from collections import Counter
from itertools import count

import pytest
import yaml
from aiohttp import web

from rollgym import InputError, ServerError, TransformersPolicy, Unavailable
from rollgym.core.text import fenced
from rollgym.rollout.trajectory import decode
from tests.installed.slime_setup import FILTER, FULLY_ASYNC, FakeRouter, needs_slime, slime_job
from tests.support import CORPUS, read_run, write_rows
from tests.support.models import random_model
from tests.support.recsys import onerec_row, sid_tokenizer, write_catalog
from tests.support.retriever import FakeRetriever
from tests.support.serving import serve, until
from tests.support.sglang import searcher
from tests.support.task_folders import SOLVE, write_task
from tests.trainers.reports import check_report_agrees
from tests.trainers.scenes import (
    RANKED_ADVANTAGES,
    Duel,
    Forking,
    Scripted,
    Walkover,
    by_rank,
    mask_marked,
    mix_routes,
    mix_rows,
)

pytestmark = needs_slime
SCRIPTED = {"env": Scripted, "shape": mask_marked}
RESTARTING = SCRIPTED | {"options": {"restarts": True}}
DISTIL = "slime.rollout.on_policy_distillation"


@pytest.fixture
def router(smol):
    """Each reply is different, so a token can be traced to its request."""
    numbers = count(1000)
    with serve(FakeRouter(smol, lambda body: [next(numbers) for _ in range(4)])) as server:
        yield server


@pytest.fixture
def job(tmp_path, router):
    """Takes rollgym's settings, the fates of each row's group, and slime's flags."""
    Scripted.begun.clear()

    def make(settings, fates, *flags, folder=tmp_path, **overrides):
        rows = [{"prompt": f"Row {n}.", "reward_model": fate} for n, fate in enumerate(fates)]
        return slime_job(folder, router.url, settings, rows, *flags, **overrides)

    return make


def trained_tokens(data):
    rows = zip(data["tokens"], data["loss_masks"], strict=True)
    return [token for ids, mask in rows for token, on in zip(ids[-len(mask) :], mask, strict=True) if on]


def hold_up(router, *, stalls, first_row_may_end):
    """A request whose text `stalls` waits in mid-turn for an abort. The first row's group ends the step."""
    generate = router._generate

    async def held(body):
        text = router.tokenizer.decode(body["input_ids"])
        if "Row 0" in text:
            await until(first_row_may_end)
        router.stall_after = 2 if stalls(text) else None
        return await generate(body)

    router._generate = held


def by_episode(data, key):
    """The value that all of an episode's samples have."""
    values = {}
    for index, value in zip(data["sample_indices"], data[key], strict=True):
        assert values.setdefault(index, value) == value
    return list(values.values())


def test_an_episode_of_three_sequences_leaves_the_advantages_as_they_are(job, tmp_path):
    def step(name, settings, fates, slimes_own_rule=False):
        (tmp_path / name).mkdir()
        two = ("--rollout-batch-size", 2, "--over-sampling-batch-size", 2, "--global-batch-size", 8)
        with job(settings, fates, *two, folder=tmp_path / name) as running:
            if slimes_own_rule:
                running.manager.custom_reward_post_process_func = None
            return running.step(0), running.logged["rollout"][0], running.args

    stock, stock_log, _ = step("one", SCRIPTED, ["1 0 0.5 0", "0 1 1 1"], slimes_own_rule=True)
    data, log, args = step("three", RESTARTING, ["1* 0 0.5 0", "0 1 1 1"])

    assert data["sample_indices"] == [0, 0, *range(8)]
    assert by_episode(data, "rewards") == pytest.approx(stock["rewards"], abs=1e-6) and data["rewards"][0] > 1
    for name in ("reward", "turns", "flat_groups"):
        assert log[f"rollout/rollgym/{name}"] == stock_log[f"rollout/rollgym/{name}"]
    # Every sampled token is trained once, and the loss divides by the tokens of the whole episode.
    assert len(set(trained_tokens(data))) == len(trained_tokens(data)) == 8 * 12
    assert (
        by_episode(data, "rollout_mask_sums") == [12] * 8 and len(set(by_episode(data, "rollout_ids"))) == 8
    )
    recorded = map(decode, (tmp_path / "three/run/trajectories.jsonl").read_bytes().splitlines())
    sequences = [each.prompt_ids + each.response_ids for record in recorded for each in record.sequences]
    assert sorted(data["tokens"]) == sorted(sequences)

    from slime.utils.dp_schedule import build_dp_schedule

    layout = {"dp_size": 2, "cp_size": 1, "vpp_size": 1, "microbatch_group_size_per_vp_stage": 1}
    lengths = list(map(len, data["tokens"]))
    shares, *_ = build_dp_schedule(
        args, layout, lengths, global_batch_size=8, rollout_indices=data["rollout_ids"]
    )
    assert sorted(shares[0] + shares[1]) == list(range(10))


@pytest.mark.parametrize("flags", [(), ("--reward-key", "score")])
@pytest.mark.parametrize("settings, star", [(SCRIPTED, ""), (RESTARTING, "*")])
def test_a_flat_group_with_an_episode_left_out_does_not_pass_the_filter(job, settings, star, flags):
    flat = ["fail 0.1 0.1 0.1", f"1{star} 1 1 mask{star}", "mask fail fail 1", "mask fail mask fail"]
    varied = f"1{star} mask{star} fail 0"
    with job(settings, [*flat, varied], "--dynamic-sampling-filter-path", FILTER, *flags) as running:
        data, log = running.step(0), running.logged["rollout"][0]
    assert sum(value for name, value in log.items() if "dynamic_filter/drop" in name) == 4
    assert by_episode(data, "rewards") == pytest.approx([0.7071, 0, 0, -0.7071], abs=1e-4)
    assert by_episode(data, "rollout_mask_sums") == [12, 0, 0, 12]
    assert (log["rollout/rollgym/failed"], log["rollout/rollgym/reward"]) == (0.25, 8 / 3)


@pytest.mark.parametrize("mask_old", [False, True])
def test_a_partial_rollout_resumes_episodes_with_several_sequences(job, router, tmp_path, mask_old):
    """Of the group that is put aside, two episodes have finished, one has failed and one is in mid-turn."""

    last_parts, record = count(), tmp_path / "run/trajectories.jsonl"
    hold_up(
        router,
        stalls=lambda text: "Part 3" in text and next(last_parts) == 1,
        first_row_may_end=lambda: router.running and record.read_bytes().count(b"\n") >= 3,
    )
    flags = ["--partial-rollout", "--over-sampling-batch-size", 2] + [
        "--mask-offpolicy-in-partial-rollout"
    ] * mask_old
    with job(RESTARTING, ["1 0 0 0", "1* 0* fail 0.5"], *flags) as running:
        running.step(0)
        [waiting] = running.manager.data_source.buffer
        statuses = [sample.status.value for sample in waiting]
        assert sorted(statuses) == ["aborted", "completed", "completed", "failed"]
        running.args.over_sampling_batch_size = 1
        data = running.step(1)
    assert data["sample_indices"] == [4, 4, 4, 5, 5, 5, 6, 6, 6, 7]  # the failed one is played anew
    assert by_episode(data, "raw_reward") == [1, 0, 1, 0.5]
    expected = [0, 0, 12, 0] if mask_old else [12] * 4
    expected[statuses.index("aborted")] = 2 if mask_old else 12
    assert by_episode(data, "rollout_mask_sums") == expected
    assert len(set(trained_tokens(data))) == sum(expected)


def test_the_fully_asynchronous_rollout_logs_our_metrics_and_takes_several_sequences(job):
    with job(RESTARTING, ["1* 0 fail 0.5"], *FULLY_ASYNC, sglang_server_concurrency=2) as running:
        data, log = running.step(0), running.logged["rollout"][0]
    assert len(data["tokens"]) == 6 and by_episode(data, "rewards") == pytest.approx([1, -1, 0, 0], abs=1e-4)
    assert (log["rollout/rollgym/reward"], log["rollout/rollgym/failed"]) == (0.5, 0.25)
    assert "rollout/response_len/mean" in log


@pytest.mark.parametrize(
    "flags", [(), ("--partial-rollout", "--dynamic-sampling-filter-path", FILTER), FULLY_ASYNC], ids=str
)
@pytest.mark.parametrize("service", ["retriever", "model"])
def test_a_lasting_outage_stops_training_and_names_the_service(tmp_path, smol, flags, service):
    with serve(FakeRouter(smol, searcher(smol))) as model, serve(FakeRetriever()) as retriever:
        options = {"retriever": retriever.url, "retriever_patience": 0}
        settings = {"env": "search-r1", "options": options, "max_failures": 4, "patience": 0}
        rows = [{"prompt": "Where?", "reward_model": "Corvane"}] * 4
        seeded = {"sglang_enable_deterministic_inference": True}  # so that groups pass the filter
        with slime_job(
            tmp_path, model.url, settings, rows, *flags, sglang_server_concurrency=2, **seeded
        ) as running:
            running.step(0)
            out = {"retriever": retriever, "model": model}[service]
            out.fault = lambda *_: web.Response(status=503)
            with pytest.raises(Unavailable, match=re.escape(out.url)):
                for number in range(1, 12):  # the fully asynchronous rollout has groups in stock
                    running.step(number)


@pytest.mark.parametrize("hooks", [True, False])
def test_a_wrong_setting_stops_the_fully_asynchronous_rollout(job, hooks):
    unhooked = dict.fromkeys(["custom_reward_post_process_path", "custom_rollout_log_function_path"])
    flags = (*FULLY_ASYNC, "--dynamic-sampling-filter-path", FILTER)
    with (
        job(RESTARTING, ["1 0"], *flags, **{} if hooks else unhooked) as running,
        pytest.raises(InputError, match="never calls --dynamic-sampling-filter-path"),
    ):
        running.step(0)


def test_evaluation_sets_stay_apart_and_their_samples_are_numbered(job, tmp_path):
    def rows(name, *fates, **columns):
        made = [{"prompt": f"Row {n}.", "reward_model": fate, **columns} for n, fate in enumerate(fates)]
        return str(write_rows(tmp_path / f"{name}.jsonl", made))

    easy, hard = rows("easy", "1* 1 0", "1 fail 1"), rows("hard", "0 0.5", data_source="nq")
    sets = {
        "easy": {"path": easy, "n_samples_per_eval_prompt": 3},
        "hard": {"path": hard, "n_samples_per_eval_prompt": 2},
        "again": {"path": hard, "n_samples_per_eval_prompt": 2},
        "cold": {"path": hard, "n_samples_per_eval_prompt": 4, "temperature": 0.1},
    }
    (tmp_path / "eval.yaml").write_text(yaml.safe_dump({"datasets": sets}))
    with job(RESTARTING, ["1"], "--eval-config", tmp_path / "eval.yaml") as running:
        log = running.evaluate(0)
    samples = {}
    for episode in read_run(tmp_path / "run"):
        samples.setdefault((episode["source"], episode["group"]), []).append(episode["sample"])
        assert (episode["segments"][0]["temperature"] == 0.1) == ("cold" in episode["source"])
    assert {key: sorted(numbers) for key, numbers in samples.items()} == {
        ("easy", "eval-easy-0"): [0, 1, 2],
        ("easy", "eval-easy-1"): [0, 1, 2],
        ("hard/nq", "eval-hard-0"): [0, 1],
        ("again/nq", "eval-again-0"): [0, 1],
        ("cold/nq", "eval-cold-0"): [0, 1, 2, 3],
    }
    # The episode of three sequences counts once, and the failed one not at all.
    assert log["eval/easy"] == pytest.approx(0.8) == log["eval/easy/rollgym/reward"]
    assert (log["eval/easy/rollgym/failed"], log["eval/cold"]) == (1 / 6, 0.25)


def test_without_our_log_flags_a_failed_episode_is_still_in_no_mean(job, tmp_path):
    sets = {"some": "1 fail fail", "all": "fail"}
    for name, fates in sets.items():
        rows = write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name, "reward_model": fates}])
        sets[name] = {"path": str(rows), "n_samples_per_eval_prompt": 3}
    (tmp_path / "eval.yaml").write_text(yaml.safe_dump({"datasets": sets}))
    unset = dict.fromkeys(["custom_rollout_log_function_path", "custom_eval_rollout_log_function_path"])
    with job(SCRIPTED, ["1 0 fail 1"], "--eval-config", tmp_path / "eval.yaml", **unset) as running:
        log = running.evaluate(0)
        running.step(0)
    assert log["eval/some"] == 1 and math.isnan(log["eval/all"])
    assert [log[f"eval/some/rollgym/reward_{end}"] for end in ("low", "high")] == [1 / 3, 1]
    step = running.logged["rollout"][0]
    assert [step[f"rollout/rollgym/reward_{end}"] for end in ("low", "high")] == [0.5, 0.75]


def test_in_deterministic_mode_a_row_gets_new_draws_in_each_epoch(job, router):
    with job(SCRIPTED, ["1 0"], sglang_enable_deterministic_inference=True) as running:
        for number in range(2):
            running.step(number)
    seeds = [body["sampling_params"]["sampling_seed"] for body in router.bodies]
    assert len(set(seeds)) == len(seeds) == 2 * 4 * 3


class FakeTeacher:
    """Gives each token a log-prob that shows which token it is."""

    def __init__(self):
        self.numbers, self.status, self.scores = count(), 200, True

    async def handle(self, request):
        first, *rest = (await request.json())["input_ids"]
        scored = [[None, first, None], *([-token, token, None] for token in rest)]
        meta = {"id": next(self.numbers), "input_token_logprobs": scored * self.scores}
        return web.json_response({"meta_info": meta}, status=self.status)


@pytest.fixture
def teacher():
    with serve(FakeTeacher()) as server:
        server.flags = ("--use-opd", "--opd-type", "sglang", "--rm-url", f"{server.url}/generate")
        yield server


_STOCK = ("--custom-reward-post-process-path", f"{DISTIL}.post_process_rewards")


@pytest.mark.parametrize(
    "settings, flags, advantages",
    [
        (SCRIPTED, (*_STOCK, "--custom-rm-path", f"{DISTIL}.reward_func"), [0, 0, 0, 0]),
        (RESTARTING, _STOCK, [0, 0, 0, 0]),
        (RESTARTING, (), [1, -1, 0, 0]),
    ],
    ids=["the stock recipe", "several sequences", "with the environment's reward"],
)
def test_on_policy_distillation_gets_the_teachers_log_probs(job, teacher, settings, flags, advantages):
    fates = "1* 0 fail 0.5" if settings is RESTARTING else "1 0 fail 0.5"
    with job(settings, [fates], *teacher.flags, *flags) as running:
        data = running.step(0)
    for tokens, mask, logprobs in zip(
        data["tokens"], data["loss_masks"], data["teacher_log_probs"], strict=True
    ):
        assert list(logprobs) == [-token for token in tokens[-len(mask) :]]
    assert by_episode(data, "rewards") == pytest.approx(advantages, abs=1e-4)
    assert running.logged["rollout"][0]["rollout/rollgym/reward"] == 0.5


@pytest.mark.parametrize("fault, error", [({"status": 503}, Unavailable), ({"scores": False}, ServerError)])
def test_a_teacher_that_is_out_or_is_no_teacher_is_named(job, teacher, fault, error):
    vars(teacher).update(fault)
    with (
        job(SCRIPTED | {"patience": 0}, ["1 0"], *teacher.flags) as running,
        pytest.raises(error, match=teacher.url),
    ):
        running.step(0)


def drop_the_first(args, groups):
    groups[0][0].remove_sample = True


def test_a_sample_filter_removes_all_of_an_episodes_sequences(job, monkeypatch):
    with job(RESTARTING, ["1* 0* 0 0"], "--rollout-sample-filter-path", "slime.drop_the_first") as running:
        monkeypatch.setattr("slime.drop_the_first", drop_the_first, raising=False)
        assert by_episode(running.step(0), "rollout_mask_sums") == [0, 12, 12, 12]


def test_a_reward_category_is_logged_though_a_failed_episode_has_none(job):
    with job(
        SCRIPTED, ["1 0 fail mask"], "--reward-key", "score", "--log-reward-category", "to_mask"
    ) as running:
        running.step(0)
    shares = {name: value for name, value in running.logged["rollout"][0].items() if "error_cat" in name}
    assert sorted(shares.values()) == [0.25, 0.25, 0.5] and shares["rollout/error_cat/None"] == 0.25


@pytest.mark.parametrize(
    "settings, flags, message",
    [
        (SCRIPTED, ["--custom-rm-path", "mine.reward"], "never be called.*`shape`"),
        (SCRIPTED, ["--rm-type", "dapo"], "--rm-type would never be used"),
        (SCRIPTED, ["--rm-url", "http://127.0.0.1:9", "--group-rm"], "(?s)--group-rm.*--rm-url is read only"),
        (SCRIPTED, ["--log-reward-category", "kind"], "also pass --reward-key"),
        (SCRIPTED, ["--reward-key", "to_mask"], "not on what `shape` gives"),
        (SCRIPTED, _STOCK, "need --use-opd"),
        (SCRIPTED, ["--use-opd", "--opd-type", "sglang"], "needs --rm-url"),
        (SCRIPTED | {"constrained_logprobs": True}, ["--use-tis"], "--use-tis needs the model's own"),
        (SCRIPTED, ["--log-passrate"], "--log-passrate would count a failed episode as wrong"),
        *(
            (SCRIPTED, [f"--custom-{flag}-path", "builtins.print"], f"Have it call rollgym.*{ours}")
            for flag, ours in [
                ("reward-post-process", "normalize_rewards"),
                ("convert-samples-to-train-data", "normalize_rewards"),
                ("eval-rollout-log-function", "log_eval"),
            ]
        ),
        (RESTARTING, ["--partial-rollout", "--rollout-sample-hook-path", "mine.hook"], "in a plain list"),
        (RESTARTING, ["--custom-rm-path", f"{DISTIL}.reward_func"], "Leave --custom-rm-path out"),
        (RESTARTING, {"use_dynamic_batch_size": False}, "Pass --use-dynamic-batch-size"),
        (SCRIPTED, {"custom_reward_post_process_path": None}, "Add --custom-reward-post-process-path"),
    ],
)
def test_a_flag_that_would_be_ignored_or_crash_later_is_refused(job, settings, flags, message):
    making = job(settings, ["1 0"], **flags) if isinstance(flags, dict) else job(settings, ["1 0"], *flags)
    with making as running, pytest.raises(InputError, match=message):
        running.step(0)


def test_an_evaluation_set_with_its_own_reward_is_refused_before_training(job, tmp_path):
    sets = {"aime": {"path": str(tmp_path / "train.jsonl"), "rm_type": "math"}}
    (tmp_path / "eval.yaml").write_text(yaml.safe_dump({"datasets": sets}))
    with (
        job(SCRIPTED, ["1"], "--eval-config", tmp_path / "eval.yaml") as running,
        pytest.raises(InputError, match="aime has a rm_type"),
    ):
        running.step(0)


def solver(tokenizer):
    """Plays each of the mix's environments. Every third reply is wrong, and every fourth is long."""
    search, numbers = searcher(tokenizer), count()

    def model(body):
        prompt, turn = tokenizer.decode(body["input_ids"]), next(numbers)
        if "Which town" in prompt:
            return search(body)
        number = int(re.search(r"(?:prints|What is) (\d+)", prompt)[1]) + (turn % 3 == 0)
        answer = fenced(f"print({number})") if "program" in prompt else rf"\boxed{{{number}}}"
        return tokenizer.encode_text("Let me see. " * (40 if turn % 4 == 0 else 1) + f"\n{answer}")

    return model


@pytest.mark.parametrize("flags", [(), ("--apply-chat-template",)])
def test_a_mix_is_routed_by_its_rows_sources_and_the_report_agrees_with_the_log(tmp_path, smol, cli, flags):
    shape = "overlong_penalty(limit=200, buffer=100)"
    settings = {"env": "mix", "options": {"routes": mix_routes(CORPUS)}, "shape": shape}
    write_rows(tmp_path / "validation.jsonl", mix_rows([7, 8]))
    sizes = ("--rollout-batch-size", 6, "--over-sampling-batch-size", 6, "--global-batch-size", 24)
    with (
        serve(FakeRouter(smol, solver(smol))) as model,
        slime_job(
            *(tmp_path, model.url, settings, mix_rows(range(4)), *sizes, *flags),
            script="slime/mix.sh",
            dynamic_sampling_filter_path=None,  # the record also holds the groups that a filter drops
        ) as running,
    ):
        batches = [running.step(number) for number in range(2)]
        evaluated = running.evaluate(1)
    episodes = read_run(tmp_path / "run")
    played = {(episode["source"], episode["environment"]) for episode in episodes}
    assert played == {("nq", "search-r1"), ("taco", "code"), ("deepmath", "math")}
    for step, data in enumerate(batches):
        rewards = [e["reward"] for e in episodes if (e["step"], e["split"]) == (step, "train")]
        assert sorted(data["raw_reward"]) == sorted(rewards)
    assert any(episode["reward"] < episode["metrics"]["env_reward"] for episode in episodes)
    trained = running.logged["rollout"][1]
    check_report_agrees(
        cli,
        tmp_path / "run",
        train=("rollout/rollgym/", trained),
        validation=("eval/validation/rollgym/", evaluated),
    )
    assert evaluated["eval/validation"] == pytest.approx(evaluated["eval/validation/rollgym/reward"])
    for source, route in played:
        assert (
            evaluated[f"eval/validation/{source}/rollgym/reward"]
            == evaluated[f"eval/validation/rollgym/{route}/reward"]
        )


def test_rows_that_slime_cannot_tell_apart_are_not_routed_by_guess(tmp_path, router):
    rows = [{"prompt": "Hi.", "reward_model": "1", "data_source": source} for source in "ab"]
    settings = {"env": "mix", "options": {"routes": {"*": {"env": Scripted}}}}
    with (
        slime_job(tmp_path, router.url, settings, rows) as running,
        pytest.raises(InputError, match="look the same"),
    ):
        running.step(0)


@pytest.mark.parametrize(
    "flags", [("--partial-rollout", "--dynamic-sampling-filter-path", FILTER), FULLY_ASYNC], ids=str
)
def test_an_agent_that_sometimes_forks_is_trained(job, router, tmp_path, flags):
    with job({"env": Forking}, ["none"], *flags, sglang_server_concurrency=2) as running:
        data = running.step(0)
    sent = {tuple(body["input_ids"]) for body in router.bodies}
    for tokens, mask in zip(data["tokens"], data["loss_masks"], strict=True):
        start = len(tokens) - len(mask)
        turns = [start + at for at, on in enumerate(mask) if on and not (at and mask[at - 1])]
        assert turns and all(tuple(tokens[:turn]) in sent for turn in turns)
    assert len(data["tokens"]) == 6 and len(set(trained_tokens(data))) == len(trained_tokens(data)) == 4 * 8
    assert sorted(by_episode(data, "rewards")) == pytest.approx([-0.866] * 2 + [0.866] * 2, abs=1e-3)


def test_an_agent_that_a_partial_rollout_aborts_is_played_again(job, router):
    stalling = True
    hold_up(
        router,
        stalls=lambda text: stalling and "Row 1" in text,
        first_row_may_end=lambda: len(router.running) == 4,
    )
    with job({"env": Forking}, ["none"] * 2, "--partial-rollout", "--over-sampling-batch-size", 2) as running:
        running.step(0)
        [waiting] = running.manager.data_source.buffer
        assert [sample.status.value for sample in waiting] == ["aborted"] * 4
        stalling, running.args.over_sampling_batch_size = False, 1
        data = running.step(1)
    assert set(data["sample_indices"]) == {4, 5, 6, 7} and by_episode(data, "rollout_mask_sums") == [8] * 4


def test_a_sample_hook_sees_every_sequence(job, monkeypatch):
    seen = []
    with job(RESTARTING, ["1* 0 0 0"], "--rollout-sample-hook-path", "slime.hook") as running:
        monkeypatch.setattr("slime.hook", lambda args, sample: seen.append(sample.tokens), raising=False)
        data = running.step(0)
    assert sorted(seen) == sorted(data["tokens"]) and len(seen) == 6


def test_distinct_items_are_one_group_in_training_and_in_evaluation(tmp_path, router, monkeypatch):
    catalog = write_catalog(tmp_path)
    tokenizer = sid_tokenizer(catalog)
    tokenizer.source.save_pretrained(tmp_path / "model")
    # The stand-in cannot score candidates.
    policy = TransformersPolicy(random_model(vocab_size=tokenizer.size))
    monkeypatch.setattr("rollgym.trainers.slime.rollout.SGLangPolicy", lambda *_, **__: policy)
    options = {"catalog": catalog, "group": 4, "think_tokens": 5, "reward": "rank_aware"}
    flags = [
        *("--hf-checkpoint", tmp_path / "model", "--input-key", "messages"),
        *("--eval-prompt-data", "held-out", tmp_path / "train.jsonl", "--n-samples-per-eval-prompt", 4),
    ]
    settings = {"env": "recsys", "options": options, "constrained_logprobs": True}
    with slime_job(
        tmp_path, router.url, settings, [onerec_row() | {"reward_model": None}], *flags
    ) as running:
        batches = [running.step(0), running.step(1)]
        running.evaluate(1)
    evaluated = [e["response_ids"] for e in read_run(tmp_path / "run") if e["split"] == "validation"]
    thoughts = set()
    for group in (*(data["tokens"] for data in batches), evaluated):
        [thought] = {tuple(tokens[:-3]) for tokens in group}
        thoughts.add(thought)
        assert len({tuple(tokens[-3:]) for tokens in group}) == 4
    assert len(thoughts) == 3  # the row gets a new thought at its next step
    for data in batches:
        assert data["rollout_mask_sums"] == [3] * 4 and sum(data["rewards"]) == pytest.approx(0, abs=1e-6)


def test_a_row_names_a_task_folder(tmp_path, smol, base_image):
    def reply(body):
        has_called = "exit status" in smol.decode(body["input_ids"])
        return [smol.eos_id] if has_called else smol.encode([(f"<shell>{SOLVE}</shell>", False)])

    rows = [{"prompt": "Unseen.", "metadata": {"task_folder": str(write_task(tmp_path / "task"))}}]
    with serve(FakeRouter(smol, reply)) as router:
        settings = {"env": "terminal"}
        with slime_job(
            tmp_path,
            router.url,
            settings,
            rows,
            label_key=None,
            metadata_key="metadata",
            dynamic_sampling_filter_path=None,
        ) as job:
            assert job.step(0)["raw_reward"] == [1] * 4


def test_each_role_is_compared_with_the_same_role(job, smol):
    with job({"env": Duel}, ["none"], "--dynamic-sampling-filter-path", FILTER) as running:
        data = running.step(0)
    roles = [re.search(r"(\w+) moves", smol.decode(tokens))[1] for tokens in data["tokens"]]
    assert Counter(roles) == {"white": 4, "black": 5}
    expected = [Duel.ADVANTAGES[pair] for pair in zip(roles, data["raw_reward"], strict=True)]
    assert data["rewards"] == pytest.approx(expected, abs=1e-4)
    assert sorted(data["raw_reward"]) == [0, 0, 0, 0, 1, 1, 1, 3, 3]
    log = running.logged["rollout"][0]
    assert (log["rollout/rollgym/white/reward"], log["rollout/rollgym/black/reward"]) == (0.5, 1)


def test_a_ranked_group_is_trained_recorded_and_evaluated_by_its_ranks(job, tmp_path):
    rows = write_rows(tmp_path / "eval.jsonl", [{"prompt": "Row.", "reward_model": "5 7 fail"}])
    sets = {"held": {"path": str(rows), "n_samples_per_eval_prompt": 3}}
    (tmp_path / "eval.yaml").write_text(yaml.safe_dump({"datasets": sets}))
    with job(
        RESTARTING | {"group_shape": by_rank}, ["9* 1 2 2"], "--eval-config", tmp_path / "eval.yaml"
    ) as running:
        data = running.step(0)
        assert [running.evaluate(step)["eval/held"] for step in (0, 1)] == [0.5, 0.5]
    assert by_episode(data, "rewards") == pytest.approx(RANKED_ADVANTAGES, abs=1e-4)
    trained = [each for each in read_run(tmp_path / "run") if each["split"] == "train"]
    assert [(each["reward"], each["metrics"]["env_reward"]) for each in trained] == [
        (1, 9),
        (0, 1),
        (0.5, 2),
        (0.5, 2),
    ]


def test_a_role_that_took_no_turn_is_in_no_baseline(job):
    with job({"env": Walkover}, ["none"]) as running:
        assert running.step(0)["rewards"] == [0] * 4


def test_a_group_that_a_partial_rollout_splits_is_shaped_once_and_whole(job, router, tmp_path):
    """Of the group that is put aside, one episode has finished, two have failed and one is in mid-turn."""

    def all_but_the_best(episodes):
        sizes.append(len(episodes))
        return [None if episode.reward == 9 else episode.reward for episode in episodes]

    def parts(words):
        return sum(words in router.tokenizer.decode(body["input_ids"]) for body in router.bodies)

    sizes, last_parts = [], count()
    hold_up(
        router,
        stalls=lambda text: "Part 3" in text and next(last_parts) == 1,
        first_row_may_end=lambda: router.running and parts("Part 3") == 2,
    )
    flags = "--partial-rollout", "--over-sampling-batch-size", 2
    with job(
        RESTARTING | {"group_shape": all_but_the_best}, ["1 0 0 0", "8* 4* fail fail 9 0"], *flags
    ) as running:
        running.step(0)
        [waiting] = running.manager.data_source.buffer
        assert sorted(sample.status.value for sample in waiting) == [
            "aborted",
            "completed",
            "failed",
            "failed",
        ]
        running.args.over_sampling_batch_size = 1
        data = running.step(1)
    assert by_episode(data, "rewards") == pytest.approx([1, 0, 0, -1], abs=1e-4) and sizes == [4, 4]
    assert by_episode(data, "rollout_mask_sums") == [12, 12, 0, 12] and len(read_run(tmp_path / "run")) == 8


def test_the_record_holds_the_metric_that_reward_key_trains_on(job, tmp_path):
    with job({"env": Scripted}, ["3 mask 3 3"], "--reward-key", "to_mask") as running:
        data = running.step(0)
    recorded = sorted((each["reward"], each["metrics"]["env_reward"]) for each in read_run(tmp_path / "run"))
    assert data["raw_reward"] == [0, 1, 0, 0] and recorded == [(0, 3), (0, 3), (0, 3), (1, 7)]
