"""Reading task folders, which needs no container engine."""

import shutil

import pytest

from rollgym import InputError, make_env
from rollgym.envs.terminal.base import plan_of
from rollgym.trainers.rows import to_task
from tests.support import write_rows
from tests.support.task_folders import write_task


def tasks_in(source, **options):
    return list(make_env("terminal", **options).read_tasks(source))


def plan_in(folder, **options):
    spec = make_env("terminal", **options)
    return plan_of(*spec.read_tasks(folder), spec.options)


def test_a_folder_a_set_a_glob_and_rows_name_the_same_tasks(tmp_path):
    for name in ("a", "b"):
        write_task(tmp_path / "set" / name, files={"environment/rows.json": "[]"})
    (tmp_path / "set/registry.json").write_text("{}")
    a, b = tasks_in(tmp_path / "set")
    assert [a.key, b.key] == [("set", "a"), ("set", "b")] and a.prompt == "Write 42 to /app/answer.\n"
    assert tasks_in(tmp_path / "set/a") == [a] and tasks_in(tmp_path / "set/[b]") == [b]
    assert tasks_in(tmp_path) == [a, b]
    assert tasks_in(write_rows(tmp_path / "rows.jsonl", [{"task_folder": str(tmp_path / "set/b")}])) == [b]


def test_a_trainers_row_names_a_task_in_a_column_or_as_its_prompt(tmp_path):
    folder, maker = str(write_task(tmp_path / "set/a")), make_env("terminal").task_maker()
    rows = [
        {"prompt": folder},
        {"prompt": [{"role": "user", "content": folder}]},
        {"prompt": "x", "task_folder": folder},
    ]
    assert [to_task(maker, row, "trl") for row in rows] == tasks_in(folder) * 3
    with pytest.raises(InputError, match="no task folder"):
        to_task(maker, {"prompt": "Write a poem. " * 100}, "trl")


def test_canaries_are_dropped_and_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    text = "<!-- CANARY 1 -->\n# a canary\n\n# Title\nThe canary <image> stays.\n"
    plain = write_task(tmp_path / "a/t", files={"instruction.md": text})
    windows = shutil.copytree(plain, tmp_path / "b/t")
    for name in ("instruction.md", "task.toml", "tests/test.sh"):
        (windows / name).write_bytes((plain / name).read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    one, other = plan_in(plain).folder, plan_in(windows).folder
    assert one.prompt == other.prompt == "# Title\nThe canary <image> stays.\n"
    assert one.config == other.config and one.files("tests") == other.files("tests")


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        ({"files": {"environment/docker-compose.yaml": ""}}, "Docker Compose"),
        ({"files": {"tests/.harborignore": ""}}, "harborignore"),
        ({"toml": '[[steps]]\nname = "one"'}, "several steps"),
        ({"toml": "gpus = 1"}, "a GPU"),
        ({"toml": 'os = "windows"'}, "other than Linux"),
        ({"toml": '[[environment.mcp_servers]]\nname = "a"'}, "MCP servers"),
        ({"toml": '[[verifier.collect]]\ncommand = "x"\nservice = "db"'}, "several services"),
        ({"toml": '[agent]\nnetwork_mode = "allowlist"\nallowed_hosts = ["a.example"]'}, "only some hosts"),
        ({"toml": '[verifier.env]\nKEY = "${HOME}"'}, "variables=HOME"),
    ],
)
def test_what_cannot_be_honoured_is_refused_or_on_request_skipped(tmp_path, made, cause, caplog):
    write_task(tmp_path / "bad", **made)
    with pytest.raises(InputError, match="every task was skipped"):
        tasks_in(tmp_path, network="task", skip_unsupported=True)
    write_task(tmp_path / "good")
    with pytest.raises(InputError, match=cause):
        tasks_in(tmp_path, network="task")
    assert [task.id for task in tasks_in(tmp_path, network="task", skip_unsupported=True)] == ["good"]


