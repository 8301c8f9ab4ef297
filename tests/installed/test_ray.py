"""On a local cluster of two nodes. Run by `make test-ray`, in a network of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import aclosing
from pathlib import Path

import pytest

from rollgym import Engine, InputError, Limits, RayEngine, Run, Scorer, Task, make_env
from tests.support import read_run, write_rows
from tests.support.network import loopback_only
from tests.support.recsys import onerec_row, save_sid_model, write_catalog

pytestmark = pytest.mark.skipif(not loopback_only(), reason="run make test-ray")

ENV = """
import asyncio, os
from dataclasses import dataclass
from pathlib import Path
from rollgym import Reward, ToolEnv
from rules import RIGHT

class Timed(ToolEnv):
    @dataclass
    class Options:
        pace: str = "/nowhere"

    async def grade(self, answer):
        if self.task.prompt == "bug":
            return 1 / 0
        slow = Path(self.options.pace, str(os.getpid())).exists()
        await asyncio.sleep(1.0 if slow else 0.05)
        return Reward(answer == RIGHT, {"pid": os.getpid(), "raylet": os.getppid()})
"""


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    small = {"num_cpus": 1, "object_store_memory": 100 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
    cluster.second = cluster.add_node(**small)
    yield cluster
    cluster.shutdown()


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "timed.py").write_text(ENV)
    (folder / "rules.py").write_text("RIGHT = 'yes'\ndef half(transcript): return 0.5")
    write_rows(tmp_path / "script.jsonl", [{"response": "yes"}])
    write_rows(tmp_path / "tasks.jsonl", [{"question": f"q{n}"} for n in range(150)])
    yield tmp_path
    sys.modules.pop("rules", None)
    sys.path[:] = [path for path in sys.path if path != str(folder)]


def engine_for(project, **settings):
    spec = make_env(f"{project}/project/timed.py:Timed", pace=project)
    return Engine(f"script:{project}/script.jsonl", spec, concurrency=4, **settings)


def tasks(count):
    return [Task(id=n, prompt="q") for n in range(count)]


async def test_files_reach_the_workers_groups_stay_together_and_a_slow_worker_takes_little(
    cluster, project, monkeypatch
):
    from rollgym.rollout.ray.worker import PackedEngine

    def pack_and_delete(engine, pack=PackedEngine.of):
        packed = pack(engine)
        shutil.rmtree(project / "project")
        return packed

    monkeypatch.setattr(PackedEngine, "of", pack_and_delete)
    scoring = {"scorer": Scorer(f"{project}/project/rules.py:half"), "scorer_weight": 0.5}
    limits = Limits(prompt_tokens=500, overlong="filter")
    async with RayEngine(engine_for(project, **scoring, limits=limits), cluster.address) as engine:
        pids = set()
        while len(pids) < 2:
            pids |= {episode.metrics["pid"] async for episode in engine.stream(tasks(4), 4)}
        (project / str(int(slow := min(pids)))).touch()
        episodes = [e async for e in engine.stream([*tasks(40), Task(id="long", prompt="q" * 500)], 4)]
        with pytest.raises(ZeroDivisionError, match="return 1 / 0"):
            async with aclosing(engine.stream([Task(id="1", prompt="bug")])) as buggy:
                await anext(buggy)
    homes = defaultdict(set)
    for episode in episodes:
        homes[episode.task_id].add(episode.metrics["pid"])
    assert (len(episodes), {e.reward for e in episodes}, engine.filtered) == (160, {0.75}, {("", "long")})
    assert (
        all(len(home) == 1 for home in homes.values()) and len({e.metrics["raylet"] for e in episodes}) == 2
    )
    assert 0 < sum(home == {slow} for home in homes.values()) < 15


async def test_a_worker_shapes_a_group_with_its_stored_part(cluster, project):
    (project / "project/sizes.py").write_text("def size(episodes): return [len(episodes)] * len(episodes)")
    for n in (2, 3):
        engine = RayEngine(
            engine_for(project, group_shape=f"{project}/project/sizes.py:size"), cluster.address
        )
        run = await Run.play(engine, tasks(2), project / "run", n=n)
    assert [episode.reward for episode in run.trajectories()] == [3] * 6


async def test_a_workers_refusal_reaches_the_user_as_it_is(cluster, project):
    with pytest.raises(InputError, match=r"missing\.jsonl: no such file"):
        await RayEngine(
            Engine("script:missing.jsonl", f"{project}/project/timed.py:Timed"), cluster.address
        ).__aenter__()
    assert not sys.modules["ray"].is_initialized()


def command(project, *more):
    flags = [
        "--tasks",
        "tasks.jsonl",
        "--policy",
        "script:script.jsonl",
        "-n",
        "4",
        "--concurrency",
        "4",
        "--out",
        "run",
    ]
    return [sys.executable, "-m", "rollgym", "run", "project/timed.py:Timed", *flags, *more]


def written(project):
    path = project / "run/trajectories.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def workers_seen(project, run):
    """Waits until both workers have written episodes, and gives each one's id by its node's."""
    while run.poll() is None:
        lines = (
            (project / "run/trajectories.jsonl").read_bytes().splitlines()[:-1] if written(project) else []
        )
        if (
            len(
                seen := {
                    int(m["raylet"]): int(m["pid"]) for m in (json.loads(line)["metrics"] for line in lines)
                }
            )
            == 2
        ):
            return seen
        time.sleep(0.05)
    raise AssertionError(run.stderr.read())


def assert_whole(project):
    keys = Counter((episode["task_id"], episode["sample"]) for episode in read_run(project / "run"))
    assert (len(keys), keys.total()) == (600, 600)
    assert {episode["reward"] for episode in read_run(project / "run")} == {1}


def test_a_killed_writer_resumes_without_ray_and_local_ray_starts_by_itself(project):
    with subprocess.Popen(command(project, "--ray", "local"), cwd=project, stderr=subprocess.PIPE) as run:
        while written(project) < 40 and run.poll() is None:
            time.sleep(0.05)
        run.kill()
    assert 40 <= written(project) < 600
    subprocess.run(command(project, "--concurrency", "200"), cwd=project, check=True)
    assert_whole(project)


LISTING = """
import subprocess
from rollgym import Reward, ToolEnv

