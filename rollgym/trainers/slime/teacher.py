"""On-policy distillation from a teacher that SGLang serves at --rm-url."""

from functools import partial
from typing import Any

import msgspec

from rollgym.errors import ServerError
from rollgym.net import HttpClient, Retrier, parse_url, shown

#: The two functions of slime's own recipe.
STOCK_REWARD = "slime.rollout.on_policy_distillation.reward_func"
STOCK_POST_PROCESS = "slime.rollout.on_policy_distillation.post_process_rewards"
_TIMEOUT = 600.0


def has_served_teacher(args: Any) -> bool:
    return bool(getattr(args, "use_opd", False)) and args.opd_type == "sglang"


def trains_on_teacher_alone(args: Any) -> bool:
    return getattr(args, "custom_reward_post_process_path", None) == STOCK_POST_PROCESS


class Teacher:
    """slime asks its teacher only about a sample that has no reward yet, and ours always have one."""

    def __init__(self, args: Any, patience: float) -> None:
        self._args, self._url = args, parse_url(args.rm_url)
        self._retrier = Retrier(patience)

    async def score(self, sample: Any) -> None:
        """Give the sample the teacher's log-prob of each response token, observations included."""
        reply = await self._retrier.run(partial(self._ask, sample.tokens))
        scored = reply.get("meta_info", {}).get("input_token_logprobs") or []
        if [entry[1] for entry in scored] != sample.tokens:
            raise ServerError(
                f"the teacher at {shown(self._url)} did not score the {len(sample.tokens)} tokens that it "
                "was sent. --rm-url must be the /generate route of an SGLang server"
            )
        sample.teacher_log_probs = [entry[0] for entry in scored[-sample.response_length :]]
        if trains_on_teacher_alone(self._args):
            # That function reads the teacher's reply from the reward, and then trains on a reward of 0.
            sample.reward = reply

    async def _ask(self, tokens: list[int]) -> dict[str, Any]:
        body = {
            "input_ids": tokens,
            "sampling_params": {"temperature": self._args.rollout_temperature, "max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        client = HttpClient(timeout=_TIMEOUT)  # slime never says when a lasting one could be closed
        try:
            reply = await client.send(self._url, body)
        finally:
            await client.aclose()
        if reply.status != 200:
            raise ServerError(f"the teacher at {client.explain(self._url, reply)}")
        try:
            return msgspec.json.decode(reply.body, type=dict[str, Any])
        except msgspec.DecodeError:
            raise ServerError(
                f"the teacher at {shown(self._url)} did not answer with a JSON object"
            ) from None
