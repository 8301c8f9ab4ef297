"""Hosts that lack something: simulated with a seccomp filter, and gVisor itself where it is installed."""

import json
import os
import subprocess
import sys
import sysconfig
from itertools import islice
from pathlib import Path
from shutil import which

import pytest
import yaml

from rollgym.tools.python.guest.job import _wants_cpu
from tests.support import ROOT

HOST = str(Path(__file__).with_name("other_host.py"))
ORDINARY = {
    "print(open('/dev/stdin').read())": "ok 7",
    "import threading; threading.Thread(target=print, args=[1]).start()": "ok 1",
    "os.mkdir('d'); open('d/f', 'w').write('x'); print(os.listdir('d'))": "ok ['f']",
    "print(os.listdir())": "ok []",
    "import sqlite3, zlib, decimal, msgspec; print(1)": "ok 1",
    "while True: pass": "timeout",
    "import time\nwhile True: time.sleep(1)": "timeout",
    "bytearray(1 << 31)": "memory",
    "os.fork()": "error",
    "import socket; socket.socket()": "error",
    "os.kill(os.getppid(), 0)": "error",
    ("def f(): return 1", "assert f() == 1"): "ok",
    ("def f(): return 1", "assert f() == 2"): "wrong",
}


def on_host(faults, programs, *, path="", wrapper=()):
    """The guards that are missing there, and what was logged. Each program must give its result."""
    done = subprocess.run(
        [*wrapper, sys.executable, HOST, *faults],
        input=json.dumps(list(programs)),
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    said = json.loads(done.stdout)
    assert dict(zip(programs, said["results"], strict=True)) == programs
    return said["missing"], done.stderr


def folder_of(program, *trial):
    if not (path := which(program)) or subprocess.run([path, *trial], capture_output=True).returncode:
        pytest.skip(f"needs {program}, and the right to use it")
    return str(Path(path).parent)


@pytest.fixture(scope="module")
def bubblewrap():
    return folder_of("bwrap", "--unshare-pid", "--ro-bind", "/", "/", "--proc", "/proc", "true")


@pytest.mark.parametrize("fault", ["no-flags", "no-continue"])
def test_a_kernel_that_cannot_ask_loses_only_the_guards_that_need_it_to(fault):
    assert on_host([fault, "no-landlock"], ORDINARY)[0] == ["files", "threads", "scratch"]


@pytest.mark.parametrize("faults, missing", [([], []), (["no-continue"], ["threads", "scratch"])])
def test_bubblewrap_guards_files_where_there_is_no_landlock(bubblewrap, tmp_path, faults, missing):
    (secret := tmp_path / "secret").write_text("kept")
    attempts = [
        f"open({str(secret)!r})",
        f"open({str(secret)!r}, 'w')",
        f"os.remove({str(secret)!r})",
        f"open({__file__!r})",
        f"open('/proc/{os.getpid()}/cmdline')",
        f"open('/proc/self/root{secret}')",
        "open(os.__file__, 'r+')",
        "open('/etc/passwd')",
        *(f"open('{folder}/new', 'w')" for folder in ("", "/tmp", "/dev", "..")),
        "os.listdir('..')",
        "os.rename(os.getcwd(), '../other')",
        *(f"open(f'/proc/{{os.getppid()}}/{part}')" for part in ("mem", "fd/0")),
    ]
    refused = {f"try: {attempt}\nexcept OSError: print('no')": "ok no" for attempt in attempts}
    # The process after the solution's is the one that holds the tests.
    spying = "def f(part):\n  try: os.open(f'/proc/{os.getpid() + 1}/' + part, 0)\n  except OSError: return 1"
    refused[spying, "assert not f('stat') and f('fd/3') and f('mem') and f('cwd')"] = "ok"
    assert on_host(["no-landlock", *faults], ORDINARY | refused, path=bubblewrap)[0] == missing
    assert secret.read_text() == "kept"


def install(site, name, files, *, requires=(), editable=False):
    """As pip would. An editable install records none of its code."""
    info = f"{name.replace('-', '_')}-1.0.dist-info"
    needs = "".join(f"Requires-Dist: {each}\n" for each in requires)
    files = {**files, f"{info}/METADATA": f"Name: {name}\nVersion: 1.0\n{needs}"}
    if editable:
        files[f"{info}/direct_url.json"] = json.dumps({"dir_info": {"editable": True}})
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
    write(site, files)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.parametrize("confinement", ["landlock", "bubblewrap", "none"])
@pytest.mark.real
def test_only_the_listed_packages_can_be_imported_or_read(confinement, tmp_path, monkeypatch, request):
    site, checkout = tmp_path / "site", tmp_path / "checkout"
    needs = ["space-helper[fast]", "bench; extra == 'test'", "bench; python_version < '3'"]
    install(
        site, "the-kit", {"kit/__init__.py": "import space.helper, quick", "kit/data": "1"}, requires=needs
    )
    install(site, "space-helper", {"space/helper.py": ""}, requires=["quick; extra == 'fast'"])
    install(site, "quick", {"quick.py": ""})
    install(site, "bench", {"bench/__init__.py": "", "bench/answers": "42", "space/answers.py": ""})
    install(site, "mine", {}, editable=True)
    install(site, "theirs", {}, editable=True)
    write(checkout, {"mine/__init__.py": "", "theirs/__init__.py": "", "answers": "42"})
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, (ROOT, site, checkout))))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(checkout))
    monkeypatch.setenv("PACKAGES", "kit,mine")

    programs = {
        "import kit, mine; print(open(kit.__path__[0] + '/data').read())": "ok 1",
        "import importlib.metadata as m; print(m.version('The_Kit'))": "ok 1.0",
        "import numpy.linalg, sortedcontainers, ssl; print(numpy.linalg.det([[1]]))": "ok 1.0",
    }
    for module in ("bench", "theirs", "yaml", "rollgym"):
        programs[f"try: import {module}\nexcept ModuleNotFoundError: print('no')"] = "ok no"
    if confinement != "none":
        closed = [site / "bench/answers", site / "space/answers.py", checkout / "answers"]
        closed += [checkout / "theirs/__init__.py", Path(yaml.__file__)]
        # The interpreter's own packages, and the system's, lie inside folders that are readable.
        inside = [Path(sysconfig.get_path("stdlib"), "site-packages")]
        inside += [Path(top, "python3/dist-packages") for top in ("/lib", "/usr/lib")]
        closed += [file for folder in inside for file in islice(folder.glob("*/__init__.py"), 1)]
        programs |= {f"try: open({str(file)!r})\nexcept OSError: print('no')": "ok no" for file in closed}
        programs[f"sys.path.append({str(site)!r}); import bench"] = "error"
    path = request.getfixturevalue("bubblewrap") if confinement == "bubblewrap" else ""
    missing, _ = on_host([] if confinement == "landlock" else ["no-landlock"], programs, path=path)
    assert missing == (["files"] if confinement == "none" else [])


def test_a_bubblewrap_that_cannot_start_is_named_and_done_without(tmp_path):
    (broken := tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions' >&2; exit 1")
    broken.chmod(0o755)
    missing, logged = on_host(["no-landlock"], {"print(1)": "ok 1"}, path=str(tmp_path))
    assert missing == ["files"] and "bwrap: No permissions" in logged


def test_a_process_that_has_left_proc_is_not_counted_as_asleep():
    """gVisor removes the folder before the process is reaped."""
    with subprocess.Popen(["true"]) as ended:
        ended.wait()
    assert _wants_cpu(ended.pid)


@pytest.mark.real
def test_gvisor_keeps_the_guards_of_seccomp(tmp_path):
    options = ["--network=none", f"--root={tmp_path}", "--ignore-cgroups", "do"]
    runsc = f"{folder_of('runsc', *options, 'true')}/runsc"
    assert on_host([], ORDINARY, wrapper=[runsc, *options])[0] == ["files", "threads", "scratch"]
