"""verl's custom reward function, for environments of one turn."""

import atexit
from collections.abc import Mapping
from typing import Any

from rollgym.concurrency.background import block_on, close_in_background
from rollgym.concurrency.holding import Holder
from rollgym.data.columns import PROMPT, QUESTION, find, plain_name, scope
from rollgym.envs.env import Env
from rollgym.envs.episode.pool import Pool
from rollgym.envs.episode.written import grade_response
from rollgym.envs.generated import TaskMaker
from rollgym.envs.spec import make_env
from rollgym.errors import Unavailable
from rollgym.trainers.player import once
from rollgym.trainers.rows import to_task

_TRIES = 3
# verl adds these to every call when a reward model is running.
_VERLS_ARGUMENTS = ("reward_router_address", "reward_model_tokenizer")


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    env: Any,
    **options: Any,
) -> dict[str, float]:
    """Grade a one-turn response as verl's custom reward function, and return `score` and the metrics.

    Of verl's `reward_kwargs`, `env` names the environment, and the others are its options.

    verl has no value for "no reward" here, so a refusal is raised, and so is an outage after three tries.
    """
    options = {name: value for name, value in options.items() if name not in _VERLS_ARGUMENTS}
    row = {**(extra_info or {}), "data_source": data_source, "reward_model": {"ground_truth": ground_truth}}
    if find(row, PROMPT + QUESTION) is None:
        row["prompt"] = "(verl does not pass the prompt)"

    async def open_pool() -> Pool[Env]:
        holder = Holder(make_env(env, **options).open(scoring=True))
        pool = await holder.open()
        atexit.register(close_in_background, holder.close)
        return pool

    async def score(tries: int) -> dict[str, float]:
        pool = await once(("score", env, repr(options)), open_pool)
        with scope.within(left_alone=map(plain_name, extra_info or ())):  # the model has answered already
            task = to_task(TaskMaker(pool.env_class, pool.options), row, "verl")
        try:
            reward = await grade_response(pool.new(), task, solution_str)
        except Unavailable:
            if tries == 1:
                raise
            return await score(tries - 1)
        return {**reward.metrics, "score": reward.value}

    return block_on(score(_TRIES))
