"""Another library's game, TextArena's 2048, kept apart from the episodes that run beside it.

pip install textarena
rollgym run examples/12_textarena.py:Tiles --limit 100 --policy POLICY --out DIR

TextArena seeds Python's global random generator, and draws from it at every move. Episodes take turns on one
event loop, so each would get the others' tiles. Here each episode keeps that generator's state to itself.
"""

import random
from contextlib import contextmanager

import textarena

from rollgym import Defaults, Env, Limits, Message, Observation, Task, Turn, check_env

TURN = Turn(stop="</action>")
RULE = "End each reply with one move, written between <action> and </action>."


class Tiles(Env):
    observation_role = "user"

    @classmethod
    def generate_task(cls, seed, options):
        return Task(id=seed, source="2048", prompt="Reach a 32 tile.")

    @classmethod
    def defaults(cls, options):
        return Defaults(Limits(turns=60))

    @contextmanager
    def own_random(self):
        """Never await inside it, or move the game to a thread: no other episode may run meanwhile."""
        others = random.getstate()
        random.setstate(self.random_state)
        try:
            yield
        finally:
            self.random_state = random.getstate()
            random.setstate(others)

    async def areset(self, task, *, seed=None):
        self.random_state = random.Random(seed).getstate()
        with self.own_random():
            # The raw game gives only what is new. The default one repeats the whole history at each turn.
            self.game = textarena.make("2048-v0-ultra-easy-raw")
            self.game.reset(num_players=1, seed=seed)
        return Observation(f"{self.news()}\n\n{RULE}", TURN)

    async def astep(self, action):
        _, tagged, move = action.reply.removesuffix("</action>").rpartition("<action>")
        with self.own_random():
            done, _ = self.game.step(f"[{move.strip().strip('[]')}]" if tagged else "")
        return None if done else Observation([Message("user", self.news())], TURN)

    async def agrade(self, actions):
        rewards, players = self.game.close()
        # TextArena pays for the starting tiles even if the player forfeits by two invalid moves.
        return rewards[0] if rewards and not players[0]["invalid_move"] else 0.0

    def news(self):
        _, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)


if __name__ == "__main__":
    check_env(Tiles, limit=1)
    with Tiles() as env:
        print(env.reset(seed=7)[0], env.step("<action>[Left]</action>")[0], sep="\n")
