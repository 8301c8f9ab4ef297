"""A plain Gymnasium loop, driven by any OpenAI-compatible chat server.

    python examples/07_chat_api.py http://127.0.0.1:30000/v1 MODEL

This passes text, so it serves for evaluation. For training, the engine keeps the exact tokens.
"""

import os
import sys
from importlib.resources import files

import gymnasium
import httpx

import rollgym

url, model = sys.argv[1:]
data = files(rollgym) / "cli/demo_data"
key = os.environ.get("OPENAI_API_KEY", "none")
options = {
    "retriever": data / "corpus.jsonl",
    "tasks": data / "questions.jsonl",
    "examples": 3,
    "max_turns": 3,
}

with gymnasium.make("rollgym/SearchR1-v0", **options) as env:
    _, info = env.reset(seed=0)
    messages = [
        {"role": message.role, "content": message.content} for message in info["observation"].messages
    ]
    over = False
    while not over:
        stops = info["observation"].turn.stop
        request = {"model": model, "messages": messages, "stop": stops, "max_tokens": 64, "temperature": 0}
        reply = httpx.post(
            f"{url}/chat/completions", json=request, headers={"Authorization": f"Bearer {key}"}, timeout=300
        )
        [choice] = reply.raise_for_status().json()["choices"]
        text = choice["message"]["content"] or ""
        if choice["finish_reason"] == "stop":
            # The API leaves out the tag that it stopped at, so close the one that was opened last.
            opened = {text.rfind(stop.replace("/", "")): stop for stop in stops}
            text += opened[max(opened)] if max(opened) >= 0 else ""
        observation, reward, terminated, truncated, info = env.step(text)
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": observation}]
        over = terminated or truncated
        print(text, observation)
    print("reward:", reward)
