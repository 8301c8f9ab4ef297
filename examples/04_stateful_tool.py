"""A tool that is a method keeps its state on the episode's environment."""

from rollgym import Task, ToolEnv, ToolError, check_env, tool


class Lock(ToolEnv):
    @tool
    def guess(self, number: str) -> str:
        """Tries a number on the lock, which says whether the code is higher or lower."""
        if not (number.isdecimal() and len(number) < 4):
            raise ToolError("write a number from 0 to 999")
        self.tries += 1
        if self.tries > 10:
            return "The lock has jammed."
        if int(number) == self.task.answer:
            return "open"
        return "higher" if int(number) < self.task.answer else "lower"

    tools = (guess,)

    async def areset(self, task, *, seed=None):
        self.tries = 0
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        return float(answer == str(self.task.answer))

    # These two are optional. They let an aborted episode go on in another process.
    def snapshot(self):
        return [self.tries, self.call_counts]

    async def arestore(self, task, state):
        self.tries, self.call_counts = state


if __name__ == "__main__":
    check_env(Lock, tasks := [Task(id="1", prompt="Find the lock's code.", answer=731)])
    with Lock(tasks=tasks) as env:
        env.reset()
        print(*(env.step(f"<guess>{number}</guess>")[0] for number in (500, 750, 731)))
        print("tries:", env.tries, "reward:", env.step("<answer>731</answer>")[1])
