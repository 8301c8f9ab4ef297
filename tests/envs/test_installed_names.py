"""An installed package names its environments in the group of entry points `rollgym.environments`."""

import io
import json
import pickle
import sys
from pathlib import Path

import pytest

from rollgym import Engine, InputError, Run, ScriptPolicy, TrainingRecord, make_env
from tests.support import trainer_settings, write_rows

SHOP = """
import msgspec, rollgym
class Shop(rollgym.ToolEnv):
    class Options(msgspec.Struct):
        worth: float = 1
        command: str = "true"
    async def grade(self, answer): return self.options.worth * (answer == self.task.answer)
class Stall(Shop): pass
NUMBER = 3
"""
PLAY = ["--tasks", "tasks.jsonl", "--policy", "script:script.jsonl", "--out", "run"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package in a folder of its own, as pip lays it out."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_rows(Path("tasks.jsonl"), [{"question": "2 + 2?", "answer": "4", "source": name} for name in "ab"])
    write_rows(Path("script.jsonl"), [{"response": "<answer>4</answer>"}])
    packages = []

    def install(package="acme", code=SHOP, **names):
        site = tmp_path / str(len(packages)) / "site-packages"
        (info := site / f"{package}-1.2.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.2\n")
        lines = [f"{name} = {target}" for name, target in names.items()]
        (info / "entry_points.txt").write_text("\n".join(["[rollgym.environments]", *lines]))
        (site / f"{package}.py").write_text(code)
        monkeypatch.syspath_prepend(site)
        sys.modules.pop(package, None)
        packages.append(package)

    yield install
    for package in packages:
        sys.modules.pop(package, None)


def test_only_the_package_that_is_asked_for_is_imported(install):
    install(shop="acme:Shop")
    install("other", "raise SystemExit", other="other:Other")
    make_env("math")
    assert "acme" not in sys.modules
    spec = make_env("shop", worth=2)
    sent = pickle.loads(pickle.dumps(spec))
    assert (sent.name, sent.env_class.__name__, sent.options.worth) == ("shop", "Shop", 2)
    assert trainer_settings({"env": "shop"})[0].env_class is spec.env_class
    with pytest.raises(InputError, match="wroth"):
        make_env("shop", wroth=2)


@pytest.mark.parametrize("in_a_mix", [False, True])
def test_a_run_is_resumed_graded_again_and_exported_by_the_name_alone(cli, install, in_a_mix):
    install(shop="acme:Shop")
    routes = {"a": {"env": "shop"}, "b": {"env": "math"}}
    env = ["mix", "--set", f"routes={json.dumps(routes)}"] if in_a_mix else ["shop"]
    assert cli("run", *env, *PLAY)[0] == cli("run", *env, *PLAY, "-n", 2)[0] == 0
    assert cli("regrade", "run", "--out", "again")[0] == 0
    assert "wrote 2 of 2" in cli("export", "run", "--as", "tasks", "--out", "some.jsonl")[1]
    summary = Run("again").summary
    assert (summary["episodes"], summary["reward_mean"]) == (4, 1)
    assert list(summary.get("environments", ())) == (["math", "shop"] if in_a_mix else [])


def test_play_probe_and_check_take_the_name(cli, install, monkeypatch):
    install(shop="acme:Shop")
    monkeypatch.setattr(sys, "stdin", io.StringIO("<answer>4</answer>\n"))
    assert "completed, reward 1" in cli("play", "shop", "--tasks", "tasks.jsonl")[1]
    assert "probe passed" in cli("probe", "shop", "--tasks", "tasks.jsonl")[1]
    Path("slime.yaml").write_text("rollgym: {env: shop}")
    assert "check passed" in cli("check", "slime.yaml", "--tasks", "tasks.jsonl")[1]


async def test_a_training_record_is_exported_by_the_name_alone(cli, install):
    install(shop="acme:Shop")
    async with Engine(ScriptPolicy(["<answer>4</answer>"]), "shop") as engine:
        with TrainingRecord(engine, "record") as record:
            record.add([await engine.run(task) for task in engine.spec.read_tasks("tasks.jsonl")], step=0)
    command = ["export", "record", "--as", "tasks", "--tasks", "tasks.jsonl", "--out", "some.jsonl"]
    assert "wrote 2 of 2" in cli(*command)[1]


@pytest.mark.parametrize(
    ("upgrade", "change"),
    [
        ({"code": SHOP.replace("==", "!="), "shop": "acme:Shop"}, "the environment code changed"),
        ({"shop": "acme:Stall"}, "the entry point code changed"),
    ],
)
def test_a_resume_notices_an_upgrade_of_the_package(cli, install, upgrade, change):
    install(shop="acme:Shop")
    assert cli("run", "shop", *PLAY)[0] == 0
    install(**upgrade)
    status, _, err = cli("run", "shop", *PLAY)
    assert status == 2 and change in err
    assert cli("run", "shop", *PLAY, "--code-changed")[0] == 0


def test_the_name_does_not_vouch_for_the_text_in_a_runs_options(cli, install):
    install(shop="acme:Shop")
    assert cli("run", "shop", *PLAY, "--set", "command=ls")[0] == 0
    status, _, err = cli("regrade", "run", "--out", "again")
    assert status == 2 and err.endswith("\n  --set command=ls\n")


def test_a_clash_is_refused_only_when_that_name_is_used(install):
    install(shop="acme:Shop", math="acme:Shop", mix="acme:Shop", stall="acme:Stall")
    install("other", shop="other:Shop")
    with pytest.raises(InputError, match=r"acme:Shop of the package acme 1.2 and for other:Shop of the pack"):
        make_env("shop")
    for name in ("math", "mix"):
        with pytest.raises(InputError, match=r"the built-in .* and for acme:Shop of the package acme 1.2"):
            make_env(name)
    assert [make_env(name).env_class.__name__ for name in ("stall", "code")] == ["Stall", "Code"]


@pytest.mark.parametrize(
    ("code", "target", "cause"),
    [
        (SHOP, "acme.gone:Shop", "No module named 'acme.gone'"),
        (SHOP, "acme:Gone", "has no attribute 'Gone'"),
        (SHOP, "acme:NUMBER", "is not a subclass of rollgym.Env"),
        (SHOP, "not a class!", "cannot be loaded"),
        ("import a_missing_dependency", "acme:Shop", "a_missing_dependency"),
    ],
)
def test_a_broken_entry_point_names_its_package(install, code, target, cause):
    install(code=code, shop=target)
    with pytest.raises(InputError, match=f"the package acme 1.2 .*{cause}"):
        make_env("shop")


def test_an_unknown_name_lists_the_installed_ones(install):
    install(shop="acme:Shop", stall="acme:Stall")
    with pytest.raises(InputError, match=r"no environment 'shoe': use search-r1, .*, mix, shop, stall, pack"):
        make_env("shoe")
