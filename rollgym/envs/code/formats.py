"""Reads tests by their shape, whichever data set they come from."""

import ast
import base64
import io
import pickle
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from rollgym.data.columns import find, is_blank, pick, plain_name, unpack
from rollgym.data.json_rows import RepeatedKey, unique_dict
from rollgym.envs.code import compare, source
from rollgym.envs.code.judging import JUDGING, read_checker
from rollgym.envs.code.languages import other_language
from rollgym.envs.code.suite import Case, Rules, Suite
from rollgym.errors import InputError, first_line

_PUBLIC = ("public_tests", "public_test_cases")
_HIDDEN = ("private_tests", "private_test_cases", "official_tests", "generated_tests")
# A row may hold the same tests under several of these, so only the first that has any is read.
_WHOLE = (
    *("tests", "test_cases", "test", "test_code", "test_list", "functional", "unit_tests", "input_output"),
    *("verification_info", "reward_model", "ground_truth", "label", "answer"),
)
_NAME = ("fn_name", "func_name", "entry_point")
#: The columns that hold tests.
TESTS = (*_PUBLIC, *_HIDDEN, *_WHOLE, "examples", "inputs", "outputs", "challenge_test_list")
_DETAILS = (
    *(*_NAME, "metadata", "starter_code", "prelude", "code", "test_setup_code", "test_imports"),
    *("ignore_case", *JUDGING),
)

# Trainers read a row again for each episode. While one holds the suite, the rest of its group share it.
_in_use: WeakValueDictionary[int, Suite] = WeakValueDictionary()
_JSON = re.compile(r'\s*(?:[\[{]|"(?!""))')
_ZLIB_IN_BASE64 = re.compile(r"e[AFJN][A-Za-z0-9+/]{10,}={0,2}\s*")


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"the pickle asks for {module}.{name}, and only text is allowed")


def unpacked(value: Any) -> Any:
    """Through any layers of JSON, Python literals and LiveCodeBench's compression. Source stays text."""
    while isinstance(value, str):
        if _JSON.match(value):
            value = _parse(value)
        elif _ZLIB_IN_BASE64.fullmatch(value):
            value = _inflate(value)
        else:
            break
    return value.tolist() if hasattr(value, "tolist") else value


def _parse(text: str) -> Any:
    try:
        return compare.loads(text, object_pairs_hook=unique_dict)
    except RepeatedKey:
        raise
    except (ValueError, RecursionError) as error:
        if (literal := unpack(text)) is text:
            raise InputError(f"not valid JSON ({first_line(error)}): {text[:60]!r}") from None
        return literal


def _inflate(text: str) -> Any:
    try:
        return _DataOnly(io.BytesIO(zlib.decompress(base64.b64decode(text)))).load()
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"compressed tests cannot be read: {first_line(error)}") from None


def read_suite(row: Mapping[str, Any]) -> Suite:
    present = set(map(plain_name, row))
    fields = {name: row[key] for name in TESTS + _DETAILS if name in present and (key := find(row, (name,)))}
    fingerprint = _fingerprint(fields)
    if (suite := _in_use.get(fingerprint)) is None:
        suite = _in_use[fingerprint] = _read(fields)
    return suite


def _fingerprint(value: Any) -> int:
    """Text remembers its hash, so a second look at 100 MB costs nothing."""
    if isinstance(value, Mapping):
        return hash(("{", *map(_fingerprint, value.items())))
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return hash(("[", *map(_fingerprint, value)))
    return hash(value if isinstance(value, str) else (repr(value),))


def _read(fields: dict[str, Any]) -> Suite:
    details = dict(fields)
    tests = list(_tests_in(fields, details))
    if not tests:
        raise InputError(
            "no tests: expected some under tests, test, test_list, input_output, public_tests, "
            "public_test_cases, official_tests, verification_info or reward_model.ground_truth"
        )
    if all(isinstance(test, str) for test, _ in tests):
        cases, rules = _asserts(tests, details)
    else:
        cases, rules = _pairs(tests, details)
    # Codeforces repeats the statement's examples among the official tests.
    shown = {(case.input.strip(), case.expected.strip()) for case in cases if case.public}
    cases = [c for c in cases if c.public or not shown or (c.input.strip(), c.expected.strip()) not in shown]
    # slime unpacks `metadata` into the row, and a file must be graded alike without slime.
    metadata = unpack(details.get("metadata"))
    checker = read_checker({**metadata, **details} if isinstance(metadata, Mapping) else details, rules.kind)
    return Suite(cases, replace(rules, ignore_case=_flag(pick(details, ("ignore_case",))), checker=checker))


def _tests_in(value: Any, details: dict[str, Any], public: bool = False) -> Iterator[tuple[Any, bool]]:
    """Each test and whether it is public. What is said beside the tests is added to `details`."""
    value = unpacked(value)
    if isinstance(value, list | tuple):
        for test in value:
            yield test, public or (isinstance(test, Mapping) and test.get("public") is True)
    elif isinstance(value, str) and value.strip():
        yield value, public
    elif isinstance(value, Mapping):
        if other := other_language(value):
            raise other.refusal()
        details.update({name: value[name] for name in _DETAILS if not is_blank(value.get(name))})
        if find(value, ("inputs", "input", "outputs", "output")):
            yield from ((test, public) for test in _zipped(value))
            return
        whole = (list(_tests_in(value.get(name), details, public)) for name in _WHOLE)
        hidden = next(filter(None, whole), [])
        # Other data sets have `examples` that are prose.
        examples = ("examples",) if "official_tests" in value or not hidden else ()
        for name in _PUBLIC + examples + _HIDDEN:
            yield from _tests_in(value.get(name), details, public or name not in _HIDDEN)
        yield from hidden


