import pytest

from rollgym import Engine, InputError, Task
from tests.support import TASK, search_env, write_rows

TURNS = ["<search>Vessany</search>", "<answer>Corvane</answer>"]


@pytest.mark.parametrize("response", [TURNS, "".join(TURNS)])
async def test_a_task_gets_its_own_row_or_else_the_general_one(tmp_path, response):
    rows = [{"task_id": 1, "response": response}, {"response": "<answer>no idea</answer>"}]
    async with Engine(f"script:{write_rows(tmp_path / 's.jsonl', rows)}", search_env()) as engine:
        own, other = await engine.run(TASK), await engine.run(Task(id="2", prompt="?", answer="x"))
    assert [segment.text for segment in own.segments if segment.origin == "policy"] == TURNS
    assert other.text == "<answer>no idea</answer>"


async def test_a_task_without_a_row_is_named(tmp_path):
    path = write_rows(tmp_path / "s.jsonl", [{"task_id": "7", "response": ""}])
    async with Engine(f"script:{path}", search_env()) as engine:
        with pytest.raises(InputError, match="no response for task '1'"):
            await engine.run(TASK)
