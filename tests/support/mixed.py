"""A mix of four environments, with model-written rows and replies that earn each one's full reward."""

from tests.support import CORPUS, write_rows

REVERSE = """
from rollgym import Env, Observation, Reward

class Reverse(Env):
    async def areset(self, task, *, seed=None):
        return Observation(f"Write this backwards: {task.prompt}")

    async def astep(self, action):
        return None

    async def agrade(self, actions):
        right = bool(actions) and actions[-1].reply == self.task.prompt[::-1]
        return Reward(right, {"letters": len(self.task.prompt)})

    def references(self, task):
        return [task.prompt[::-1]]
"""
ROWS = [
    {"id": "0", "data_source": "nq", "question": "What is the capital of Vessany?", "answer": "Corvane"},
    {"id": "0", "data_source": "openai/gsm8k", "question": "What is 6 times 7?", "answer": "42"},
    {"id": "0", "data_source": "words", "question": "stressed"},
    {"data_source": "dice", "seed": 3},
]
REPLIES = {
    "nq": ["<search>Vessany</search>", "<answer>Corvane</answer>"],
    "openai/gsm8k": ["\\boxed{42}"],
    "words": ["desserts"],
    "dice": ["</go>"] * 3,
}


def routes(folder):
    (folder / "reverse.py").write_text(REVERSE)
    return {
        "nq": {"env": "search-r1", "options": {"retriever": str(CORPUS), "top_k": 1}, "limits": {"turns": 3}},
        "*gsm8k": {"env": "math"},
        "words": {"env": f"{folder}/reverse.py:Reverse"},
        "dice": {"env": "tests.support.games:Dice"},
    }


def script(folder, **other_replies):
    replies = REPLIES | other_replies
    rows = [{"source": source, "response": turns} for source, turns in replies.items()]
    return write_rows(folder / "script.jsonl", rows)
