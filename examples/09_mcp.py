"""An MCP server's tools. Each episode starts a server of its own, and the reward asks it what was booked.

It needs the `mcp` extra.
"""

import json
import sys
from pathlib import Path

from rollgym import Call, Task, ToolEnv, mcp_tools

SERVER = [sys.executable, Path(__file__).with_name("hotel_server.py")]
TASKS = [Task(id="1", prompt="Book the free room for Ada.", answer="Ada")]


class Hotel(ToolEnv):
    tools = (mcp_tools(SERVER),)
    grades_state = True

    async def grade(self, answer):
        made, wrong = self.call_counts
        if made == wrong:  # nothing has changed, so no server need be started to ask
            return 0
        [result] = await self.run_calls([Call("bookings")])
        return result.ok and json.loads(result.text)["2"] == self.task.answer

    def references(self, task):
        return [booking(task.answer)]

    def junk(self, task):
        return super().junk(task) | {"a claim": "It is booked.", "another guest": booking("Nobody")}


def booking(guest):
    return f"<book>{json.dumps({'room': 2, 'guest': guest})}</book>"


if __name__ == "__main__":
    with Hotel(tasks=TASKS) as env:
        print(env.reset()[0])
        for turn in ("<bookings></bookings>", booking("Ada"), booking("Ada")):
            print(turn, env.step(turn)[0])
        print("reward:", env.step("Room 2 is hers.")[1])
