"""A stand-in for a chat API, as strict about histories as OpenAI's. A character is a token."""

import asyncio
import json
import re

from aiohttp import web


class FakeChat:
    """`say(body)` gives the text that the model would write, a whole message, or a response to send as it is.

    Like the real ones, it takes a stop string off. Only as "sglang" or "vllm" does it say which matched.
    """

    def __init__(self, say, owner="openai", models=("m",), settings=None, window=None):
        self.say, self.owner, self.models, self.settings = say, owner, models, settings
        self.names_stop = {"sglang": "matched_stop", "vllm": "stop_reason"}.get(owner)
        self.window, self.requests, self.keys = window, [], []

    @property
    def base(self):
        return f"{self.url}/v1"

    @property
    def policy(self):
        return f"openai:{self.base}"

    async def handle(self, request):
        if request.path == "/v1/models":
            card = {"owned_by": self.owner, "max_model_len": self.window}
            return web.json_response({"data": [{"id": name, **card} for name in self.models]})
        if request.path == "/server_info" and self.settings:
            return web.json_response(self.settings)
        if request.path != "/v1/chat/completions":
            return refusal("not found", 404)
        body = await request.json()
        self.requests.append(body)
        self.keys.append(request.headers.get("Authorization"))
        if fault := _fault_in(body):
            return refusal(fault)
        if self.window and _prompt_tokens(body) + body.get("max_tokens", 1) > self.window:
            return refusal(f"This model's maximum context length is {self.window} tokens.")
        said = self.say(body)
        said = await said if asyncio.iscoroutine(said) else said
        if isinstance(said, web.Response):
            return said
        return web.json_response(self._complete(body, {"content": said} if isinstance(said, str) else said))

    def _complete(self, body, message):
        thought, text = message.get("reasoning_content", ""), message.get("content") or ""
        whole, reason, matched = thought + text, "tool_calls" if "tool_calls" in message else "stop", None
        limit = body.get("max_tokens") or body.get("max_completion_tokens")
        limit = limit or (self.window and self.window - _prompt_tokens(body))
        if limit and len(whole) > limit:
            whole, reason = whole[:limit], "length"
        count = len(whole)
        if found := [(whole.find(stop), stop) for stop in body.get("stop", ()) if stop in whole]:
            at, matched = min(found)
            whole, reason, count = whole[:at], "stop", at + len(matched)
        message = message | {"role": "assistant", "content": whole[len(thought) :] or None}
        if thought:
            message["reasoning_content"] = whole[: len(thought)]
        choice = {"message": message, "finish_reason": reason}
        if self.names_stop:
            choice[self.names_stop] = matched
        usage = {"prompt_tokens": _prompt_tokens(body), "completion_tokens": count}
        return {"choices": [choice], "usage": usage}


def _prompt_tokens(body):
    return sum(len(message["content"]) for message in body["messages"])


def _fault_in(body):
    if len(body.get("stop", ())) > 4:
        return "at most 4 sequences"
    waiting = []
    for message in body["messages"]:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in waiting:
                return "a tool message must answer a call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return "each call needs a tool message"
        for made in message.get("tool_calls", ()):
            json.loads(made["function"]["arguments"])
            waiting.append(made["id"])
    return None


def refusal(message, status=400, **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def error(status, message, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status)


def turns(*replies):
    """Gives each conversation these replies in order."""
    return lambda body: replies[sum(message["role"] == "assistant" for message in body["messages"])]


def call(name, arguments, call_id="c1", **more):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}, **more}


def verdict(body, words):
    """The line that a judge was asked for."""
    return f"{re.search(r'VERDICT [0-9a-f]+:', body['messages'][0]['content'])[0]} {words}"
