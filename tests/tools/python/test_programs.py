"""Ordinary programs behave as under a real Python."""

import subprocess
import sys

import pytest

from rollgym.tools.python.records import Caps, Program

LIKE_PYTHON = {
    "input": "print(sum(map(int, input().split())))",
    "buffer": "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())",
    "open(0)": "print(open(0).read().split())",
    "/dev/stdin": "print(open('/dev/stdin').read().split())",
    "fstat": "import os; print(os.read(0, os.fstat(0).st_size))",
    "mmap": "import mmap; print(mmap.mmap(0, 0, access=mmap.ACCESS_READ).readline())",
    "main guard": "if __name__ == '__main__': print(1)",
    "future": "from __future__ import annotations\ndef f(x: Nothing): print(1)\nf(0)",
    "exit()": "print(1); exit(); print(2)",
    "exit(3)": "print(1); exit(3)",
    "exit(text)": "import sys; sys.exit('no')",
    "late thread": "import threading, time; threading.Timer(0.02, print, [1]).start()",
    "thread raises": "import threading; threading.Thread(target=lambda: 1 / 0).start()",
    "big stack": "import threading as t; t.stack_size(512 << 20); t.Thread(target=print, args=[1]).start()",
    "atexit": "import atexit; atexit.register(print, 1)",
    "unflushed file": "out = open(1, 'w'); out.write('1')",
    "own stdout": "import sys; sys.stdout = open(1, 'w'); print(1)",
    "finaliser": "import os\nclass A:\n  def __del__(self): os.write(1, b'1')\na = A()",
    "finaliser in a cycle": "class A:\n  def __del__(self): print(1)\na = A(); a.a = a",
    "os._exit": "import os; print(1); os._exit(0)",
    "asyncio": "import asyncio\nasync def f(): print(await asyncio.to_thread(int))\nasyncio.run(f())",
    "20 threads": (
        "import threading as t; b = t.Barrier(21)\n"
        "for _ in range(20): t.Thread(target=b.wait).start()\nb.wait(); print(1)"
    ),
    "own stack limit": "from resource import *; setrlimit(RLIMIT_STACK, getrlimit(RLIMIT_STACK)[1:] * 2)",
    "builtins": "print(pow(2, 10, 7), abs(-1), compile('1', '', 'eval').co_consts)",
    "dataclass": "import dataclasses, pickle\n@dataclasses.dataclass\nclass A: x: 'int'\n"
    "print(pickle.loads(pickle.dumps(A(1))))",
    "files": "import os; os.mkdir('d'); open('d/a', 'w').write('1'); os.rename('d/a', 'd/b'); print(open('d/b').read())",  # noqa: E501
    "C extensions": "import decimal, hashlib, sqlite3, zlib; print(hashlib.sha256().hexdigest())",
    "unicode": "print('é∑')",
}


@pytest.mark.parametrize("source", LIKE_PYTHON.values(), ids=LIKE_PYTHON)
async def test_output_and_success_match_a_real_python(run, source, tmp_path):
    (tmp_path / "in").write_text("1 2\n")
    with (tmp_path / "in").open() as stdin:
        command = [sys.executable, "-I", "-X", "utf8", "-c", source]
        real = subprocess.run(command, stdin=stdin, capture_output=True, cwd=tmp_path)
    ours = await run(source, "1 2\n")
    assert (ours.stdout, ours.status) == (real.stdout, "error" if real.returncode else "ok"), ours.stderr


@pytest.mark.parametrize(
    ("source", "output"),
    [
        ("print(len(str(10**5000)))", "5001"),
        ("def f(x: List[int]): print(Counter(x)[1], gcd(4, 6), inf, math.pi > 3)\nf([1])", "1 2 inf True"),
        (
            "sys.setrecursionlimit(10**6)\n@lru_cache(None)\ndef f(n): return n and f(n - 1) + 1\n"
            "print(f(200_000))",
            "200000",
        ),
    ],
)
async def test_what_contest_programs_take_for_granted(run, source, output):
    assert (await run(source)).stdout.decode().strip() == output


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("x = (", "compile"),
        ("\0", "compile"),
        ("'\ud800'", "compile"),
        ("(" * 10_000, "compile"),
        ("eval('(')", "error"),
        ("print(1); raise ValueError", "error"),
        ("os.abort()", "error"),
        ("os.kill(os.getpid(), 9)", "error"),
        ("bytearray(1500 << 20)", "memory"),
        ("while True: print('x' * 1000)", "output"),
    ],
    ids=lambda value: ascii(value)[:30],
)
async def test_each_way_to_fail_has_its_status(run, source, status):
    assert (await run(source, output_bytes=1 << 20)).status == status


async def test_a_traceback_has_the_programs_line_numbers_and_none_of_ours(run):
    lines = (await run("x = 1\n1 / 0")).stderr.decode().splitlines()
    assert [line for line in lines if "File" in line] == ['  File "<program>", line 2, in <module>']


async def test_random_numbers_differ_between_runs_and_hashes_do_not(run):
    source = "import numpy; print(random.random(), numpy.random.rand(), hash('a'))"
    first, second = [(await run(source, memory_mb=64)).stdout.split() for _ in range(2)]
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True]


async def test_nothing_carries_over_from_one_test_to_the_next(sandbox):
    program = Program("print(os.listdir(), hasattr(math, 'x')); math.x = open('a', 'w'); os.mkdir('b')")
    for _ in range(3):
        assert (await sandbox.run(program, b"", Caps())).stdout == b"[] False\n"


async def test_sympy_reads_function_names_as_its_own_and_not_as_the_predefined_ones(sandbox):
    source = "import sympy\nprint(sympy.sympify('sin(x) + sqrt(8)'), sqrt(4))"
    assert (await sandbox.run(Program(source), b"", Caps())).stdout == b"sin(x) + 2*sqrt(2) 2.0\n"
