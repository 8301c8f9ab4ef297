import json

import pytest

from rollgym import Engine, InputError, Run, Task, ToolEnv
from rollgym.formats.logs import log_format
from rollgym.policies.script import ScriptPolicy
from rollgym.policies.tokenizer import Tokenizer
from rollgym.trainers.player import Player
from tests.support import trainer_settings

BYTES = Tokenizer.load("bytes")
READING = {"chat_template": "{% set enable_thinking = enable_thinking | default(1) %}" + BYTES.chat_template}
MISSPELT = r"never reads the template argument enable_thinkng; .* It reads enable_thinking\.$"


class Plain(ToolEnv):
    async def grade(self, answer):
        return 1


def engine(**arguments):
    return Engine(ScriptPolicy(["a"]), Plain, tokenizer=BYTES, template_args=READING | arguments)


async def test_an_argument_that_the_template_never_reads_is_refused():
    async with engine(enable_thinking=False):
        pass
    with pytest.raises(InputError, match=MISSPELT):
        await engine(enable_thinkng=False).__aenter__()
    with pytest.raises(InputError, match=MISSPELT):
        log_format("tags", BYTES, (), READING | {"enable_thinkng": False})


async def test_a_trainers_own_arguments_are_refused_only_if_they_are_misspelt():
    async def launch(trainers, ours):
        config = trainer_settings({"env": Plain, "template_args": READING | ours})
        await (await Player(*config, ScriptPolicy(["a"]), BYTES, trainers).open()).close()

    await launch({"reasoning_effort": "low", "return_dict": False}, {})
    with pytest.raises(InputError, match=MISSPELT):
        await launch({"enable_thinkng": False}, {})
    with pytest.raises(InputError, match="never reads the template argument reasoning_effort"):
        await launch({}, {"reasoning_effort": "low"})


async def test_a_run_that_began_with_an_unread_argument_resumes(tmp_path):
    tasks = [Task(id="1", prompt="?")]
    await Run.play(engine(), tasks, tmp_path)
    stored = json.loads((tmp_path / "run.json").read_text())
    stored["settings"]["template_args"]["unread"] = 1
    (tmp_path / "run.json").write_text(json.dumps(stored))
    assert len(list((await Run.play(engine(unread=1), tasks, tmp_path, n=2)).trajectories())) == 2