class Listing(ToolEnv):
    async def grade(self, answer):
        return Reward(1, notes={"sockets": subprocess.check_output(["ss", "-ltnpH"], text=True)})
"""
# A machine with a second address, which Ray finds by the host's name. No route leads out.
NETWORKED = (
    "ip link set lo up && ip link add here type veth peer name there && ip link set there up && "
    'ip address add 192.0.2.1/32 dev here && ip link set here up && hostname 192.0.2.1 && exec "$@"'
)


@pytest.mark.parametrize("address", ["local", "auto"])
def test_a_local_ray_listens_on_loopback_alone_and_logs_no_key(project, address):
    (project / "listing.py").write_text(LISTING)
    run = command(project, "--ray", address, "--limit", "1")
    run[run.index("project/timed.py:Timed")] = "listing.py:Listing"
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # Ray's sockets need a short path
        # Without this file, Ray asks the clouds' metadata addresses which cloud it is in.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {"HOME": scratch, "RAY_TMPDIR": scratch, "RAY_ADDRESS": "local"}
        subprocess.run(
            ["unshare", "--map-root-user", "--net", "--uts", "sh", "-c", NETWORKED, "sh", *run],
            cwd=project,
            env=os.environ | variables | {"ROLLGYM_API_KEY": "sk-dummy-key"},
            check=True,
        )
        logs = [path.read_bytes() for path in Path(scratch).rglob("*") if path.is_file()]
    assert len(logs) > 10 and not any(b"sk-dummy-key" in log for log in logs)
    sockets = read_run(project / "run")[0]["notes"]["sockets"]
    assert all(process in sockets for process in ("gcs_server", "raylet", "ray::Worker"))
    hosts = {line.split()[3].rpartition(":")[0] for line in sockets.splitlines()}
    assert hosts <= {"127.0.0.1", "[::ffff:127.0.0.1]", "[::1]"}, sockets


@pytest.mark.parametrize("victim", ["worker", "node"])
def test_a_death_loses_and_duplicates_nothing(cluster, project, victim):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command(project, "--ray", cluster.address), cwd=project, **output) as run:
        pid = workers_seen(project, run)[cluster.second.all_processes["raylet"][0].process.pid]
        if victim == "worker":
            os.kill(pid, signal.SIGKILL)
        else:
            cluster.remove_node(cluster.second, allow_graceful=False)
        out, err = run.communicate(timeout=200)
    assert run.returncode == 0 and "a worker was lost" in err and "600" in out, err
    assert_whole(project)


def test_generated_tasks_keep_their_seeds_on_the_workers(cluster, cli, tmp_path):
    script = write_rows(tmp_path / "script.jsonl", [{"response": ["<action>down</action>"] * 6}])
    lake = "gymnasium", "--set", "id=FrozenLake-v1", "--limit", 4, "-n", 2, "--max-turns", 6
    played = []
    for name, flags in (("here", ()), ("there", ("--ray", cluster.address))):
        assert cli("run", *lake, "--policy", f"script:{script}", "--out", tmp_path / name, *flags)[0] == 0
        played.append(sorted((e["env_seed"], e["response_ids"]) for e in read_run(tmp_path / name)))
    assert played[0] == played[1] and [seed for seed, _ in played[1]] == [0, 0, 1, 1, 2, 2, 3, 3]


async def test_a_mix_takes_each_routes_files_to_the_workers(cluster, project, monkeypatch):
    from rollgym.rollout.ray.worker import PackedEngine

    def pack_and_delete(engine, pack=PackedEngine.of):
        packed = pack(engine)
        shutil.rmtree(project / "project")
        return packed

    routes = {
        "timed": {"env": f"{project}/project/timed.py:Timed"},
        "*": {"env": "search-r1", "options": {"retriever": "none"}, "limits": {"turns": 1}},
    }
    engine = Engine(f"script:{project}/script.jsonl", make_env("mix", routes=routes))
    mixed = [Task(id=1, source=source, prompt="q", answer="no") for source in ("timed", "nq")]
    monkeypatch.setattr(PackedEngine, "of", pack_and_delete)
    async with RayEngine(engine, cluster.address, workers=1) as on_ray:
        episodes = [(e.environment, e.status, e.reward) async for e in on_ray.stream(mixed)]
    assert sorted(episodes) == [("Timed", "completed", 1), ("search-r1", "truncated", 0)]


AGENT = """
import aiohttp
from rollgym import AgentEnv

