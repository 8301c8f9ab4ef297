"""A stand-in for SGLang, for faults. tests/policies/test_stand_in.py holds it to recordings of a real one."""

import asyncio

from aiohttp import web

from tests.support import SMOL

_KEYS = {
    *("max_new_tokens", "stop", "temperature", "top_p", "top_k", "min_p", "ignore_eos", "no_stop_trim"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "skip_special_tokens", "sampling_seed"),
    *("custom_params", "stop_token_ids"),
}


class FakeSGLang:
    """`model(body)` gives the ids to sample. `fault(request, reply)` may edit or replace the reply."""

    def __init__(self, tokenizer, model, *, fault=lambda request, reply: None, context=2048, **info):
        self.tokenizer, self.model, self.fault, self.context = tokenizer, model, fault, context
        self.info = {
            "version": "0.5.23",
            "max_req_input_len": context - 6,
            "max_total_num_tokens": 2**24,
            "skip_tokenizer_init": False,
        } | info
        self.routes = {
            "/get_model_info": {"model_path": SMOL, "tokenizer_path": SMOL, "is_generation": True},
            "/get_server_info": self.info,
        }
        self.api_key = None
        #: How many tokens it adds to each request's length, as speculative decoding does.
        self.draft_tokens = 0
        self.version = "v7"
        self.abort_calls = 0
        #: A generation waits for an abort once it has this many tokens.
        self.stall_after = None
        self.bodies, self.headers, self.running, self.aborted = [], [], {}, []

    async def handle(self, request):
        if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.path in self.routes:
            return web.json_response(self.routes[request.path])
        if request.path == "/abort_request":
            self.abort_calls += 1
            rid = (await request.json())["rid"]
            for other in [other for other in self.running if other.startswith(rid) and rid in self.running]:
                self.aborted.append(other)
                self.running[other].set()
            return web.Response()
        if request.path != "/generate":
            raise web.HTTPNotFound
        body = await request.json()
        self.bodies.append(body)
        self.headers.append(request.headers)
        if refusal := self._refusal(body):
            return web.json_response({"error": refusal}, status=400)
        reply = await self._generate(body)
        response = self.fault(request, reply)
        return web.json_response(reply) if response is None else response

    def _refusal(self, body):
        parameters, length = body["sampling_params"], len(body["input_ids"])
        if unknown := parameters.keys() - _KEYS:
            return f"unknown field `{unknown.pop()}`"
        counted, asked = length + self.draft_tokens, parameters["max_new_tokens"]
        too_long = (
            f"The input ({counted} tokens) is longer than the model's context length ({self.context} tokens)."
        )
        too_many = (
            f"Requested token count exceeds the model's maximum context length of {self.context} tokens. "
            f"You requested a total of {counted + asked} tokens: {counted} tokens from the input messages "
            f"and {asked} tokens for the completion."
        )
        not_allowed = (
            f"Input length ({length} tokens) exceeds the maximum allowed length ({self.context - 6} tokens)."
        )
        checks = {
            "input_ids cannot be empty.": not length,
            "Duplicate request ID detected": body.get("rid") in self.running,
            "at most 32 stop strings are allowed": len(parameters.get("stop", ())) > 32,
            "top_k must be -1 (disable) or at least 1": parameters.get("top_k") == 0,
            too_long: counted >= self.context,
            too_many: counted + asked > self.context,
            not_allowed: length >= self.context - 6,
        }
        return next(({"message": message} for message, wrong in checks.items() if wrong), None)

    async def _generate(self, body):
        parameters, prompt, rid = body["sampling_params"], body["input_ids"], body.get("rid", "")
        cap = min(parameters["max_new_tokens"], self.context - 2 - len(prompt))
        stops = parameters.get("stop", [])
        window = 1 + max((len(self.tokenizer.encode_prompt(stop)) for stop in stops), default=0)
        ids, reason = [], None
        for token in [*self.model(body), self.tokenizer.eos_id]:
            if len(ids) == self.stall_after:
                self.running[rid] = asyncio.Event()
                await self.running[rid].wait()
                del self.running[rid]
                reason = {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
                break
            ids.append(token)
            if matched := [stop for stop in stops if stop in self.tokenizer.decode(ids[-window:])]:
                reason = {"type": "stop", "matched": matched[0]}
            elif token == self.tokenizer.eos_id and not parameters.get("ignore_eos"):
                reason = {"type": "stop", "matched": token}
            elif len(ids) == cap:
                reason = {"type": "length", "length": cap}
            if reason:
                break
        meta = {
            "id": rid,
            "finish_reason": reason,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(ids),
            "weight_version": self.version,
            "weight_versions": [{"version": self.version, "start": 0, "end": len(ids)}],
            "output_token_logprobs": [[-(token % 97) / 50, token, None] for token in ids],
        }
        return {"text": "unused", "output_ids": ids, "meta_info": meta}


def searcher(tokenizer):
    """A model that searches up to twice and then answers, as its prompt and seed decide."""

    def model(body):
        seed = body["sampling_params"].get("sampling_seed", 0)
        searches = tokenizer.decode(body["input_ids"]).count("<information>Doc")
        tag = "search" if searches == 0 or (searches == 1 and seed % 2) else "answer"
        return tokenizer.encode_text(
            f"<think>{seed}</think><{tag}>Corvane{' x' * (seed % 3 == 0)}</{tag}>. junk"
        )

    return model
