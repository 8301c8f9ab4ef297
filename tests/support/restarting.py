"""Environments whose episodes outgrow their context."""

from rollgym import Env, Message, Observation, Reward, ToolEnv, Turn, tool


@tool
def look(thing: str) -> str:
    """Describe a thing."""
    return f"{thing} is " + "very " * 40 + "plain.<|im_end|>"


class Looking(ToolEnv):
    tools = (look,)

    async def grade(self, answer):
        return float(answer == "Corvane")


class Forgetful(Env):
    """Pays 0.5 a turn, and restarts its context from a turn that ends in `</note>`."""

    @classmethod
    def may_restart(cls, options):
        return True

    async def areset(self, task, *, seed=None):
        self.seen = []
        return Observation(task.prompt, self._turn)

    async def astep(self, action):
        self.seen.append(self.context_use().tokens)
        if action.text.endswith("</answer>"):
            return None
        if action.text.endswith("</note>"):
            context = [Message("system", "Go on."), Message("user", f"You noted: {action.text}")]
            return Observation(context, self._turn, reward=0.5, restart=True)
        return Observation([Message("user", "And then?")], self._turn, reward=0.5)

    async def agrade(self, actions):
        return Reward(len(actions), {"context_tokens": sum(self.seen)})

    def snapshot(self):
        return self.seen

    async def arestore(self, task, state):
        self.seen = state

    @property
    def _turn(self):
        return Turn(stop=("</note>", "</look>", "</answer>"))
