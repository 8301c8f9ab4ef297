"""PyYAML stands for any installed package that is not on the sandbox's list."""

import pytest
import yaml

from rollgym import Call, InputError, make_env, python_tool
from rollgym.envs.code.env import Code
from rollgym.errors import Refused
from rollgym.tools.toolbox import Toolbox

RIGHT = "def f(): return 1"
ONE = {"tests": {"inputs": [""], "outputs": ["1"]}}


def asserts(before):
    return {"test": f"{before}\ndef check(f):\n    assert f() == 1", "entry_point": "f"}


@pytest.mark.parametrize("use", ["import yaml", f"open({yaml.__file__!r}).read()"])
def test_a_solution_can_use_an_installed_package_only_if_it_is_listed(verdict, use):
    assert verdict(ONE, f"{use}\nprint(1)") == "runtime_error"
    assert verdict(ONE, f"{use}\nprint(1)", packages="pyyaml") == "accepted"


@pytest.mark.parametrize(
    "row",
    [
        asserts("import yaml"),
        asserts("def test_it():\n    if True:\n        from yaml.loader import Loader"),
        asserts("import importlib; importlib.import_module('yaml')"),
        {"test_list": ["assert f() == 1"], "test_setup_code": "import yaml"},
        {**asserts(""), "prompt": "import yaml\ndef f():\n    'One.'"},
        {**ONE, "checker": "import yaml\ndef check(*_): return True"},
    ],
)
def test_a_task_that_imports_an_unlisted_package_is_not_graded(verdict, row):
    code = "    return 1" if "prompt" in row else RIGHT
    with pytest.raises(Refused, match=r"import yaml, which the sandbox may not read; .* packages=yaml"):
        verdict(row, code)
    assert verdict(row, code, packages="pyyaml") == "accepted"


def test_a_task_that_imports_what_is_not_installed_is_not_graded(verdict):
    with pytest.raises(Refused, match="no_such_package, which is not installed"):
        verdict(asserts("import no_such_package"), RIGHT)


@pytest.mark.parametrize(
    "before",
    [
        "try: import yaml\nexcept ImportError: pass",
        "if sys.version_info < (3,): import StringIO",
        "from solution import f",
        "text = '''\nimport yaml'''",
    ],
)
def test_an_import_that_the_tests_can_do_without_is_no_fault(verdict, before):
    assert verdict(asserts(before), RIGHT) == "accepted"


@pytest.mark.parametrize("same_process", [False, True])
def test_a_solution_cannot_escape_its_zero_by_a_failed_import(verdict, same_process):
    assert verdict(asserts(""), "def f(): import yaml", same_process=same_process) == "runtime_error"


def test_what_cannot_be_honoured_is_refused_at_start_up(tmp_path):
    (checker := tmp_path / "checker.py").write_text("import yaml\ndef check(*_): return True")
    task = Code.task_from_row({"problem": "Print 1.", **ONE}, 0)
    for options, message in [
        ({"packages": "numpy,no-such-package"}, "'no-such-package', which is not installed"),
        ({"checker": str(checker)}, "checker .* imports yaml"),
    ]:
        with pytest.raises(InputError, match=message), Code(tasks=[task], **options) as env:
            env.reset()
    with pytest.raises(InputError, match="set python=true too"):
        make_env("math", packages="pyyaml")


async def test_the_python_tool_has_the_common_packages_and_those_that_it_names():
    box = Toolbox([python_tool(seconds=60), python_tool(packages=["pyyaml"], name="wider")])
    calls = [("python", "import yaml"), ("wider", "import yaml"), ("python", "import pandas")]
    async with box.open():
        results = await box.run([Call(name, {"code": code}) for name, code in calls])
    assert [result.ok for result in results] == [False, True, True]
