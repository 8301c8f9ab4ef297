"""A trainer hands over one row at a time, and gets the task that `run` would play, or a refusal."""

import json
import sys
from types import SimpleNamespace

import pytest

from rollgym import InputError, make_env
from rollgym.trainers.rows import to_task
from rollgym.trainers.slime import rollout
from rollgym.trainers.slime.origins import Origins
from rollgym.trainers.slime.rows import KeptColumns
from rollgym.trainers.trl.rows import TasksByPrompt
from rollgym.trainers.verl.rows import DataFiles, task_of
from tests.support import write_rows

SPEC = make_env("search-r1")
TEXTS = ["wood", "tin", "wool"]


def rows(*golds, **more):
    return [{"prompt": f"Q{n}?", "choices": TEXTS, "answer": gold, **more} for n, gold in enumerate(golds)]


def test_trl_decides_the_base_over_each_data_set():
    assert TasksByPrompt.of(SPEC, rows(1, 3)).get("Q0?").answer == ["A"]
    assert TasksByPrompt.of(SPEC, {"held out": rows(1, 0)}).get("Q0?").answer == ["B"]
    with pytest.raises(InputError, match=r"row 2 .* from 0, and row 3 .* from 1"):
        TasksByPrompt.of(SPEC, rows(1, 0, 3))


def test_verl_decides_it_over_the_files_of_the_split(tmp_path):
    def path(name, *golds, **more):
        return str(write_rows(tmp_path / f"{name}.jsonl", rows(*golds, **more)))

    def gold(data, split="train", **more):
        files = DataFiles(data)
        return task_of(SPEC.task_maker(), rows(1, **more)[0], files.survey, files.of_split(split)).answer

    data = {"train_files": path("a", 1, 3), "val_files": [path("b", 1, 0)]}
    assert (gold(data), gold(data, "validation")) == (["A"], ["B"])
    sourced = {"train_files": [path("c", 1, 3, data_source="c"), path("d", 1, 0, data_source="d")]}
    assert (gold(sourced, data_source="c"), gold(sourced, data_source="d")) == (["A"], ["B"])
    with pytest.raises(InputError, match="count in different ways"):
        gold({"train_files": [data["train_files"], *data["val_files"]]})
    with pytest.raises(InputError, match=r"not at hand.*no such file"):
        gold({"train_files": str(tmp_path / "elsewhere.parquet")})


def test_without_a_file_an_index_needs_its_base_said():
    with pytest.raises(InputError, match="index_from_1"):
        to_task(SPEC.task_maker(), rows(1)[0], "verl")
    assert task_of(SPEC.task_maker(), rows(1, extra_info={"index_from_1": 1})[0]).answer == ["A"]


def test_verls_extra_info_adds_nothing_to_the_prompt():
    row = {
        "prompt": "Who?",
        "answer": "Ann",
        "extra_info": {"context": "It is Ann.", "question": "Name her."},
    }
    assert task_of(SPEC.task_maker(), row).prompt == next(iter(SPEC.read_tasks([row]))).prompt


@pytest.fixture
def slimes_task(tmp_path, monkeypatch):
    """The task of a file's first row. slime's reader is stood in for."""

    def first(given):
        reader = SimpleNamespace(read_file=lambda path: given[:1])
        monkeypatch.setitem(sys.modules, "slime.utils.data", reader)
        keys = {"input_key": "prompt", "label_key": "label", "metadata_key": "metadata"}
        path = f"{write_rows(tmp_path / 't.jsonl', given)}@[:1]"
        args = SimpleNamespace(prompt_data=path, apply_chat_template=False, multimodal_keys=None, **keys)
        origins = Origins(args, routed=False)
        sample = SimpleNamespace(**{"metadata": {}} | given[0], index=0, group_index=0)
        player = SimpleNamespace(task_maker=SPEC.task_maker())
        return rollout._task(player, args, sample, origins.of_training(sample), origins.survey)

    return first


def test_slime_decides_it_over_the_whole_of_a_sliced_file(slimes_task):
    given = [{"prompt": "Q?", "label": gold, "metadata": {"choices": TEXTS}} for gold in (1, 3)]
    assert slimes_task(given).answer == ["A"]


@pytest.mark.parametrize(
    "dropped",
    [{"context": "It is tin."}, {"choices": TEXTS}, {"question": "Name a metal."}, {"image": "a.png"}],
)
def test_slime_may_not_drop_part_of_the_problem(slimes_task, cli, tmp_path, dropped):
    row = {"prompt": "Think before you reply.", "label": "tin", "id": 7}
    assert slimes_task([row]).answer == ["tin"]
    with pytest.raises(InputError, match=f"row 1: .*'{next(iter(dropped))}'"):
        slimes_task([row | dropped])
    settings = {"rollgym": {"env": "search-r1", "options": {"retriever": "none"}}}
    (tmp_path / "s.json").write_text(json.dumps(settings))
    assert cli("check", tmp_path / "s.json", "--tasks", tmp_path / "t.jsonl")[0] == 1


@pytest.mark.parametrize("trainer", ["trl", "slime", "verl"])
def test_check_looks_past_its_limit(cli, tmp_path, trainer):
    settings = {"env": "search-r1", "options": {"retriever": "none"}}
    loop = {"name": "a", "_target_": "rollgym.trainers.verl.AgentLoop"}
    document = {"trl": settings, "slime": {"rollgym": settings}, "verl": [loop | settings]}[trainer]
    (tmp_path / "s.json").write_text(json.dumps(document))
    for golds, status in (((1, 3), 0), ((1, 3, 0), 1)):
        path = write_rows(tmp_path / "t.jsonl", rows(*golds, metadata={"choices": TEXTS}))
        assert cli("check", tmp_path / "s.json", "--tasks", path, "--limit", 1)[0] == status


@pytest.mark.parametrize(
    "dropped", [{"language": "cpp"}, {"generated_checker": "print(1)"}, {"interaction_format": "Ask."}]
)
def test_slime_may_not_drop_how_a_program_is_judged(slimes_task, dropped):
    assert slimes_task([{"prompt": "Name a metal.", "label": "tin"} | dropped]).answer == ["tin"]
    with pytest.raises(InputError, match=f"slime drops .*'{next(iter(dropped))}'"):
        slimes_task([{"prompt": "Add.", "label": '{"inputs": ["1 2"], "outputs": ["3"]}'} | dropped])


def test_slime_may_not_drop_the_instruction_for_a_bare_question():
    with pytest.raises(InputError, match=r"slime drops .*'instruction'"):
        KeptColumns("question", "label", "metadata").refuse_loss(
            {"question": "3+4?", "label": "2", "instruction": "Modulo 5."}
        )
