import json

import pytest

from rollgym import (
    ContainerSpec,
    InputError,
    Limits,
    Refused,
    Task,
    ToolEnv,
    edit,
    make_env,
    shell,
)
from rollgym.plugins import import_place
from rollgym.sandboxes.local import LocalContainer
from tests.support import ROOT, write_rows
from tests.support.task_folders import BASE, play_in

pytestmark = pytest.mark.containers
TASK = Task(id="1", prompt="Look around.")
FORKS = """python3 -c '
import os, time
while True:
    try:
        if not os.fork(): time.sleep(999)
    except OSError:
        print("full", flush=True); time.sleep(999)
'"""


class Bare(ToolEnv):
    grades_state = True
    tools = (shell, edit)
    user = None

    async def areset(self, task, *, seed=None):
        spec = ContainerSpec(
            image=BASE,
            workdir="/work",
            memory_mb=256,
            processes=64,
            storage_mb=8,
            env={"A": "b c", "LINES": "1\n2"},
        )
        self.container = await self.start_container(spec, user=self.user)
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        return (await self.container.run("test -e done")).status == 0


@pytest.fixture(params=["attached", "one exec for each command"])
def any_transport(request, monkeypatch):
    if request.param != "attached":
        monkeypatch.delattr(LocalContainer, "attach")


async def shown(*commands, seconds=None, kind=Bare):
    async with make_env(kind).open(limits=Limits(tool_seconds=seconds)) as pool:
        return (await play_in(pool, TASK, *commands))[1]


def edit_call(**arguments):
    return f"<edit>{json.dumps(arguments)}</edit>"


async def test_the_folder_variables_and_functions_are_kept_however_a_command_ends(any_transport):
    look = 'echo "$PWD $X $(printenv Y) $(f)"'
    endings = [
        "true",
        "exit 3",
        "sleep 99",
        "while :; do :; done",
        "set -e; false",
        "exec true",
        "kill -9 $$",
        "kill -9 -1 $$",
    ]
    commands = [
        "cd /tmp; X=1; export Y=2; f() { echo 3; }",
        *(c for ending in endings for c in (ending, look)),
    ]
    results = await shown(*commands, seconds=1)
    assert results[2::2] == ["/tmp 1 2 3\n[exit status 0]"] * len(endings)
    assert "exited with status 3" in results[3] and "stopped after 1 s" in results[5]


async def test_a_command_gets_no_input_and_cannot_derail_the_next(any_transport):
    odd = [
        "cat",
        "read x",
        "python3",
        "echo 'unclosed",
        "cat <<END\nno end",
        "exec > /dev/null",
        "break",
        "exec < /dev/zero",
        "printf '\\xff\\0'",
    ]
    results = await shown(*(c for each in odd for c in (each, "echo next")), seconds=5)
    assert results[1::2] == ["next\n[exit status 0]"] * len(odd)
    assert not any("stopped after" in result for result in results)


async def test_long_output_shows_both_ends(any_transport):
    [result] = await shown("seq 1 500000")
    assert result.startswith("1\n2\n") and result.endswith("499999\n500000\n[exit status 0]")
    assert "[... 3378895 bytes left out ...]" in result and len(result) < 10_100


async def test_a_timeout_ends_what_the_command_started_and_spares_earlier_jobs(any_transport):
    _, stopped, left = await shown(
        "sleep 777 &",
        "echo begun; (setsid sleep 888 &); yes > /dev/null | sleep 999; touch after",
        "pgrep -a sleep; ls",
        seconds=1,
    )
    assert stopped == "Error: the command was stopped after 1 s\nbegun"
    assert "777" in left and not any(word in left for word in ("888", "999", "after"))


async def test_jobs_and_the_last_status_are_kept():
    results = await shown("sleep 99 & false", "echo $?; kill %1; wait; jobs; echo é")
    assert results[1].startswith("1\n") and "Running" not in results[1] and "é" in results[1]


async def test_a_job_can_be_interrupted_and_outlives_an_exec():
    server = "python3 -c 'import time; time.sleep(99)' & sleep 0.5; kill -INT $!; wait $!"
    interrupted, _, _, left = await shown(server, "sleep 777 &", "exec sleep 99", "pgrep -a sleep", seconds=2)
    assert "KeyboardInterrupt" in interrupted and "777" in left and "sleep 99" not in left


