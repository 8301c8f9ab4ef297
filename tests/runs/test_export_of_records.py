"""`export --as tasks` finds the rows behind a training record, whatever the trainer called them."""

import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from rollgym import Engine, ScriptPolicy, ToolEnv, TrainingRecord, make_env
from rollgym.trainers.player import Player, read_trainer_settings
from rollgym.trainers.slime.origins import SampleOrigin
from rollgym.trainers.slime.rollout import _task as slimes_task
from rollgym.trainers.trl.rows import TasksByPrompt
from rollgym.trainers.verl.rows import task_of
from tests.support import ROOT, write_rows

#: The policy always answers 4, so these pass for an even `n`.
NUMBERS = range(6)
MIX = {"env": "mix", "options": {"routes": {"sums": {"env": "math"}, "*": {"env": "search-r1"}}}}
MIX["options"]["routes"]["*"]["options"] = {"retriever": "none"}


def chat(text, system=None):
    return [*([{"role": "system", "content": system}] if system else []), {"role": "user", "content": text}]


def gold(n):
    return "5" if n % 2 else "4"


def plain_row(n):
    return {"prompt": chat(f"Sum {n}?"), "answer": gold(n)}


def verl_row(n):
    return {
        "data_source": "sums" if n < 3 else "facts",
        "prompt": chat(f"Sum {n}? Think first."),
        "reward_model": {"style": "rule", "ground_truth": gold(n)},
        "extra_info": {"index": n, "question": f"Sum {n}?"},
    }


def by_verl(player, rows):
    return [task_of(player.task_maker, row) for row in rows]


def by_trl(player, rows):
    rows = [{"prompt": row.get("question")} | row for row in rows]
    return [TasksByPrompt.of(player.engine.spec, rows).get(row["prompt"]) for row in rows]


def by_trl_after_a_map(player, rows):
    return by_trl(player, [row | {"prompt": chat(row["question"], "Be brief.")} for row in rows])


def by_slime(prompt, label, metadata="metadata", rendered=False):
    args = SimpleNamespace(input_key=prompt, label_key=label, apply_chat_template=rendered)

    def task(player, row):
        text = row[prompt]
        if rendered:
            messages = chat(text) if isinstance(text, str) else text
            text = player.engine.tokenizer.source.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        sample = SimpleNamespace(prompt=text, label=row[label], metadata=row.get(metadata))
        return slimes_task(
            player, args, sample, SampleOrigin("", 0, 1, row.get("data_source", "slime")), None
        )

    return lambda player, rows: [task(player, row) for row in rows]


def by_own_loop(player, rows):
    return list(player.engine.spec.read_tasks(rows))


@pytest.fixture
def train(tmp_path, monkeypatch, smol):
    monkeypatch.chdir(tmp_path)

    async def train(trainer, rows, settings=None):
        given = {"record": "record", "record_share": 1} | (settings or {"env": "math"})
        player = Player(*read_trainer_settings(given, "verl"), ScriptPolicy(["<answer>4</answer>"]), smol)
        await player.open()
        try:
            for group, task in enumerate(trainer(player, rows)):
                await player.record(await player.play(task), step=0, group=str(group), split="train")
        finally:
            await player.close()

    return train


@pytest.fixture
def export(cli):
    def export(rows, *flags):
        write_rows(Path("train.jsonl"), rows)
        Path("easy.jsonl").unlink(missing_ok=True)
        choice = ["--as", "tasks", "--min-pass-rate", 1, "--tasks", "train.jsonl", "--out", "easy.jsonl"]
        status, _, err = cli("export", "record", *choice, *flags)
        if status:
            assert status == 2 and not Path("easy.jsonl").exists()
            return err
        return [json.loads(line) for line in Path("easy.jsonl").read_text().splitlines()]

    return export


def shuffled(rows, seed):
    return random.Random(seed).sample(rows, len(rows))


def own_columns(written, like):
    return [{name: row[name] for name in like} for row in written]


@pytest.mark.parametrize(
    ("trainer", "row", "settings"),
    [
        (by_verl, verl_row, None),
        (by_verl, verl_row, MIX),
        (by_verl, plain_row, None),
        (by_verl, lambda n: plain_row(n) | {"id": 5 - n}, None),
        (by_verl, lambda n: plain_row(n) | {"extra_info": {"id": 5 - n}}, None),
        (by_trl, plain_row, None),
        (by_trl, lambda n: plain_row(n) | {"data_source": "sums" if n < 3 else "facts"}, MIX),
        (by_trl, lambda n: {"question": f"Sum {n}?", "prompt": f"Sum {n}?", "answer": gold(n)}, None),
        (by_trl_after_a_map, lambda n: {"question": f"Sum {n}?", "answer": gold(n)}, None),
        (by_slime("prompt", "answer"), lambda n: plain_row(n) | {"id": n}, None),
        (by_slime("question", "label"), lambda n: {"question": f"Sum {n}?", "label": gold(n)}, None),
        (by_slime("prompt", "reward_model", "extra_info"), verl_row, MIX),
        (by_slime("prompt", "answer", rendered=True), plain_row, None),
        (by_slime("prompt", "label", rendered=True), lambda n: {"prompt": f"{n}?", "label": gold(n)}, None),
        (by_slime("prompt", "reward_model", "extra_info", rendered=True), verl_row, MIX),
        (by_own_loop, plain_row, None),
        (by_own_loop, verl_row, MIX),
    ],
)
async def test_the_rows_that_passed_are_written_in_any_order_of_training_and_file(
    train, export, trainer, row, settings
):
    rows = list(map(row, NUMBERS))
    await train(trainer, shuffled(rows, 1), settings)
    for in_file in (rows, shuffled(rows, 2)):
        assert own_columns(export(in_file), rows[0]) == [one for one in in_file if one in rows[::2]]


