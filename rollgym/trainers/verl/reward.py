"""verl's custom reward function, for environments of one turn."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from rollgym.concurrency.background import block_on
from rollgym.data.columns import PROMPT, QUESTION, find
from rollgym.envs.spec import Pool, make_env
from rollgym.envs.text_episode import TextEpisode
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
    """`score` and the metrics. Here verl cannot leave an episode out, so a lasting outage is raised."""
    options = {name: value for name, value in options.items() if name not in _VERLS_ARGUMENTS}
    row = {**(extra_info or {}), "data_source": data_source, "reward_model": {"ground_truth": ground_truth}}
    if find(row, PROMPT + QUESTION) is None:
        row["prompt"] = "(verl does not pass the prompt)"

    async def open_pool() -> tuple[Pool, AsyncExitStack]:
        stack = AsyncExitStack()
        return await stack.enter_async_context(make_env(env, **options).open(scoring=True)), stack

    async def score(tries: int) -> dict[str, float]:
        pool, _ = await once(("score", env, repr(options)), open_pool)
        instance = pool.new()
        try:
            reward = await TextEpisode(instance, to_task(type(instance), row, "verl"), None).score(
                solution_str
            )
        except Unavailable:
            if tries == 1:
                raise
            return await score(tries - 1)
        return {**reward.metrics, "score": reward.value}

    return block_on(score(_TRIES))
