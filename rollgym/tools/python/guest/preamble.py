"""Makes the warm interpreter look as contest programs expect it to."""

import builtins
import os
import site
import sys
from contextlib import suppress
from importlib import import_module
from types import SimpleNamespace

from .nodes import ListNode, TreeNode

# Later modules win a clash: `Counter` is collections', and `sub` is operator's.
_EXPORTING = (
    *("typing", "string", "re", "collections", "heapq", "bisect", "random"),
    *("math", "itertools", "functools", "operator"),
)
_MODULES = (*_EXPORTING, "copy", "io", "json", "os", "sys")
_NAMES = {"copy": ("deepcopy",), "sys": ("maxsize", "setrecursionlimit", "stdin", "stdout")}
#: Numerical libraries start a thread for each core, unless told otherwise.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def install(preload: list[str]) -> None:
    """The names become builtins, so a program's source and line numbers stay as written."""
    os.environ.clear()
    os.environ.update(ONE_THREAD)
    sys.argv = ["program.py"]
    sys.setrecursionlimit(100_000)
    sys.set_int_max_str_digits(0)
    site.setquit()
    for name in preload:
        # If this stopped the server, a program could escape its 0 by naming the library.
        with suppress(Exception):
            import_module(name)
    # The first call builds the syntax tree's classes, which would take each child a millisecond.
    compile("0", "", "eval")
    # Standard input and output were made for other kinds of file than the children's.
    sys.stdin = sys.__stdin__ = open(0, encoding="utf-8", errors="surrogateescape", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", encoding="utf-8", errors="surrogateescape", closefd=False)  # type: ignore[misc]  # noqa: SIM115

    names: dict[str, object] = {"ListNode": ListNode, "TreeNode": TreeNode}
    for name, place in predefined().items():
        module, _, attribute = place.partition(":")
        names[name] = getattr(import_module(module), attribute) if attribute else import_module(module)
    if parser := sys.modules.get("sympy.parsing.sympy_parser"):
        # It prefers builtin functions to its own, so it would read "sin(x)" as math.sin, and fail.
        vars(parser)["builtins"] = SimpleNamespace(**vars(builtins))
    for name, value in names.items():
        vars(builtins).setdefault(name, value)  # math.pow and re.compile must not replace the real ones


def predefined() -> dict[str, str]:
    """Each name that a program need not import, with its `module` or `module:name`."""
    places: dict[str, str] = {}
    for home in _EXPORTING:
        module = import_module(home)
        public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
        places |= {name: f"{home}:{name}" for name in public}
    places |= {name: f"{home}:{name}" for home, some in _NAMES.items() for name in some}
    return places | {name: name for name in _MODULES}
