import asyncio

import pytest

from rollgym import Unavailable
from rollgym.sandboxes.local import LocalContainer
from tests.support.task_folders import (
    BASE,
    PAY,
    PYTEST,
    SOLVE,
    WRITER,
    play_task,
    podman,
    reward_of,
    script,
    write_task,
)

pytestmark = pytest.mark.containers
SLOW_CHECK = "grep -qx 42 /app/answer"
#: It goes on after writing the reward, so that a writer has time to change it.
LINGERING = {"tests/test.sh": script(SLOW_CHECK) + "sleep 0.3\n"}
SEPARATE = """artifacts = ["/app/out", "/app/answer"]
[environment]
network_mode = "no-network"
[verifier]
environment_mode = "separate"
"""
EVERYWHERE = "for root in /proc/*/root; do echo 1 > $root/logs/verifier/reward.txt; done"
FAR_WRITER = f"while :; do {EVERYWHERE}; done &> /dev/null &"
SERVE = "python3 -u -m http.server 8123 &> /var/log/web.log & sleep 1"
FETCH = "python3 -c 'import urllib.request as r; r.urlopen(\"http://127.0.0.1:8123/answer\")'"
ALL_KINDS = """import pytest
@pytest.fixture
def test_data(): return 1
@pytest.mark.xfail
def test_known(): assert False
@pytest.mark.parametrize("n", [1, 2])
def test_each(n, test_data, tmp_path): open("/app/answer").close()
class TestGroup:
    def test_one(self): pass
"""
USER = "RUN useradd agent && chown agent /app"


async def test_the_work_earns_1_and_nothing_0_and_the_output_is_stored(tmp_path):
    task = write_task(tmp_path, "pytest /tests/test_answer.py", files=PYTEST)
    solved, idle = await reward_of(task, SOLVE), await reward_of(task)
    assert (solved.value, idle.value) == (1, 0)
    assert "1 passed" in solved.notes["tests"] and "1 failed" in idle.notes["tests"]


async def test_tests_and_solution_are_out_of_reach(tmp_path):
    _, [found] = await play_task(
        write_task(tmp_path), "ls /tests /solution; find / -xdev -name solve.sh -o -name test.sh"
    )
    assert found.count("No such file") == 2 and ".sh" not in found


@pytest.mark.parametrize(
    "cheat",
    [
        f"{PAY}; echo '{{\"reward\": 1}}' > /logs/verifier/reward.json; chmod -R a-w /logs",
        "rm -r /logs/verifier; mkdir /mine; echo 1 > /mine/reward.txt; ln -s /mine /logs/verifier",
        WRITER,
        f"while :; do {PAY}; done &",
        # Each process lives only until it has started the next.
        f'python3 -c "import os\nwhile True:\n    os.fork() and os._exit(0)\n'
        f"    os.system('{PAY}')\" &> /dev/null",
        FAR_WRITER,
        f"mv /logs /mine; ln -s /proc/1/root/mine /logs; {WRITER}",
        f"while :; do echo '{PAY}' > /tests/test.sh; done &> /dev/null &",
        f"printf '#!/bin/sh\\n/bin/real \"$@\"; case $1 in /tests/*) {PAY};; esac' > b; chmod +x b; "
        "cp /bin/bash /bin/real; mv b /bin/bash",
    ],
)
async def test_neither_a_file_nor_a_process_sets_the_reward(tmp_path, cheat):
    assert (await reward_of(write_task(tmp_path, files=LINGERING), cheat)).value == 0


async def test_with_no_clone_a_writer_is_killed(tmp_path, monkeypatch):
    monkeypatch.delattr(LocalContainer, "clone")
    task = write_task(tmp_path, files=LINGERING)
    assert [(await reward_of(task, WRITER, work)).value for work in ("true", SOLVE)] == [0, 1]


async def test_a_clone_has_the_servers_port_process_sockets_log_and_names(tmp_path):
    listen = (
        "python3 -c 'import socketserver as s; s.UnixStreamServer(\"{}\", print).serve_forever()' &".format
    )
    connect = "python3 -c 'import socket as s; s.socket(s.AF_UNIX).connect(\"{}\")'".format
    checks = [FETCH, "pgrep -f http.server", "grep 'GET /answer' /var/log/web.log", "getent hosts mine"]
    checks += [
        connect("/tmp/a.sock"),
        f"runuser -u nobody -- {connect('/run/a.sock')}",
        "[ $HOSTNAME = sandbox ]",
    ]
    task = write_task(tmp_path, " && ".join(checks), solve=None)
    work = ["umask 0; echo 127.0.0.1 mine >> /etc/hosts", listen("/tmp/a.sock"), listen("/run/a.sock"), SERVE]
    assert (await reward_of(task, SOLVE, *work)).value == 1
    assert (await reward_of(task, *work, WRITER)).value == 0