@pytest.mark.parametrize(
    ("made", "cause"),
    [
        ({"toml": "timeout = 3"}, "unknown field `timeout`.* Did you mean timeout_sec"),
        ({"toml": '[agent]\nnetwork_mode = "none"'}, "one of public, no-network"),
        ({"toml": "cpus = "}, "task.toml: .* line 4"),
        ({"toml": "cpus = 0"}, "cpus must be positive"),
        ({"toml": "cpus = nan"}, "cpus must be positive"),
        ({"toml": 'memory = "1G"'}, "disagree"),
        ({"toml": 'storage = "lots"'}, "such as 512M"),
        ({"toml": 'docker_image = "--privileged"'}, "not the name of an image"),
        ({"toml": 'docker_image = "dir:/etc"'}, "not the name of an image"),
        ({"toml": '[environment.env]\n"A B" = "c"'}, "environment variable"),
        ({"toml": "[verifier]\ntimeout_sec = -1"}, "verifier.timeout_sec"),
        ({"files": {"tests/test.sh": None}}, "no tests/test.sh"),
        ({"files": {"environment/Dockerfile": None}}, "neither"),
        ({"files": {"instruction.md": "# canary\n"}}, "is empty"),
        ({"files": {"instruction.md": None}}, "instruction.md: cannot be read"),
    ],
)
def test_a_damaged_task_is_refused_with_its_cause(tmp_path, made, cause):
    with pytest.raises(InputError, match=cause):
        tasks_in(write_task(tmp_path / "task", **made), skip_unsupported=True)


def test_a_task_beside_others_that_lacks_its_settings_is_not_passed_over(tmp_path):
    write_task(tmp_path / "a")
    write_task(tmp_path / "b", files={"task.toml": None})
    with pytest.raises(InputError, match=r"b has an instruction\.md, but no task\.toml"):
        tasks_in(tmp_path)


@pytest.mark.parametrize("name", ["instruction.md", "solution"])
def test_a_link_brings_none_of_the_hosts_files(tmp_path, name):
    task = write_task(tmp_path / "task")
    (task / "tests/link").symlink_to(tmp_path / "private")
    assert plan_in(task).folder.files("tests")["tests/link"].content is None
    (task / name).symlink_to((task / name).rename(tmp_path / "private"))
    with pytest.raises(InputError, match="leaves the task's folder"):
        tasks_in(task)


@pytest.mark.parametrize(
    ("toml", "agent", "verifier"),
    [
        ("", True, True),
        ("[environment]\nallow_internet = false", False, False),
        ('[environment]\nallow_internet = false\nnetwork_mode = "public"', True, True),
        ('[agent]\nnetwork_mode = "no-network"', False, True),
        ('[environment]\nnetwork_mode = "no-network"\n[verifier.environment]', False, True),
    ],
)
def test_a_task_that_would_have_the_network_needs_the_users_word(tmp_path, toml, agent, verifier):
    task = write_task(tmp_path, files={"task.toml": toml})
    own, none = plan_in(task, network="task"), plan_in(task, network="none")
    assert (own.agent.network, own.verifier.network) == (agent, verifier)
    assert not (none.agent.network or none.verifier.network)
    if agent or verifier:
        with pytest.raises(InputError, match="network=task or --set network=none"):
            tasks_in(task, skip_unsupported=True)
    else:
        assert tasks_in(task)


def test_older_keys_and_the_users_limits(tmp_path):
    task = write_task(
        tmp_path, files={"task.toml": 'version = "1.0"\n[environment]\nmemory = "1.5G"\ncpus = 2'}
    )
    stated, given = (
        plan_in(task, network="none").agent,
        plan_in(task, network="none", cpus=1, memory_mb=99).agent,
    )
    assert (stated.memory_mb, stated.cpus, given.memory_mb, given.cpus) == (1536, 2, 99, 1)


def test_a_task_that_changes_after_it_was_read_is_refused(tmp_path):
    spec = make_env("terminal")
    [task] = spec.read_tasks(write_task(tmp_path))
    (tmp_path / "tests/more").write_text("")
    with pytest.raises(InputError, match="has changed"):
        plan_of(task, spec.options)


def test_a_bad_task_is_refused_before_an_engine_is_asked_for_anything(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    write_task(tmp_path / "set/a")
    script = write_rows(tmp_path / "script.jsonl", [{"response": ""}])
    run = (
        "run",
        "terminal",
        "--tasks",
        tmp_path / "set",
        "--policy",
        f"script:{script}",
        "--out",
        tmp_path / "out",
    )
    assert "need podman or Docker" in cli(*run)[2]
    write_task(tmp_path / "set/z", toml="gpus = 1")
    assert "z needs a GPU" in cli(*run)[2]
