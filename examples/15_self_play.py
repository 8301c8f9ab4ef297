"""Both sides of TextArena's tic-tac-toe, played by the policy, and each trained on its own result.

pip install openai textarena
rollgym run examples/15_self_play.py:TicTacToe --limit 10 -n 8 --policy POLICY --out DIR
"""

import textarena
from openai import AsyncOpenAI, BadRequestError

from rollgym import AgentEnv, Task

SIDES = ("first", "second")


class TicTacToe(AgentEnv):
    # TextArena pays 1, 0 or -1, and an episode that cannot be graded must earn no more than a loss.
    forfeit_reward = -1.0

    @classmethod
    def generate_task(cls, seed, options):
        return Task(id=seed, source="tic-tac-toe", prompt="Play tic-tac-toe.")

    async def solve(self, task, endpoint):
        roles = [endpoint.role(side) for side in SIDES]
        conversations = [[], []]
        # This game draws nothing. See example 12 for one that does.
        game = textarena.make("TicTacToe-v0-raw")
        game.reset(num_players=2)
        async with AsyncOpenAI(base_url=endpoint.url, api_key=endpoint.key) as client:
            done = False
            while not done:
                player, news = game.get_observation()
                # Only the game's own words, so that neither side can write to the other.
                told = "\n".join(text for sender, text, _ in news if sender == textarena.GAME_ID)
                messages = conversations[player]
                messages.append({"role": "user", "content": told})
                try:
                    reply = await client.chat.completions.create(model=roles[player].model, messages=messages)
                except BadRequestError as error:
                    if error.code != "context_length_exceeded":
                        raise
                    return {SIDES[player]: -1, SIDES[1 - player]: 0}  # It ran into a limit.
                messages.append(reply.choices[0].message)
                done, _ = game.step(reply.choices[0].message.content)
        rewards, _ = game.close()
        return {side: rewards[player] for player, side in enumerate(SIDES)}