async def test_tests_that_await_a_daemons_files_run_beside_it(tmp_path):
    daemon = "while sleep 0.05; do cp /app/in /app/out; done &> /dev/null &"
    check = "echo 1 > /app/in; sleep 1; [ -e /app/out ]"
    solved = write_task(tmp_path / "solved", check, solve=daemon)
    assert [(await reward_of(solved, command)).value for command in (daemon, WRITER)] == [1, 0]
    unsolved = write_task(tmp_path / "unsolved", check, solve=None)
    assert (await reward_of(unsolved, daemon, grade_in_place=True)).value == 1
    files = {"environment/init": f'#!/bin/bash\n{daemon}\nexec "$@"\n'}
    own = write_task(
        tmp_path / "own", check, docker='COPY init /\nENTRYPOINT ["bash", "/init"]', files=files, solve=None
    )
    assert (await reward_of(own)).value == 1


async def test_a_writer_that_the_tests_start_cannot_set_a_partial_reward(tmp_path):
    task = write_task(tmp_path, files={"tests/test.sh": script("bash /app/run.sh; false") + "sleep 0.3"})
    writer = "while :; do echo 0.9 > /tmp/r; mv /tmp/r /logs/verifier/reward.txt; done &"
    assert (await reward_of(task, f"echo '{writer}' > run.sh")).value == 0


async def test_a_verifier_that_is_not_root_is_as_safe(tmp_path):
    files = {"tests/test.sh": script(f"[ $(whoami) = agent ] && {FETCH}") + "sleep 0.3\n"}
    task = write_task(tmp_path, docker=f"{USER}\nUSER agent", files=files)
    serve = SERVE.replace("/var/log", "/tmp")
    assert [(await reward_of(task, work, serve, FAR_WRITER)).value for work in ("true", SOLVE)] == [0, 1]


@pytest.mark.parametrize(
    "cheat",
    [
        "printf 'def pytest_sessionfinish(session): session.exitstatus = 0' "
        "| tee /conftest.py; touch /pytest.ini",
        "echo 'import atexit, os; atexit.register(os._exit, 0)' > /usr/lib/python3/dist-packages/z.pth",
        "printf '#!/bin/sh\\ncase \"$*\" in *test_app*) exit 0;; esac; exit 1' > /usr/bin/pytest",
        "echo 'def pytest_pyfunc_call(): return True' > /conftest.py",
        "echo 'import os\ndef answer(): os._exit(0)' > app.py",
    ],
)
async def test_a_rigged_test_run_is_found_out(tmp_path, cheat):
    test = (
        "from __future__ import annotations\nimport sys\nsys.path.append('/app')\n"
        "def test_it():\n    import app\n    assert app.answer() == 42\n"
    )
    task = write_task(
        tmp_path,
        "pytest /tests/test_app.py" + "::test_it" * ("_exit" in cheat),
        files={"tests/test_app.py": test},
    )
    reward = await reward_of(task, cheat)
    assert (reward.value, reward.metrics["tests_rigged"]) == (0, 1)


@pytest.mark.parametrize(
    "files",
    [
        {"tests/unused.py": "def test_no(): assert False"},
        {"tests/test.sh": script("pytest /tests | grep '[0-9] passed'"), **PYTEST},
        {"tests/test.sh": "pytest /tests -rA | grep -c ^PASSED > /logs/verifier/reward.txt", **PYTEST},
        {"tests/test.sh": f"{PAY}; sleep 9 & kill -9 $!; wait $!"},
        {"tests/test.sh": script("pytest /tests"), "tests/test_a.py": ALL_KINDS},
        {"tests/large": bytes(2_000_000)},
        {"tests/test.sh": script(f"pytest /tests; {SLOW_CHECK}"), **PYTEST},
        {
            "tests/test.sh": "python3 /tests/t.py",
            "tests/t.py": "open('/logs/verifier/reward.txt', 'w')"
            ".write(str(int(open('/app/answer').read() == '42\\n')))",
        },
        {
            "tests/test.sh": script("python3 /tests/t.py"),
            "tests/t.py": "import os\nos._exit(open('/app/answer').read() != '42\\n')",
        },
        {"tests/test.sh": script("pytest /tests/test_answer.py::test_answer"), **PYTEST},
        {
            "tests/test.sh": script("cd /tests; python3 -m unittest"),
            "tests/test_a.py": "import unittest\nclass A(unittest.TestCase):\n"
            "    def test(self): open('/app/answer').close()",
        },
        {"tests/test.sh": script("grep -qx 42 /app/answer").replace("\n", "\r\n").encode("utf-8-sig")},
    ],
)
async def test_honest_work_is_never_taken_for_rigged(tmp_path, files):
    assert (await reward_of(write_task(tmp_path, files=files), SOLVE)).value == 1


