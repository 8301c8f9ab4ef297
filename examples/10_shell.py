"""A shell and an editor in a container of the episode's own, graded by the repository's tests.

The grade copies the program into a fresh container, so neither editing the tests nor replacing Python earns
anything. The tests run it in a process of its own, so exiting early earns nothing either.
It needs podman or Docker. For tasks that come as folders, use the built-in `terminal`.
"""

import sys
from dataclasses import dataclass

from rollgym import ContainerSpec, Reward, Task, ToolEnv, edit, shell

PROGRAM = 'import sys\n\nprint(sys.argv[1].replace(" ", "-"))\n'
TESTS = """\
import subprocess, sys
for title, slug in [("a b", "a-b"), ("Hello World", "hello-world")]:
    printed = subprocess.check_output([sys.executable, "slug.py", title], text=True)
    assert printed == slug + "\\n", printed
"""
TASKS = [
    Task(
        id="1",
        prompt="Mend slug.py, so that `python3 tests.py` passes.",
        answer="sed -i 's/.replace/.lower().replace/' slug.py",
        extra={"program": PROGRAM, "tests": TESTS},
    )
]


@dataclass
class Options:
    image: str = "docker.io/library/python:3.12-slim"


class Shell(ToolEnv[Options]):
    grades_state = True
    tools = (shell, edit)

    async def repository(self, program):
        container = await self.start_container(ContainerSpec(image=self.options.image, workdir="/repository"))
        await container.run("cat > slug.py", stdin=program)
        await container.run("cat > tests.py", stdin=self.task.extra["tests"])
        return container

    async def areset(self, task, *, seed=None):
        self.container = await self.repository(task.extra["program"])
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        program = await self.container.run("head -c 100000 slug.py", seconds=10)
        fresh = await self.repository(program.output)
        tests = await fresh.run("python3 -I tests.py", seconds=600)
        return Reward(tests.status == 0, notes={"tests": tests.text[-2000:]})

    def references(self, task):
        return [f"<shell>{task.answer}</shell>"]

    def junk(self, task):
        return super().junk(task) | {
            "emptied tests": "<shell>echo > tests.py</shell>",
            "an early exit": "<shell>echo 'import os; os._exit(0)' > slug.py</shell>",
        }


if __name__ == "__main__":
    with Shell(tasks=TASKS, image=sys.argv[1] if sys.argv[1:] else Options.image) as env:
        env.reset()
        for command in ("python3 tests.py", TASKS[0].answer, "python3 tests.py"):
            print("$", command, env.step(f"<shell>{command}</shell>")[0])
        print("reward:", env.step("It passes now.")[1])
