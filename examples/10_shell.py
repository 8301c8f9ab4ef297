"""A shell in a workspace of the episode's own, under bubblewrap, graded by the repository's tests.

The grade runs a fresh copy of the tests, so editing them earns nothing. They run the program in a process
of its own, so neither does exiting early. Bubblewrap hides the network and the host's files, but does not
cap processes or the disk: for training, run this in a container that does.
"""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

from rollgym import InputError, Task, ToolEnv, ToolError, tool

SECONDS = 20
FILES = {"slug.py": 'import sys\n\nprint(sys.argv[1].replace(" ", "-"))\n'}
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
        extra={"files": FILES, "tests": TESTS},
    )
]


class Shell(ToolEnv):
    grades_state = True
    workspace = None

    @tool(ordered=True, concurrency=16)
    async def shell(self, command: str) -> str:
        """Runs a shell command in the repository. Files last between calls."""
        status, output = await run(command, "--bind", self.workspace.name, "/repository")
        if status is None:
            raise ToolError(f"the command took over {SECONDS} s")
        return f"{output}[exit status {status}]"

    tools = (shell,)

    @classmethod
    @asynccontextmanager
    async def connect(cls, options):
        # Otherwise a host that forbids bubblewrap would look like a model that fails every test.
        status, output = await run("python3 -c pass", "--dir", "/repository")
        if status != 0:
            raise InputError(f"bubblewrap cannot run Python here: {output}")
        yield None

    async def areset(self, task, *, seed=None):
        self.workspace = TemporaryDirectory(prefix="workspace-")
        for name, text in {**task.extra["files"], "tests.py": task.extra["tests"]}.items():
            Path(self.workspace.name, name).write_text(text)
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        with TemporaryDirectory() as fresh:
            Path(fresh, "tests.py").write_text(self.task.extra["tests"])
            mounts = ("--ro-bind", self.workspace.name, "/repository", "--ro-bind", fresh, "/fresh")
            status, _ = await run("python3 -I /fresh/tests.py", *mounts)
        return status == 0

    async def aend(self):
        if self.workspace is not None:
            await asyncio.to_thread(self.workspace.cleanup)

    def references(self, task):
        return [f"<shell>{task.answer}</shell>"]

    def junk(self, task):
        return super().junk(task) | {
            "emptied tests": "<shell>echo > tests.py</shell>",
            "an early exit": "<shell>echo 'import os; os._exit(0)' > slug.py</shell>",
        }


async def run(command, *mounts):
    """A command's exit status, or None if it took too long, and the start of its output."""
    arguments = [
        "--unshare-all",
        "--die-with-parent",
        "--cap-drop",
        "ALL",
        "--dev",
        "/dev",
        "--tmpfs",
        "/tmp",
    ]
    for folder in ("/usr", "/bin", "/lib", "/lib64", sys.base_prefix):
        arguments += ["--ro-bind-try", folder, folder]
    arguments += [*mounts, "--chdir", "/repository"]
    with TemporaryFile() as script, TemporaryFile() as output:
        script.write(command.encode(errors="replace"))
        script.seek(0)
        process = await asyncio.create_subprocess_exec(
            *("bwrap", *arguments, "sh", "-c", 'ulimit -f 20000; ulimit -v 2000000; eval "$(cat)"'),
            env={"PATH": f"{sys.base_prefix}/bin:/usr/bin:/bin"},
            stdin=script,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = await asyncio.wait_for(process.wait(), SECONDS)
        except TimeoutError:
            status = None
        finally:
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
        output.seek(0)
        return status, output.read(4000).decode(errors="replace")


if __name__ == "__main__":
    with Shell(tasks=TASKS) as env:
        env.reset()
        for command in ("python3 tests.py", TASKS[0].answer, "python3 tests.py"):
            print("$", command, env.step(f"<shell>{command}</shell>")[0])
        print("reward:", env.step("It passes now.")[1])
