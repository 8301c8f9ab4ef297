import pytest

from rollgym import Engine, InputError, ScriptPolicy
from rollgym.policies.names import make_policy
from tests.support import QUESTIONS, TASK, read_run, search_env

SOURCE = """
from rollgym import ChatModel, Generation, Policy

class Constant(Policy):
    async def start(self, tokenizer):
        self.ids = tokenizer.encode_text("<answer>Corvane</answer>")
        return tokenizer

    async def generate(self, request):
        return Generation(self.ids, [0.0] * len(self.ids), "stop", "none")

class Needy(Constant):
    def __init__(self, size): ...

class Unfinished(Policy): ...

chat = ChatModel("http://127.0.0.1:1/v1", "m", extra={"reasoning_effort": "low"})
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE)
    return path


def test_a_users_class_plays_a_run_and_an_edit_to_it_stops_a_resume(cli, file, tmp_path):
    command = ["run", "search-r1", "--tasks", QUESTIONS, "--set", "retriever=none", "--limit", 1]
    command += ["--policy", f"{file}:Constant", "--tokenizer", "bytes", "--out", tmp_path / "run"]
    assert cli(*command)[0] == 0 and read_run(tmp_path / "run")[0]["answer"] == "corvane"
    assert cli(*command)[0] == 0
    file.write_text(SOURCE.replace("Corvane", "Paris"))
    assert "the policy code changed" in cli(*command)[2]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("Needy", "without arguments"),
        ("Unfinished", "needs `async def generate"),
        ("Generation", "not a subclass"),
        ("Missing", "has no policy"),
    ],
)
def test_what_is_no_policy_is_refused(file, name, cause):
    with pytest.raises(InputError, match=cause):
        make_policy(f"{file}:{name}")


def test_a_file_may_hold_a_chat_model_and_other_policies_take_no_model_name(file):
    assert make_policy(f"{file}:chat").settings.extra == {"reasoning_effort": "low"}
    with pytest.raises(InputError, match="--model is for"):
        make_policy("hf:some/model", model="m")


async def test_a_list_of_turns_is_a_policy():
    turns = ["<search>Vessany</search>", "<answer>Corvane</answer>"]
    async with Engine(ScriptPolicy(turns), search_env()) as engine:
        group = await engine.group(TASK, 2)
    assert [(episode.reward, episode.metrics["searches"]) for episode in group] == [(1, 1)] * 2
    with pytest.raises(InputError, match="list of texts"):
        ScriptPolicy([turns])