async def test_tools_work_on_a_large_file_and_without_the_working_folder():
    make = "cd /tmp; rmdir /work; seq 100000 > large"
    _, edited, end = await shown(make, edit_call(path="large", old="100000", new="end"), "tail -1 large")
    assert edited == "Edited large." and end.startswith("end")


async def test_a_flood_is_stopped_and_the_shell_goes_on():
    flood, after = await shown("yes", "echo next", seconds=2)
    assert "stopped after 2 s" in flood and len(flood) < 10_200 and after == "next\n[exit status 0]"


async def test_the_shell_recovers_from_the_cap_on_processes():
    full, after = await shown(FORKS, "ls -d /tmp; pgrep -c python3", seconds=2)
    assert "full" in full and after.startswith("/tmp\n0\n")


async def test_the_limits_hold():
    memory, cpu, size, end, network = await shown(
        "python3 -c 'bytearray(400 << 20).count(1); b = b\"x\" * (400 << 20)'",
        "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2> /dev/null",
        "head -c 20000000 /dev/zero > big; wc -c < big",
        "kill -9 1; kill 1; sleep 0.2; echo alive",
        "ls /sys/class/net",
    )
    assert memory.endswith("[exit status 137]") and cpu.startswith("100000") and str(8 << 20) in size
    assert end.startswith("alive") and network.startswith("lo\n[")


async def test_it_has_the_specs_variables_and_none_of_ours(monkeypatch):
    monkeypatch.setenv("OURS", "private")
    monkeypatch.setenv("https_proxy", "http://name:private@127.0.0.1:9")
    listing, values = await shown("env", 'echo "$A|$LINES"')
    assert "private" not in listing and values.startswith("b c|1\n2\n")


async def test_edit_writes_and_replaces_from_the_shells_folder(any_transport):
    name = "a 'b'/$(touch x).txt"
    _, wrote, twice, absent, once, missing, content = await shown(
        "cd /tmp",
        edit_call(path=name, new="é one\r\ntwo\r\ntwo\r\n"),
        edit_call(path=name, old="two", new="2"),
        edit_call(path=name, old="three", new="3"),
        edit_call(path=name, old="one\ntwo", new="$1\n\\2"),
        edit_call(path="nowhere", old="a", new="b"),
        "cat a*/*; ls",
    )
    assert (wrote, once) == (f"Wrote {name}.", f"Edited {name}.")
    assert "occurs 2 times" in twice and "occurs 0 times" in absent and "No such file" in missing
    assert content == "é $1\r\n\\2\r\ntwo\r\na 'b'\n[exit status 0]"


async def test_a_path_that_no_command_line_holds_is_the_models_mistake():
    [result] = await shown(edit_call(path="x" * 200_000, new=""))
    assert result.endswith("is not a path")


async def test_both_tools_act_as_the_user():
    kind = type("Nobody", (Bare,), {"user": "nobody"})
    who, denied = await shown("whoami", edit_call(path="/etc/new", new=""), kind=kind)
    assert who.startswith("nobody") and "Permission denied" in denied
    with pytest.raises(Refused, match="no user 'absent'"):
        await shown(kind=type("Absent", (Bare,), {"user": "absent"}))


async def test_a_container_that_the_model_wrecks_is_graded():
    async with make_env(Bare).open() as pool:
        graded, results = await play_in(pool, TASK, "touch done; rm /bin/bash; kill -9 -1 $$", "true")
    assert results[1].startswith("Error: no command can start")
    assert graded.reward.value == 0 and "no command can start" in graded.reward.notes["container"]


async def test_a_tool_with_no_container_names_the_cure():
    with pytest.raises(InputError, match="start_container"):
        await shown("true", kind=type("Forgetful", (Bare,), {"areset": ToolEnv.areset}))


def test_the_example_passes_probe(cli, tmp_path):
    [task] = import_place(f"{ROOT}/examples/10_shell.py").TASKS
    rows = write_rows(
        tmp_path / "tasks.jsonl", [{"prompt": task.prompt, "answer": task.answer, **task.extra}]
    )
    status, out, err = cli(
        "probe", f"{ROOT}/examples/10_shell.py:Shell", "--tasks", rows, "--set", f"image={BASE}"
    )
    assert not status and "1 with a reference" in out, out + err
