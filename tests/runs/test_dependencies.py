"""A run resumes only while the data, code and models that it depends on are the same."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import gymnasium
import pytest
from aiohttp import web

from rollgym import (
    ChatModel,
    Engine,
    InputError,
    Limits,
    Run,
    ScriptPolicy,
    ToolEnv,
    VLLMPolicy,
    make_env,
    search_tool,
)
from rollgym.data import paths
from tests.support import TASK, search_env, write_rows
from tests.support.chat import FakeChat
from tests.support.serving import free_port, serve

KEY, NEW_KEY = "sk-Zq81xTr0aLm4Vb7NcW2e", "sk-Hd53kPy9uEs6Jf1GoX8i"
CHECKER = "def check(input, expected, output):\n    return 1 > 0\n"
PROBLEM = {"question": "?", "input_output": {"inputs": ["1"], "outputs": ["1"]}}
GAME = """
import gymnasium
from gymnasium.envs.toy_text import FrozenLakeEnv

class Pond(FrozenLakeEnv):
    depth = 1

gymnasium.register("Pond-v0", entry_point=Pond)
"""


class Plain(ToolEnv):
    @dataclass
    class Options:
        service: str = ""

    async def grade(self, answer):
        return 1


class FakeVLLM(FakeChat):
    """Serves the weights `root` under the name m, as a chat API and as tokens."""

    root = "org/first"

    async def handle(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m", "owned_by": "vllm", "root": self.root}]})
        if request.path != "/v1/completions":
            return await super().handle(request)
        ids = {"prompt_token_ids": (await request.json())["prompt"], "token_ids": [70]}
        choice = ids | {"logprobs": {"token_logprobs": [-0.5]}, "finish_reason": "length"}
        return web.json_response({"choices": [choice]})


def play(env=Plain, policy=None, tasks=(TASK,), *, out="run", code_changed=False):
    """Begins or resumes a run. Each call asks for one more sample, so a resume has something to play."""
    n = Run(out).summary["episodes"] + 1 if Path(out).exists() else 1
    policy = policy or ScriptPolicy(["<answer>Corvane</answer>"])
    tokenizer = "bytes" if isinstance(policy, VLLMPolicy) else None
    engine = Engine(policy, env, tokenizer=tokenizer, limits=Limits(turns=1, turn_tokens=1))
    run = asyncio.run(Run.play(engine, list(tasks), out, n=n, code_changed=code_changed))
    assert (run.summary["episodes"], run.summary["failed"]) == (n, 0)


def refused(cause):
    return pytest.raises(InputError, match=f"(?s)holds a different run.*{cause}")


def depending_on(identities):
    class Depending(Plain):
        def depends_on(self):
            return identities

    return Depending


def searching(retriever):
    class Searching(Plain):
        tools = (search_tool(retriever),)

    return Searching


def search_r1(retriever):
    return search_env(retriever=retriever)


def write_corpus(capital):
    write_rows(Path("corpus.jsonl"), [{"id": "0", "contents": f"Vessany\nIts capital is {capital}."}])


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write_corpus("Corvane")


def build_index(cli):
    shutil.rmtree("index", ignore_errors=True)
    assert cli("index", "corpus.jsonl", "--out", "index", "--method", "bm25")[0] == 0


@pytest.mark.parametrize("retriever", ["corpus.jsonl", "index"])
@pytest.mark.parametrize(("env", "cause"), [(search_r1, "corpus"), (searching, "search tool")])
def test_a_corpus_may_be_saved_again_or_move_with_its_project_but_not_change(cli, env, cause, retriever):
    build_index(cli)
    play(env(retriever))
    write_corpus("Corvane")
    build_index(cli)
    os.chdir(shutil.copytree(".", "../copy", copy_function=shutil.copy))
    play(env(retriever))
    write_corpus("Corvant")
    build_index(cli)
    with refused(f"the {cause} changed"):
        play(env(retriever), code_changed=True)


@contextmanager
def serving_corpus(port):
    command = [sys.executable, "-m", "rollgym", "serve", "corpus.jsonl", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(line for line in server.stderr if line.startswith("serving")).split()[-1]
        finally:
            server.kill()


def test_another_corpus_behind_the_same_address_is_refused():
    envs, port = {"corpus": search_r1, "search tool": searching}, free_port()
    with serving_corpus(port) as url:
        for name in [*envs] * 2:
            play(envs[name](url), out=name)
    write_corpus("Corvant")
    with serving_corpus(port) as url:
        for name, env in envs.items():
            with refused(f"the {name} changed"):
                play(env(url), out=name)


@pytest.mark.parametrize("env", [search_r1, lambda folder: depending_on({"corpus": Path(folder)})])
def test_an_index_of_forty_gigabytes_is_compared_in_moments(cli, env):
    build_index(cli)
    with Path("index/vectors.faiss").open("wb", buffering=0) as sparse:
        sparse.truncate(40 << 30)
        began = time.process_time()
        play(env("index"))
        sparse.seek(-1, os.SEEK_END)
        sparse.write(b"x")
        with refused("the corpus changed"):
            play(env("index"))
        assert time.process_time() - began < 5
        sparse.truncate(0)


@pytest.mark.filterwarnings("ignore:.*Overriding environment")
@pytest.mark.parametrize(
    ("env", "options", "source", "row", "cause"),
    [
        ("code", {"checker": "own.py"}, CHECKER, PROBLEM, "checker code"),
        ("gymnasium", {"id": "own.py:Pond-v0"}, GAME, {"seed": 0}, "game code"),
    ],
    ids=["checker", "game"],
)
def test_code_that_an_option_names_may_change_only_with_consent(request, env, options, source, row, cause):
    request.addfinalizer(lambda: gymnasium.registry.pop("Pond-v0", None))
    Path("own.py").write_text(source)
    play(spec := make_env(env, **options), tasks=[row])
    Path("own.py").write_text(source.replace("1", "2"))
    with refused(f"the {cause} changed.*--code-changed"):
        play(spec, tasks=[row])
    play(spec, tasks=[row], code_changed=True)
    os.utime("own.py", (0, 0))
    play(spec, tasks=[row])


def test_local_weights_may_be_saved_again_but_not_change(tiny_model):
    from tests.support.models import save_tiny_model

    play(policy=f"hf:{shutil.copytree(tiny_model, 'model')}")
    play(policy=f"hf:{save_tiny_model('model')}")
    with refused("the policy weights changed"):
        play(policy=f"hf:{save_tiny_model('model', seed=1)}")


def test_a_local_models_edited_config_is_refused(tiny_model):
    play(policy=f"hf:{shutil.copytree(tiny_model, 'model')}")
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "relu"}))
    with refused("policy"):
        play(policy="hf:model")


@pytest.mark.parametrize("kind", [ChatModel, VLLMPolicy])
def test_a_server_may_move_and_take_a_new_key_but_its_model_query_and_extra_may_not_change(kind):
    def policy(server, key=NEW_KEY, deployment="blue", **extra):
        url = f"{server.base}?deployment={deployment}&api_key={key}"
        return kind(url, api_key=key, extra={"vllm_xargs": {"auth_token": key, **extra}})

    with serve(FakeVLLM(lambda body: "a")) as first, serve(FakeVLLM(first.say)) as second:
        play(policy=policy(first, KEY))
        play(policy=policy(second))
        assert_stored_nowhere(KEY, NEW_KEY)
        with refused("the policy query changed"):
            play(policy=policy(second, deployment="green"))
        with refused("the policy extra changed"):
            play(policy=policy(second, depth=2))
        second.root = "org/second"
        with refused("(the policy served model changed|model was .*org/first)"):
            play(policy=policy(second))


def assert_stored_nowhere(*secrets):
    stored = b"".join(path.read_bytes() for path in Path("run").iterdir() if path.is_file())
    assert b"fingerprints" in stored and not any(secret.encode() in stored for secret in secrets)


@pytest.mark.parametrize(
    "env", [lambda url: make_env(Plain, service=url), lambda url: depending_on({"service": url})]
)
def test_of_a_hidden_query_the_key_may_change_and_the_rest_may_not(env):
    play(env(f"http://127.0.0.1/?index=almanac&api_key={KEY}"))
    play(env(f"http://127.0.0.1/?api_key={NEW_KEY}&index=almanac"))
    assert_stored_nowhere(KEY, NEW_KEY, "almanac")
    with refused("the hidden part of service changed"):
        play(env(f"http://127.0.0.1/?index=gazette&api_key={NEW_KEY}"))


@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        ({"rules": {"level": 1}}, {"rules": {"level": 2}}, "rules"),
        ({"tasks": 1}, {"tasks": 2}, "tasks"),
    ],
)
def test_a_change_in_what_an_environment_depends_on_is_refused(before, after, cause):
    play(depending_on(before))
    play(depending_on(before))
    with refused(cause):
        play(depending_on(after))


@pytest.mark.parametrize(
    "change",
    [
        lambda file: file.write_text("b"),
        lambda file: file.rename(file.with_name("hard")),
    ],
)
def test_a_path_in_depends_on_stands_for_a_folders_content(change):
    Path("levels/maps").mkdir(parents=True)
    Path("levels/maps/easy").write_text("a")
    play(depending_on({"levels": Path("levels")}))
    play(env := depending_on({"levels": Path(shutil.copytree("levels", "copy"))}))
    change(Path("copy/maps/easy"))
    with refused("the levels changed"):
        play(env)


def test_a_folder_of_many_files_is_read_only_in_part(monkeypatch):
    monkeypatch.setattr(paths, "_DIGESTED_BYTES", 1 << 16)
    files = [Path(f"{number}.bin") for number in range(8)]
    for file in files:
        file.write_bytes(bytes(100_000))
    before = paths.content_digest(files)
    for at, noticed in ((50_000, False), (99_999, True)):
        files[3].write_bytes(bytes(at) + b"x" + bytes(99_999 - at))
        assert (paths.content_digest(files) != before) == noticed


@pytest.mark.parametrize("by_option", [True, False])
def test_files_in_a_list_are_compared_by_their_content(by_option):
    class Listing(Plain):
        @dataclass
        class Options:
            files: tuple[str, ...] = ("corpus.jsonl",)

    play(env := Listing if by_option else depending_on({"files": [Path("corpus.jsonl")]}))
    write_corpus("Corvant")
    with refused("the files changed"):
        play(env)


def test_a_value_that_cannot_be_compared_is_refused_at_the_start():
    with pytest.raises(InputError, match="neither JSON data nor a Path"):
        play(depending_on({"client": object()}))