async def test_slimes_default_column_is_named_with_a_flag(train, export):
    rows = [{"input": f"Sum {n}?", "label": gold(n)} for n in NUMBERS]
    await train(by_slime("input", "label"), rows)
    for ours in ("prompt", "question"):
        assert [row[ours] for row in export(rows, "--column", f"{ours}=input")] == [
            row["input"] for row in rows[::2]
        ]


async def test_verls_parquet_file_is_copied_as_parquet(cli, train):
    rows = list(map(verl_row, NUMBERS))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "train.parquet")
    await train(by_verl, rows[:4])
    flags = ["--as", "tasks", "--min-pass-rate", 1, "--tasks", "train.parquet", "--out", "easy.parquet"]
    assert "wrote 2 of 4 tasks" in cli("export", "record", *flags)[1]
    assert pyarrow.parquet.read_table("easy.parquet").to_pylist() == [rows[0], rows[2]]


async def test_rows_that_differ_only_in_their_system_prompt_or_source_are_kept_apart(train, export):
    played = {"prompt": chat("Sum?", "Be brief."), "answer": "4", "data_source": "a"}
    others = [played | {"prompt": chat("Sum?", "Be slow.")}, played | {"data_source": "b"}]
    await train(by_verl, [played])
    assert own_columns(export([*others, played]), played) == [played]
    assert "no row of the task files" in export(others)


async def test_an_id_that_two_files_share_or_that_another_row_now_has_is_not_trusted(cli, train, export):
    first, second = (plain_row(n) | {"id": 1} for n in (0, 1))
    await train(by_verl, [first, second])
    assert own_columns(export([first], "--tasks", write_rows(Path("more.jsonl"), [second])), first) == [first]
    assert "no row of the task files" in export([plain_row(2) | {"id": 1}])


async def test_copies_of_a_row_share_its_result(train, export):
    rows = [verl_row(0), verl_row(1), verl_row(0) | {"extra_info": {"index": 9, "question": "Sum 0?"}}]
    await train(by_verl, rows[:2])
    assert [row["extra_info"]["index"] for row in export(rows)] == [0, 9]


class Levels(ToolEnv):
    async def grade(self, answer):
        return float(self.task.extra["level"] == 0)


@pytest.mark.parametrize("trainer", [by_verl, by_own_loop])
async def test_rows_that_the_record_cannot_tell_apart_are_refused(train, export, trainer):
    rows = [{"prompt": chat("Play."), "level": level} for level in (0, 1)]
    await train(trainer, rows[::-1], {"env": Levels})
    err = export(rows, "--env", f"{__file__}:Levels")
    assert "train.jsonl, line 1 and train.jsonl, line 2" in err and "cannot be told apart" in err


async def test_a_loop_that_read_the_file_goes_by_its_row_numbers(export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": "Play.", "level": level} for level in (1, 0)]
    tasks = make_env(Levels).read_tasks(write_rows(Path("train.jsonl"), rows))
    async with Engine(ScriptPolicy(["<answer>4</answer>"]), Levels) as engine:
        with TrainingRecord(engine, "record") as record:
            record.add([await engine.run(task) for task in tasks], step=0)
    assert [row["level"] for row in export(rows, "--env", f"{__file__}:Levels")] == [0]


async def test_rendered_prompts_need_the_runs_tokenizer(train, export, smol):
    rows = [plain_row(0)]
    await train(by_slime("prompt", "answer", rendered=True), rows)
    stored = json.loads(Path("record/run.json").read_text())
    Path("record/run.json").write_text(json.dumps(stored | {"tokenizer": None}))
    assert "with --tokenizer" in export(rows)
    assert len(export(rows, "--tokenizer", smol.name)) == 1


@pytest.mark.parametrize("release", ["8fbc38f", "55ec08d"])
def test_a_record_of_an_earlier_release_leads_back_to_its_row(cli, tmp_path, release):
    stored = ROOT / "tests/formats/releases"
    desk = shutil.copy(stored / "project/desk.py.txt", tmp_path / "desk.py")
    flags = [
        "--env",
        f"{desk}:Desk",
        "--tasks",
        stored / "project/tasks.jsonl",
        "--out",
        tmp_path / "a.jsonl",
    ]
    assert "wrote 1 of 1 tasks" in cli("export", stored / release / "record", "--as", "tasks", *flags)[1]


def test_a_run_whose_file_was_shuffled_since_is_refused(cli, export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = list(map(plain_row, NUMBERS))
    script = write_rows(Path("script.jsonl"), [{"response": "<answer>4</answer>"}])
    tasks = write_rows(Path("train.jsonl"), rows)
    assert cli("run", "math", "--tasks", tasks, "--policy", f"script:{script}", "--out", "record")[0] == 0
    assert own_columns(export(rows), rows[0]) == rows[::2]
    assert "is another question now" in export(rows[::-1])