def _zipped(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    sides = [pick(columns, (f"{side}s", side), []) for side in ("input", "output")]
    inputs, outputs = (unpack(side.tolist() if hasattr(side, "tolist") else side) for side in sides)
    if not (isinstance(inputs, list | tuple) and isinstance(outputs, list | tuple)):
        raise InputError("`inputs` and `outputs` must be lists, with an item for each test")
    if len(inputs) != len(outputs):
        raise InputError(f"the tests have {len(inputs)} inputs but {len(outputs)} outputs")
    return [{"input": given, "output": wanted} for given, wanted in zip(inputs, outputs, strict=True)]


def _pairs(tests: list[tuple[Any, bool]], details: dict[str, Any]) -> tuple[list[Case], Rules]:
    for number, (test, _) in enumerate(tests, 1):
        if not (isinstance(test, Mapping) and "input" in test and "output" in test):
            raise InputError(f"test {number} needs an `input` and an `output`; found {test!r:.80}")
    first = tests[0][0]
    places = (first, unpack(first.get("metadata")), details, unpack(details.get("metadata")))
    name = next((pick(p, _NAME) for p in places if isinstance(p, Mapping) and find(p, _NAME)), None)
    style = pick(first, ("testtype", "type"))
    calls = style in ("functional", "function_call") or (name and style not in ("stdin", "stdin_stdout"))
    cases = []
    for number, (test, public) in enumerate(tests, 1):
        given, wanted = test["input"], test["output"]
        try:
            pair = _call(given, wanted) if calls else (_stream(given), _stream(wanted))
        except (ValueError, TypeError) as error:
            raise InputError(f"test {number} cannot be read: {error}") from None
        cases.append(Case(*pair, public))
    if not calls:
        return cases, Rules(kind="stdin")
    name = name or source.entry_point(str(details.get("starter_code", "")))
    wrapped = all(isinstance(test["output"], list) and len(test["output"]) == 1 for test, _ in tests)
    return cases, Rules(kind="call", names=(str(name),) if name else (), wrapped=wrapped)


def _stream(value: Any) -> bytes:
    if isinstance(value, list | tuple):
        return b"".join(_stream(line).removesuffix(b"\n") + b"\n" for line in value)
    if value is None or isinstance(value, Mapping):
        raise TypeError(f"stdin and stdout are text or lists of lines, not {value!r:.60}")
    return str(value).encode(errors="replace").replace(b"\r\n", b"\n")


def _call(given: Any, wanted: Any) -> tuple[bytes, bytes]:
    """Arguments are a list, or text with a JSON value on each line; then the result is JSON text too."""
    if isinstance(given, str):
        given = [compare.loads(line) for line in given.split("\n") if line.strip()]
        wanted = compare.loads(wanted) if isinstance(wanted, str) else wanted
    if not isinstance(given, list | tuple):
        raise TypeError(f"a call's input is a list of arguments, not {given!r:.60}")
    return compare.dumps(given), compare.dumps(wanted)


def _asserts(tests: list[tuple[str, bool]], details: dict[str, Any]) -> tuple[list[Case], Rules]:
    entry = str(pick(details, _NAME, ""))
    cases = [Case(_runnable(test, entry).encode(), public=public) for test, public in tests]
    imports = unpack(details.get("test_imports", []))
    lines = [imports] if isinstance(imports, str) else imports
    fixture = "\n".join([*lines, details.get("test_setup_code", "")]).strip()
    # The reference's helpers are its own business, unless a test uses them.
    used = set(re.findall(r"[^\W\d]\w*", "\n".join([fixture, *(test for test, _ in tests)])))
    names = [name for name in source.defined(str(details.get("code", ""))) if name in used]
    return cases, Rules(
        kind="asserts",
        names=(entry,) if entry.isidentifier() else tuple(dict.fromkeys(names)),
        prelude=details.get("prelude", ""),
        fixture=fixture,
    )


def _runnable(test: str, entry: str) -> str:
    """HumanEval's tests define `check` and leave it to the grader to call."""
    tree = source.parse(test := test.strip())
    if tree is None or not any(isinstance(node, ast.Assert | ast.Call) for node in ast.walk(tree)):
        raise InputError(f"the tests are neither JSON nor Python source that checks anything: {test[:60]!r}")
    defines = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    if not defines or any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree)):
        return test
    if not entry:
        raise InputError("the tests define `check` but never call it, and the row has no `entry_point`")
    return f"{test}\n\ncheck({entry})"


def _flag(value: Any) -> bool | None:
    try:
        plain = value.strip() if isinstance(value, str) else int(value) if value in (0, 1) else value
        return None if value is None else msgspec.convert(plain, bool, strict=False)
    except msgspec.ValidationError:
        raise InputError(f"`ignore_case` must be true or false, not {value!r:.60}") from None