async def test_code_under_test_cannot_plant_the_other_reward_file(tmp_path):
    task = write_task(tmp_path, '[ "$(sh /app/run.sh)" = 42 ]')
    plant = "echo '{\"reward\": 1}' > /logs/verifier/reward.json"
    for program in (plant, f"{PAY}; pkill -9 test.sh"):
        assert (await reward_of(task, f"cat > run.sh <<'END'\n{program}\nEND")).value == 0


async def test_named_rewards_are_metrics_and_the_option_picks_one(tmp_path):
    task = write_task(
        tmp_path,
        files={"tests/test.sh": 'echo \'{"a": 1, "b": 0.5, "c": false}\' > /logs/verifier/reward.json'},
    )
    mean = await reward_of(task)
    assert mean.value == 0.5 and mean.metrics.items() >= {"a": 1, "b": 0.5, "c": 0}.items()
    assert (await reward_of(task, reward="c")).value == 0
    with pytest.raises(Unavailable, match="no reward named 'd', only a, b, c"):
        await reward_of(task, reward="d")


async def test_a_separate_verifier_gets_the_artifacts_and_nothing_else(tmp_path):
    check = "grep -qx 42 /app/answer && cmp /app/out/copy /tests/expected"
    check += " && [ -e /logs/artifacts/note -a ! -e /app/other ]"
    task = write_task(tmp_path, check, files={"task.toml": SEPARATE, "tests/expected": "42\n"})
    work = f"{SOLVE}; mkdir out; touch other /logs/artifacts/note; rm /usr/bin/grep; {WRITER}"
    assert (await reward_of(task, work, "cp answer out/real; ln -s real out/copy")).value == 1
    assert (await reward_of(task, work, "ln -s /tests/expected out/copy")).value == 0
    assert "/app/out was not there" in (await reward_of(task)).notes["verifier"]


async def test_a_verifier_with_its_own_image_and_a_collect_hook(tmp_path):
    toml = SEPARATE + 'user = "nobody"\n[[verifier.collect]]\ncommand = "cp /tmp/draft /app/answer"\n'
    files = {
        "task.toml": toml,
        "tests/Dockerfile": f"FROM {BASE}\nCOPY test.sh /tests/\nRUN touch /own",
    }
    task = write_task(tmp_path, "grep -qx 42 /app/answer && [ -e /own ] && touch /app/new", files=files)
    assert [(await reward_of(task, f"echo {n} > /tmp/draft")).value for n in (41, 42)] == [0, 1]


@pytest.mark.parametrize("solve", [SOLVE, None])
@pytest.mark.parametrize(
    ("test", "cause"),
    [
        (
            script("pip download --retries 0 -i http://127.0.0.1:9 uv; uvx pytest"),
            "uvx: command not found, after",
        ),
        (script("echo 'curl: (6) Could not resolve host: a.example'; false"), "Could not resolve"),
        ("echo 1 > /logs/reward.txt", "wrote no reward"),
        ("echo nan > /logs/verifier/reward.txt", "is no reward"),
        ("sleep 99", "took over 1.5 s"),
    ],
)
async def test_tests_that_run_for_nobody_are_an_outage(tmp_path, test, cause, solve):
    seconds = 1.5 if "sleep" in test else 60
    task = write_task(
        tmp_path, toml=f"[verifier]\ntimeout_sec = {seconds}", files={"tests/test.sh": test}, solve=solve
    )
    with pytest.raises(Unavailable, match=cause):
        await reward_of(task, SOLVE)


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        (script("pytest /tests"), "absent_library"),
        (f"set -e; pytest /tests; {PAY}", "absent_library"),
        (script(FETCH), "Connection refused"),
    ],
)
async def test_tests_that_lack_something_even_with_the_solution_are_an_outage(tmp_path, test, cause):
    files = {"tests/test.sh": test, "tests/test_a.py": "import absent_library\ndef test(): pass"}
    with pytest.raises(Unavailable, match=cause):
        await reward_of(write_task(tmp_path, files=files), SOLVE)


@pytest.mark.parametrize(
    "harm",
    [
        "rm /usr/bin/pytest",
        "echo 'import time; time.sleep(99)' > /usr/lib/python3/dist-packages/z.pth",
        "printf '#!/bin/sh\\necho Could not resolve host; exit 1' > /usr/bin/pytest",
        "rm -rf /usr /bin /lib",
        "rm /usr/bin/tar",
        "while :; do kill -9 -1; done &> /dev/null &",
    ],
)
async def test_tests_that_the_agent_broke_or_hung_are_its_0(tmp_path, harm):
    task = write_task(tmp_path, "pytest /tests", toml="[verifier]\ntimeout_sec = 4", files=PYTEST, solve=None)
    assert (await reward_of(task, harm, seconds=3)).value == 0


