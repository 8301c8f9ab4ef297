import json

from msgspec.structs import replace

from rollgym import SGLangPolicy
from tests.support.replay import spell


class Forced(SGLangPolicy):
    """The server is made to sample `turns`, and after them samples freely."""

    def __init__(self, url, tokenizer, turns):
        super().__init__(url)
        self.scripts = [[*spell(tokenizer, turn), tokenizer.eos_id] for turn in turns]

    async def generate(self, request):
        self._extra = {}
        if self.scripts:
            self._extra = {"custom_logit_processor": json.dumps({"callable": b"cforcing\nForce\n.".hex()})}
            forcing = {"custom_params": {"script": self.scripts.pop(0)}}
            request = replace(request, sampling=replace(request.sampling, extra=forcing))
        generation = await super().generate(request)
        return replace(generation, logprob_kind="constrained") if self._extra else generation
