"""A slip in a new environment gets one line, which names the class and the cure."""

import asyncio
import json
import subprocess
import sys

import pytest

from rollgym import InputError, Math, Observation, Reward, Task, ToolEnv, check_env, make_env, tool
from tests.support import shared

TASK = Task(id="1", prompt="Say 4.", answer="4")


class Fine(ToolEnv):
    async def grade(self, answer):
        return answer == "4"


class Plain(Fine):
    def grade(self, answer):
        return 1.0 if answer == "4" else float(0)


class Unclear(Fine):
    def grade(self, answer):
        return answer.startswith("4")


class Forgetful(Fine):
    @tool
    def book(self, room: str) -> str: ...


class Namesake(Forgetful):
    async def grade(self, answer):
        return self.hotel.book(self.task.extra["book"]) + self.hotel.desk().book


class NoComma(Fine):
    tools = tool(lambda: 1, name="one")


class Undecorated(Fine):
    @classmethod
    async def connect(cls, options):
        yield None


class StatefulMath(Math):
    grades_state = True


class Talker(Fine):
    async def astep(self, action):
        return "go on"


class Wordy(Fine):
    async def grade(self, answer):
        return Reward(1, {"why": "right"})


class Binary(Fine):
    tools = (tool(lambda name: {"content": b"abc"}, name="read"),)


@pytest.mark.parametrize(
    "kind, message",
    [
        (Plain, "Plain.grade must be a coroutine; write `async def grade`"),
        (Forgetful, r"Forgetful.book is a @tool that `tools` leaves out.*add book to `tools`"),
        (Namesake, "Namesake.book is a @tool that `tools` leaves out"),
        (NoComma, "NoComma.tools must be a list"),
        (Undecorated, "Undecorated.connect .* @asynccontextmanager"),
        (StatefulMath, "StatefulMath sets grades_state.* subclass ToolEnv"),
    ],
)
def test_at_start_up(kind, message):
    with pytest.raises(InputError, match=message):
        make_env(kind)


@pytest.mark.parametrize(
    "kind, turn, message",
    [
        (Unclear, "4", "Unclear.grade must be a coroutine"),
        (Talker, "4", r"Talker.astep returned 'go on'; return Observation\(text\)"),
        (Wordy, "4", "Wordy, task 1: metric 'why' is 'right'.*notes="),
        (Binary, "<read>a</read>", "Binary: tool read returned bytes.*decode"),
    ],
)
def test_once_it_has_run(kind, turn, message):
    with kind(tasks=[TASK]) as env, pytest.raises(InputError, match=message):
        env.reset()
        env.step(turn)


@pytest.mark.parametrize(
    "choose",
    [
        lambda self: self.book,
        lambda self: type(self).book,
        lambda self: self.__class__.book,
        lambda self: Forgetful.book,
        lambda self: [getattr(self, name) for name in ("book",)],
    ],
)
def test_a_tool_that_a_method_may_offer_need_not_be_listed(choose):
    assert make_env(type("Chooser", (Forgetful,), {"choose": choose})).env_class.choose is choose


def test_what_only_looks_like_a_slip_still_works():
    class Listed(Forgetful):
        tools = (Forgetful.book,)

    class Narrowed(Listed):
        tools = ()

        def grade(self, answer):
            return asyncio.to_thread(float, answer)

    with Narrowed(tasks=[TASK]) as env:
        env.reset()
        assert env.step("4")[1] == 4


@pytest.mark.parametrize(
    "folder, target, cure",
    [
        (".", "shop.desk:Desk", "to load Desk from; .* PYTHONPATH=. "),
        ("shop", "shop.desk:Desk", "PYTHONPATH=.. "),
        (".", "shop/desk.py:Desk", "write shop.desk:Desk, with PYTHONPATH=. "),
    ],
)
def test_a_package_that_is_not_on_the_path(tmp_path, monkeypatch, folder, target, cure):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__init__.py").touch()
    (tmp_path / "shop/desk.py").write_text("from . import prices")
    monkeypatch.chdir(tmp_path / folder)
    monkeypatch.setattr("sys.path", [path for path in sys.path if path not in ("", ".")])
    with pytest.raises(InputError, match=cure):
        make_env(target).env_class  # noqa: B018


@pytest.mark.parametrize("name", ["math", "search-r1"])
@pytest.mark.parametrize(
    "row, other",
    [
        ({"reward_model": {"ground_truth": json.dumps({"inputs": ["1"], "outputs": ["2"]})}}, "code"),
        ({"answer": "assert f(1) == 2"}, "code"),
        ({"solution": "print(2)", "test_list": ["assert f(1) == 2"]}, "code"),
        ({"answer": "<a_1><b_22><c_3>"}, "recsys"),
    ],
)
def test_a_row_of_another_environment(name, row, other):
    with pytest.raises(InputError, match=f"cannot grade; use the `{other}` environment"):
        list(make_env(name).read_tasks([{"question": "Go.", **row}]))


@pytest.mark.parametrize("file", ["test_livecodebench.parquet", "apps_with_solutions.jsonl"])
def test_math_refuses_published_code_rows(file):
    with pytest.raises(InputError, match="Math cannot grade"):
        next(iter(make_env("math").read_tasks(shared(f"data/code/{file}"))))


def test_check_env_does_not_blame_seeds_for_an_exception():
    class Once(Fine):
        async def areset(self, task, *, seed=None):
            if hasattr(self, "used"):
                raise KeyError("the table exists")
            self.used = True
            return Observation(task.prompt, self.expected_turn())

    with pytest.raises(AssertionError, match=r"areset .* raises KeyError") as raised:
        check_env(Once, [TASK])
    assert "seed" not in str(raised.value).partition("faults")[2]


@pytest.mark.real
def test_loading_a_tokenizer_without_torch_prints_no_advice(monkeypatch):
    for name in ("TRANSFORMERS_NO_ADVISORY_WARNINGS", "TRANSFORMERS_VERBOSITY"):
        monkeypatch.delenv(name, raising=False)
    program = "import sys; sys.modules['torch'] = None; {}; import transformers"

    def advice(imports):
        command = [sys.executable, "-c", program.format(imports)]
        return "PyTorch was not found" in subprocess.run(command, capture_output=True, text=True).stderr

    assert advice("pass") and not advice("import rollgym.policies.tokenizer")
