import asyncio
import subprocess
import sys

import pytest

from rollgym import Container, ContainerEngine, ContainerSpec, InputError, Refused
from rollgym.sandboxes import leases
from rollgym.sandboxes.container import start_checked
from rollgym.sandboxes.engines import open_engine
from rollgym.sandboxes.images import Images
from rollgym.sandboxes.leases import Leases, Size


class OnTheHost(Container, ContainerEngine):
    stopped = False

    async def start(self, spec):
        return self

    async def execute(self, command, user, stdin):
        done = subprocess.run(["bash", "-c", command], input=stdin, capture_output=True)
        return done.returncode, done.stdout

    async def stop(self):
        self.stopped = True


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_an_engine_that_shares_our_processes_is_refused():
    engine = OnTheHost()
    with pytest.raises(Refused, match="no process ids of its own"):
        await start_checked(engine, ContainerSpec(image="any"))
    assert engine.stopped


def fake_program(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


async def test_docker_is_found_where_podman_does_not_work(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(leases, "BASE", tmp_path)
    info = '{"Name": "a", "DockerRootDir": "/d", "MemTotal": 9, "NCPU": 1, '
    info += '"CpuCfsQuota": true, "MemoryLimit": true'
    fake_program(tmp_path, "podman", "echo no storage >&2; exit 125")
    fake_program(tmp_path, "docker", f"echo '{info}, \"PidsLimit\": true}}'")
    async with open_engine() as engine:
        assert engine.program == "docker"
    fake_program(tmp_path, "docker", f"echo '{info}}}'")
    with pytest.raises(InputError, match="podman does not work here: no storage\ndocker cannot limit pids"):
        async with open_engine():
            pass


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("podman", {"options": {"a": 1}}, "takes no `engine_options`"),
        ("modal", {"build_args": ["-q"]}, "for podman and docker"),
        ("modal", {}, "`harbor` extra"),
        ("pathlib:Path", {}, "neither"),
        (f"{__file__}:OnTheHost", {"max_containers": 2}, "room_for"),
    ],
)
async def test_what_an_engine_cannot_honour_is_refused(name, given, cause):
    with pytest.raises(InputError, match=cause):
        async with open_engine(name, **given):
            pass


async def test_room_is_shared_between_holders_and_a_dead_ones_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "BASE", tmp_path)
    one, other, most = Leases("engine"), Leases("engine"), Size(100, 100, 100)
    one.take("room-dead-100-100-1").abandon()

    async def enter(size):
        async with other.room(size, most):
            return True

    async with one.room(Size(60, 1), most):
        assert await enter(Size(40, 1))
        waiting = asyncio.create_task(enter(Size(500, 1)))
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
    assert await waiting and not list(tmp_path.glob("*/engine/*"))


async def test_a_build_that_meets_anothers_removal_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "BASE", tmp_path)
    script = f"""cd {tmp_path}; [ "$1" = image ] && {{ [ -e built ] && echo null; exit; }}
[ -e raced ] || {{ touch raced; echo 'Error: getting top layer info: layer not known'; exit 125; }}
touch built"""
    fake_program(tmp_path, "engine", script)
    (folder := tmp_path / "context").mkdir()
    (folder / "Dockerfile").touch()
    program = str(tmp_path / "engine")
    await Images(program, [program, "build"], [], Leases("engine"), 1).get(ContainerSpec(build=folder))
    assert (tmp_path / "built").exists()
