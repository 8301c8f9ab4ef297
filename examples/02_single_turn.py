"""An environment of one turn: a prompt, no further observation, and a grade."""

from rollgym import Env, Observation, Task, check_env


class Reverse(Env):
    async def areset(self, task, *, seed=None):
        return Observation(f"Write this word backwards, and nothing else: {task.prompt}")

    async def astep(self, action):
        return None

    async def agrade(self, actions):
        return float(bool(actions) and actions[-1].reply.strip() == self.task.prompt[::-1])


if __name__ == "__main__":
    check_env(Reverse, tasks := [Task(id="1", prompt="stressed")])
    with Reverse(tasks=tasks) as env:
        print(env.reset()[0], "\nreward:", env.step("desserts")[1])
