"""A policy that samples given ids and ignores every stop, so that the engine has to do the cutting."""

from rollgym import Engine, Generation, Policy
from rollgym.analysis.audit.checks import Audit
from rollgym.policies.policy import WeightSpan
from tests.support import TASK, search_env


class Abort(list):
    """A turn that the server aborts after these tokens."""


def spell(tokenizer, pieces):
    """Each piece of text is tokenised on its own; a number is an id."""
    pieces = [pieces] if isinstance(pieces, str) else pieces
    return [n for p in pieces for n in ([p] if isinstance(p, int) else tokenizer.encode([(p, True)]))]


class Replay(Policy):
    def __init__(self, *turns, version="1", end=None):
        self.turns, self.version, self.end = list(turns), version, end
        self.requests, self.generations = [], []

    async def start(self, tokenizer):
        self.tokenizer = tokenizer
        return tokenizer

    async def generate(self, request):
        turn = self.turns[len(self.requests)]
        self.requests.append(request)
        aborted = isinstance(turn, Abort)
        end = spell(self.tokenizer, [self.end or self.tokenizer.eos_id])
        whole = spell(self.tokenizer, turn) + ([] if aborted else end)
        ids = whole[: request.max_tokens]
        finish = "length" if ids != whole else "abort" if aborted else "eos"
        logprobs = [-(len(self.requests) + n / 1024) for n in range(len(ids))]
        versions = (WeightSpan(self.version, 0, len(ids)),)
        self.generations.append(
            Generation(ids, logprobs, finish, "tempered", versions, {}, {"copy": list(ids)})
        )
        return self.generations[-1]


async def play(tokenizer, *turns, env=None, task=TASK, resume=None, version="1", end=None, **settings):
    """One episode, which must also pass the audit. Returns it with the policy."""
    policy = Replay(*turns, version=version, end=end)
    async with Engine(policy, env or search_env(), tokenizer=tokenizer, **settings) as engine:
        episode = await engine.run(task, resume=resume)
        assert Audit(engine.tokenizer).check(episode) is None
    return episode, policy
