"""A web search API as a rate-limited tool. This one speaks SearXNG's JSON.

SEARCH_URL=http://127.0.0.1:8888/search python examples/06_web_search.py
"""

import os

import httpx

from rollgym import Task, ToolEnv, Unavailable, tool


# The limits hold across all of an engine's episodes. With `remote`, a timeout is an outage.
@tool(rate=5, concurrency=4, timeout=10, remote=True)
async def web_search(query: str) -> str:
    """Searches the web."""
    try:
        async with httpx.AsyncClient() as client:
            reply = await client.get(os.environ["SEARCH_URL"], params={"q": query, "format": "json"})
        results = reply.raise_for_status().json()["results"]
    except (httpx.HTTPError, ValueError) as error:
        # Not the model's fault, so the episode fails and is not scored as a wrong answer.
        raise Unavailable(f"the search API is out: {type(error).__name__}") from None
    return "\n".join(f"{hit['title']}: {hit.get('content', '')}" for hit in results[:3]) or "Nothing found."


class WebQA(ToolEnv):
    tools = (web_search,)

    async def grade(self, answer: str) -> float:
        return float(answer.lower() == self.task.answer.lower())


if __name__ == "__main__":
    with WebQA(tasks=[Task(id="1", prompt="What is the capital of Peru?", answer="Lima")]) as env:
        env.reset()
        print(env.step("<web_search>capital of Peru</web_search>")[0])
        print("reward:", env.step("<answer>Lima</answer>")[1])
