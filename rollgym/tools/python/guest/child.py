"""What a confined child does: read its orders, run the program, and end as Python would."""

import atexit
import builtins
import gc
import marshal
import os
import signal
import sys
from types import CodeType, ModuleType
from typing import Any, NoReturn

from . import solution, wire
from .asserts import judge, same_process


def main() -> NoReturn:
    mode, *orders = _read_orders()
    if mode == "judge":
        judge.main(*orders)
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    name = "__main__" if mode in ("run", "cells") else "solution"
    sys.modules[name] = ModuleType(name)
    names = vars(sys.modules[name])
    names["__builtins__"] = builtins
    names["__file__"] = f"{os.getcwd()}/program.py"
    try:
        if mode == "cells":
            _end(_run_cells(names, *orders), names)
        if "__file__" in orders[0]:
            with open(names["__file__"], "w", errors="replace") as file:
                file.write(orders[0])
        exec(_compile(*orders[:2]), names)
        if mode == "call":
            solution.call_once(names, *orders[2:])
        elif mode == "serve":
            solution.Tests(names).serve()
        elif mode == "test":
            same_process.main(names, *orders[2:])
        status = 0
    except SystemExit as error:
        status = _status_of(error)
    except MemoryError:
        os._exit(wire.OUT_OF_MEMORY)
    except BaseException as error:
        solution.show(error)
        status = wire.RAISED
    _end(status, names)


def _read_orders() -> Any:
    return marshal.loads(os.pread(wire.ORDERS, os.lseek(wire.ORDERS, 0, os.SEEK_END), 0))


def _leave_note(note: bytes) -> None:
    os.ftruncate(wire.ORDERS, 0)
    os.pwrite(wire.ORDERS, note, 0)


def _compile(source: str, bytecode: bytes | None) -> CodeType:
    if bytecode:
        code: CodeType = marshal.loads(bytecode)
    else:
        _leave_note(wire.NOT_COMPILED)
        code = compile(source, wire.PROGRAM_FILE, "exec", dont_inherit=True)
        _leave_note(wire.COMPILED + marshal.dumps(code))
    # So that the program cannot change what its later tests run.
    os.close(wire.ORDERS)
    return code


def _run_cells(names: dict[str, Any], source: str, pausing: bool) -> int:
    number = 1
    while True:
        done = _run_cell(names, source, f"<cell {number}>" if pausing else wire.PROGRAM_FILE)
        _leave_note(wire.CELL_DONE if done else wire.CELL_RAISED)
        if not pausing:
            return 0
        _flush()
        os.kill(os.getpid(), signal.SIGSTOP)
        _, source, _ = _read_orders()
        number += 1


def _run_cell(names: dict[str, Any], source: str, file: str) -> bool:
    """As a notebook does, print the value of a last expression."""
    import _ast
    import linecache

    linecache.cache[file] = (len(source), None, [f"{line}\n" for line in source.split("\n")], file)
    try:
        tree: Any = compile(source, file, "exec", _ast.PyCF_ONLY_AST, dont_inherit=True)
        last = [tree.body.pop()] if tree.body and isinstance(tree.body[-1], _ast.Expr) else []
        exec(compile(tree, file, "exec", dont_inherit=True), names)
        exec(compile(_ast.Interactive(last), file, "single", dont_inherit=True), names)
    except SystemExit as error:
        return _status_of(error) == 0
    except BaseException as error:
        import traceback

        _flush()
        traceback.print_exception(solution.without_our_frames(error), limit=-20)
        return False
    return True


def _status_of(request: SystemExit) -> int:
    if not isinstance(request.code, int | None):
        print(request.code, file=sys.stderr)
    return 0 if request.code in (None, 0) else wire.RAISED


def _end(status: int, names: dict[str, Any]) -> NoReturn:
    """The steps of the interpreter's shutdown that a program can notice. The rest takes milliseconds."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()
    _flush()
    # Newest first, so that a finaliser still finds the modules and functions that it uses.
    while names:
        names.popitem()
    gc.collect()
    _flush()
    os._exit(status)


def _flush() -> None:
    for stream in (sys.stdout, sys.__stdout__, sys.stderr):
        try:  # noqa: SIM105  (`suppress` would touch more of the server's pages)
            stream.flush()  # type: ignore[union-attr]
        except Exception:
            pass