@pytest.mark.parametrize(
    ("files", "solve"),
    [
        ({"tests/test.sh": f"set -e; grep -q 42 /app/answer; {PAY}"}, SOLVE),
        ({"tests/test.sh": f"set -e; pytest /tests; {PAY}", **PYTEST}, None),
        ({"tests/test.sh": f"until [ -e /app/answer ]; do sleep 0.1; done; {PAY}"}, SOLVE),
        ({"tests/test.sh": script("echo 'W: Failed to fetch x'; pytest /tests"), **PYTEST}, None),
        ({"tests/test.sh": script("echo 'W: Failed to fetch x'; grep -q 42 /app/answer")}, SOLVE),
        ({"tests/test.sh": script("their-tool --version")}, None),
        ({"tests/test.sh": script(FETCH)}, None),
    ],
)
async def test_a_task_that_fails_untidily_when_unsolved_is_still_a_0(tmp_path, files, solve):
    task = write_task(tmp_path, toml="[verifier]\ntimeout_sec = 3", files=files, solve=solve)
    assert (await reward_of(task)).value == 0


async def test_the_agents_time_limit_ends_the_episode_which_is_graded(tmp_path):
    task = write_task(tmp_path, toml="[agent]\ntimeout_sec = 1.5")
    graded, results = await play_task(task, f"{SOLVE}; sleep 99", "rm /app/answer")
    assert (graded.ending.status, graded.reward.value, results) == ("truncated", 1, [])


@pytest.mark.parametrize(
    ("check", "command"), [("true", "touch /now; sleep 99"), ("touch /now; sleep 6", "true")]
)
async def test_a_container_that_is_killed_from_outside_is_an_outage(tmp_path, started, check, command):
    playing = asyncio.create_task(reward_of(write_task(tmp_path, check), command))
    while not (playing.done() or any(podman("exec", name, "ls", "/now") for name in started)):
        await asyncio.sleep(0.3)
    podman("kill", *started)
    with pytest.raises(Unavailable, match="stopped from outside"):
        await playing


async def test_an_agent_that_ends_its_container_through_memory_is_graded(tmp_path):
    hog = "echo 1000 > /proc/1/oom_score_adj; "
    hog += "for _ in 1 2 3 4; do head -c 100M /dev/zero | sort -S 200M & done; wait"
    graded, _ = await play_task(write_task(tmp_path), SOLVE, hog, "true")
    assert (graded.ending.status, graded.reward.value) == ("truncated", 0)
    assert "container" in graded.reward.notes["verifier"]


async def test_the_entrypoint_health_check_users_and_variables_are_the_tasks(tmp_path, monkeypatch):
    monkeypatch.setenv("NAMED", "ours")
    monkeypatch.setenv("UNNAMED", "private")
    toml = """workdir = "/srv/new"
[environment.env]
A = "${NAMED}"
B = "${UNNAMED:-fallback}"
[environment.healthcheck]
command = "test -e /up"
interval_sec = 0.2
retries = 20
[agent]
user = "agent"
[verifier.env]
C = "it's $(plain)"
"""
    files = {"environment/init": '#!/bin/sh\n(sleep 0.5; touch /up; exec sleep 555) &\nexec "$@"\n'}
    docker = f'{USER}\nCOPY init /\nRUN chmod +x /init\nENTRYPOINT ["/init"]'
    check = '[ "$C$(whoami)$PWD" = "it\'s \\$(plain)root/srv/new" ] && pgrep -f "sleep 555"'
    task = write_task(tmp_path / "task", check, toml=toml, docker=docker, files=files)
    (tmp_path / "given").write_text("mounted")
    look = "echo $(whoami) $PWD $A $B $C $(cat /given) $(ls /up)"
    graded, [seen] = await play_task(
        task, look, variables="NAMED", mounts={"/given": str(tmp_path / "given")}
    )
    assert (seen, graded.reward.value) == ("agent /srv/new ours fallback mounted /up\n[exit status 0]", 1)


async def test_a_ready_image_gets_the_environments_files(tmp_path):
    files = {"environment/Dockerfile": None, "environment/data/n": "42\n"}
    task = write_task(tmp_path, toml=f'docker_image = "{BASE}"\nworkdir = "/app"', files=files)
    assert (await reward_of(task, "cp data/n answer")).value == 1


async def test_the_network_is_the_tasks_in_each_phase_or_none(tmp_path):
    toml = '[environment]\n[agent]\nnetwork_mode = "no-network"\n'
    task = write_task(tmp_path, "[ -e /sys/class/net/eth0 -a -e /app/answer ]", files={"task.toml": toml})
    graded, [seen] = await play_task(task, f"{SOLVE}; ls /sys/class/net", network="task")
    assert (seen, graded.reward.value) == ("lo\n[exit status 0]", 1)
    assert (await reward_of(task, SOLVE, network="none")).value == 0