class Twice(AgentEnv):
    async def solve(self, task, endpoint):
        async with aiohttp.ClientSession(headers={"X-Api-Key": endpoint.key}) as http:
            for question in ("One?", "Two?"):
                async with http.post(f"{endpoint.url}/responses", json={"input": question}) as response:
                    reply = await response.json()
        return float(reply["output"][0]["content"][0]["text"] == "yes")
"""


async def test_an_agent_has_its_endpoint_on_the_worker(cluster, project):
    (project / "project/twice.py").write_text(AGENT)
    script = write_rows(project / "turns.jsonl", [{"response": ["no", "yes"]}])
    engine = Engine(f"script:{script}", f"{project}/project/twice.py:Twice")
    async with RayEngine(engine, cluster.address, workers=1) as on_ray:
        episodes = [e async for e in on_ray.stream(tasks(2), 2)]
    assert [(e.reward, [one.cause for one in e.sequences]) for e in episodes] == [(1, [None, "new"])] * 4


SMALL_CACHE = """
import asyncio
from rollgym import Generation, Policy

class Small(Policy):
    async def cache_sizes(self):
        return [3000]

    async def generate(self, request):
        self.running = getattr(self, "running", 0) + 1
        ids = [ord("0") + self.running]
        await asyncio.sleep(0.05)
        self.running -= 1
        return Generation(ids, [-1.0], "length")
"""


async def test_each_worker_fits_its_part_of_the_cache(cluster, project):
    (project / "project/small.py").write_text(SMALL_CACHE)
    engine = Engine(
        f"{project}/project/small.py:Small", f"{project}/project/timed.py:Timed", tokenizer="bytes"
    )
    long = [Task(id=n, prompt=f"{n:02}" * 250) for n in range(24)]
    async with RayEngine(engine, cluster.address, workers=2) as on_ray:
        episodes = [episode async for episode in on_ray.stream(long)]
    at_once = [episode.response_ids[0] - ord("0") for episode in episodes]
    assert len(episodes) == 24 and max(at_once) == 2


async def test_a_distinct_group_shares_its_thought_on_a_worker(cluster, tmp_path):
    catalog = write_catalog(tmp_path)
    spec = make_env("recsys", catalog=catalog, group=4, think_tokens=5)
    engine = Engine(f"hf:{save_sid_model(tmp_path / 'model', catalog)}", spec, concurrency=3)
    rows = spec.read_tasks([onerec_row()])
    async with RayEngine(engine, cluster.address, workers=1) as on_ray:
        group = [episode async for episode in on_ray.stream(rows, 4)]
        with pytest.raises(InputError, match="n must be 4, not 2"):
            await anext(on_ray.stream(rows, 2))
    assert len({episode.segments[0].ids for episode in group}) == 1
    assert len({episode.segments[-1].ids for episode in group}) == 4
