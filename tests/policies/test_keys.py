"""A key goes only to the service that it is for."""

import asyncio
from contextlib import aclosing

import pytest
from aiohttp import web
from yarl import URL

from rollgym import ChatModel, Engine, InputError, Judge, Request, Scorer, ServerError, SGLangPolicy
from rollgym.policies.sglang import server
from tests.policies.test_sglang_servers import Smg
from tests.support import TASK, search_env
from tests.support.chat import FakeChat, refusal, verdict
from tests.support.serving import serve, until
from tests.support.sglang import FakeSGLang


@pytest.fixture(autouse=True)
def policys_key(monkeypatch):
    monkeypatch.setenv("ROLLGYM_API_KEY", "policy")


class Listener:
    """Refuses every request, and notes the key that it came with."""

    def __init__(self):
        self.keys = []

    async def handle(self, request):
        self.keys.append(request.headers.get("Authorization"))
        return refusal("no", 401)


def answer_or_judge(body):
    return verdict(body, "yes") if body["messages"][0]["role"] == "system" else "<answer>Corvane</answer>"


@pytest.mark.parametrize(
    ("own", "sent"), [(None, ["Bearer policy", None]), ("", [None, None]), ("own", ["Bearer own"] * 2)]
)
async def test_a_chat_model_has_the_environments_key_only_as_the_policy(own, sent):
    with serve(FakeChat(answer_or_judge)) as api:
        model = ChatModel(api.base, api_key=own)
        async with Engine(model, search_env(), scorer=Scorer(Judge(model, "It is right."))) as engine:
            await engine.run(TASK)
    assert api.keys == sent


async def test_a_policy_from_a_file_has_the_environments_key(tmp_path):
    with serve(FakeChat(answer_or_judge)) as api:
        (tmp_path / "models.py").write_text(f"import rollgym\nmine = rollgym.ChatModel({api.base!r})")
        async with Engine(f"{tmp_path}/models.py:mine", search_env()) as engine:
            await engine.run(TASK)
    assert api.keys == ["Bearer policy"]


@pytest.mark.parametrize(("model", "raised"), [(None, InputError), ("m", ServerError)])
async def test_a_chat_model_that_is_refused_says_to_pass_its_own_key(model, raised):
    with serve(Listener()) as api, pytest.raises(raised, match=r"401.*`api_key` of its ChatModel"):
        async with ChatModel(api.url, model) as chat:
            await chat.reply("Hello")
    assert set(api.keys) == {None}


async def test_an_empty_key_sends_none_to_sglang(smol):
    with serve(Listener()) as api:
        async with aclosing(SGLangPolicy(api.url, api_key="")) as policy:
            with pytest.raises(InputError, match="key in `api_key`"):
                await policy.start(smol)
    assert set(api.keys) == {None}


async def test_a_redirect_is_not_followed(chat):
    with serve(Listener()) as other:
        api = chat(lambda body: web.Response(status=307, headers={"Location": other.url}))
        async with Engine(api.policy, search_env()) as engine:
            with pytest.raises(ServerError, match="307"):
                await engine.run(TASK)
    assert not other.keys


@pytest.mark.parametrize(
    ("router", "worker", "shared"),
    [
        ("http://node1:30000", "http://node2:31000", True),
        ("http://127.0.0.1:30000", "http://localhost:31000", True),
        ("https://router.example", "https://worker.example", True),
        ("https://router.example", "http://node2:31000", False),
        ("http://node1:30000", "http://127.0.0.1:31000", False),
        ("http://node1:30000", "http://0.0.0.0:31000", False),
        ("http://node1:30000", "http://localhost:31000", False),
    ],
)
def test_a_worker_has_its_routers_key_unless_its_address_means_another_machine_here(router, worker, shared):
    assert server.shares_key(URL(router), URL(worker)) == shared


@pytest.mark.parametrize(("shared", "sent"), [(True, "Bearer policy"), (False, None)])
async def test_a_worker_that_may_not_have_the_key_is_asked_without_it(smol, monkeypatch, shared, sent):
    monkeypatch.setattr(server, "shares_key", lambda router, worker: shared)
    front = FakeSGLang(smol, lambda body: [5, 6])
    with serve(Listener()) as worker, serve(Smg(front)) as router:
        front.stall_after, front.url, front.api_key = 1, worker.url, "policy"
        async with aclosing(SGLangPolicy(router.url)) as policy:
            await policy.start(smol)
            asked = len(worker.keys)
            generating = asyncio.create_task(policy.generate(Request([5], 9)))
            await until(lambda: front.running)
            generating.cancel()
            await until(lambda: worker.keys[asked:])
    assert asked and set(worker.keys) == {sent}
