"""A rollout back end for verl that samples from a transformers model, in SGLang's place."""

import asyncio

import ray
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.replica import RolloutReplica, TokenOutput


@ray.remote(num_cpus=0)
class Server:
    def __init__(self, path, seed):
        self.model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)
        self.tokenizer = AutoTokenizer.from_pretrained(path)
        self.version, self.paused = None, False
        torch.manual_seed(seed)

    async def generate(self, request_id, prompt_ids, sampling_params, **_):
        temperature, stops = sampling_params["temperature"], sampling_params.get("stop", ())
        ids, logprobs, version = [], [], self.version
        unread, cache, reason = prompt_ids, None, "length"
        while len(ids) < sampling_params["max_tokens"]:
            if self.paused or self.version != version:
                reason = "abort"
                break
            output = self.model(torch.tensor([unread]), past_key_values=cache, logits_to_keep=1)
            distribution = (output.logits[0, -1] / (temperature or 1)).log_softmax(-1)
            token = int(distribution.exp().multinomial(1) if temperature else distribution.argmax())
            ids.append(token)
            logprobs.append(float(distribution[token]))
            text = self.tokenizer.decode(ids)
            if token == self.tokenizer.eos_token_id or any(stop in text for stop in stops):
                reason = "stop"
                break
            unread, cache = [token], output.past_key_values
            await asyncio.sleep(0)  # so that an abort can come in mid-turn
        return TokenOutput(
            token_ids=ids, log_probs=logprobs, stop_reason=reason, extra_fields={"global_steps": version}
        )

    async def load(self, weights, version):
        self.model.load_state_dict(weights)
        self.version = version

    async def sleep(self):
        """The weights are erased, so that a missed update cannot go unseen."""
        for parameter in self.model.parameters():
            parameter.zero_()

    async def abort_all_requests(self, **_):
        self.paused = True

    async def resume_generation(self):
        self.paused = False


class Replica(RolloutReplica):
    async def launch_servers(self):
        self._server_address = f"sampler-{self.replica_rank}"
        server = Server.options(name=self._server_address)
        self._server_handle = server.remote(self.model_config.path, self.config.seed + self.replica_rank)
        self.servers = [self._server_handle]


class Adapter(BaseRollout):
    """The training worker's side, which sends its weights to the server."""

    async def update_weights(self, weights, global_steps=None, **_):
        copies = {name: tensor.detach().clone() for name, tensor in weights}
        server = ray.get_actor(f"sampler-{torch.distributed.get_rank()}")
        await server.load.remote(copies, global_steps)

    async def resume(self, tags):
        pass

    async def release(self):
        pass
