"""Packs engines as for a Ray worker, and opens them in another process. No cluster is started."""

import pickle
import subprocess
import sys

from rollgym import ChatModel, Engine, Judge, Scorer
from rollgym.rollout.ray.worker import PackedEngine
from tests.policies.test_names import SOURCE
from tests.support import search_env
from tests.support.chat import FakeChat, verdict
from tests.support.serving import serve

UNPACK = """
import asyncio, pathlib, pickle, sys
from rollgym import Task

async def main(folder):
    for packed in pickle.loads((folder / "packed").read_bytes()):
        async with packed.unpack(folder / "worker") as engine:
            print((await engine.run(Task(id="1", prompt="?", answer="Corvane"))).reward)

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


def test_a_users_policy_and_shape_and_a_chat_api_with_a_judge_are_packed_for_ray(tmp_path, monkeypatch):
    file = tmp_path / "mine.py"
    file.write_text(SOURCE)
    shape = tmp_path / "shapes.py"
    shape.write_text("def triple(episode):\n    return 3 * episode.reward\n")

    def say(body):
        judging = body["messages"][0]["role"] == "system"
        return verdict(body, "yes, no") if judging else "<answer>Corvane</answer>"

    monkeypatch.setenv("ROLLGYM_API_KEY", "sk-secret")
    with serve(FakeChat(say)) as api:
        scorer = Scorer(Judge(ChatModel(api.base), ["a", "b"]))
        engines = [
            Engine(f"{file}:Constant", search_env(), tokenizer="bytes"),
            Engine(api.policy, search_env(), scorer=scorer),
            Engine(f"{file}:Constant", search_env(), tokenizer="bytes", shape=f"{shape}:triple"),
        ]
        packed = pickle.dumps(list(map(PackedEngine.of, engines)))
        (tmp_path / "packed").write_bytes(packed)
        file.unlink()
        shape.unlink()
        out = subprocess.check_output([sys.executable, "-c", UNPACK, tmp_path], text=True)
    assert out.split() == ["1.0", "0.5", "3.0"] and b"sk-secret" not in packed
