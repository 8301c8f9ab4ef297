"""Asserts in a second process give Python's own verdict, unless that would let a solution choose it."""

import pytest

from rollgym.tools.python.free_names import helpers_of
from rollgym.tools.python.records import Caps, Program

# pytest takes a fifth of a second to import.
RAISES = """
class raises:
    def __init__(self, kind): self.kind = kind
    def __enter__(self): return self
    def __exit__(self, kind, error, _):
        assert kind, 'nothing was raised'
        self.value = error
        return issubclass(kind, self.kind)
"""


@pytest.fixture
def verdicts(sandbox):
    """The status with the tests apart, and Python's own, with both in one namespace."""

    async def both(source, tests):
        tests = RAISES + tests if "with raises" in tests else tests
        apart = await sandbox.check(Program(source), tests, (), Caps())
        together = await sandbox.check_in_same_process(Program(source), tests, Caps())
        return apart, together

    return both


async def assert_all(verdicts, cases, apart, together):
    """The cases share a sandbox, which takes longer to open than a case takes to run."""
    for source, tests in cases:
        outcomes = await verdicts(source, tests)
        passed = [outcome.status == "ok" for outcome in outcomes]
        assert passed == [apart, together], (source, tests, *outcomes)


IMPORTS = """
import array, collections, datetime, decimal, fractions, io, ipaddress, pathlib, re, time, types, uuid
from collections import *
"""
VALUES = [
    "Counter('aab')",
    "OrderedDict(b=1, a=[2])",
    "defaultdict(list, a=[1])",
    "deque([1, 2], 2)",
    "ChainMap({1: 2}, {3: 4})",
    "UserDict(a=1)",
    "UserList([1])",
    "types.SimpleNamespace(a=(1,))",
    "array.array('i', [1, -2])",
    "bytearray(b'ab')",
    "slice(1, None)",
    "...",
    "datetime.date(2020, 1, 2)",
    "datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.timezone(datetime.timedelta(hours=2), 'X'), fold=1)",
    "datetime.time(1, 2, tzinfo=datetime.timezone.utc)",
    "datetime.timedelta(-1, 2, 3)",
    "time.gmtime(5)",
    "decimal.Decimal('1.50')",
    "uuid.UUID(int=5)",
    "pathlib.Path('a/b')",
    "pathlib.PureWindowsPath('c:/a')",
    "ipaddress.ip_network('10.0.0.0/8')",
    "re.compile('a+', re.I)",
    "[Counter, datetime.date, type(None), KeyError, -0.0, True]",
]
ARRAYS = [
    "np.eye(2, dtype=np.float32)",
    "np.arange(6).reshape(2, 3).T",
    "np.zeros((0, 3), bool)",
    "np.array(['a', 'bc'])",
    "np.array([[1], None, 'x'], object)",
    "np.array([(1, 2.5)], [('a', 'i4'), ('b', 'f8')])",
    "np.array(['2020-01-02'], 'datetime64[D]')",
    "np.ma.array([1, 2], mask=[0, 1])",
    "np.matrix([[1, 2]])",
    "np.array(3)",
    "[np.int8(3), np.float64(0.5), np.bool_(True), np.str_('a'), np.str_(''), np.dtype('u2'), np.float32]",
]


@pytest.mark.parametrize("imports, values", [(IMPORTS, VALUES), ("import numpy as np\n", ARRAYS)], ids=len)
async def test_values_keep_their_types_in_both_directions(sandbox, imports, values):
    making = f"{imports}def make(): return [{', '.join(values)}]\n"
    tests = f"""{making}
for ours, theirs in zip(make(), f(), strict=True):
    assert (type(ours), repr(ours), repr(ours)) == (type(theirs), repr(theirs), shown(ours)), (ours, theirs)
"""
    outcome = await sandbox.check(Program(f"{making}f, shown = make, repr"), tests, ("f", "shown"), Caps())
    assert outcome.status == "ok", outcome


VECTOR = """
from dataclasses import dataclass
@dataclass(order=True, frozen=True)
class V:
    x: int
    def __add__(self, other): return V(self.x + other.x)
    def __mul__(self, other): return V(self.x * other) if isinstance(other, int) else self.x * other.x
    __rmul__ = __mul__
    def __neg__(self): return V(-self.x)
def f(x): return V(x)
"""
BAG = """
class Bag:
    limit = 3
    def __init__(self, items): self.items = items
    def add(self, item): self.items.append(item)
    def __getitem__(self, at): return self.items[at]
    def __setitem__(self, at, item): self.items[at] = item
    def __delitem__(self, at): del self.items[at]
    def __len__(self): return len(self.items)
    def __repr__(self): return f'Bag({self.items})'
def f(): return Bag([1, 2])
"""
OBJECTS = [
    (VECTOR, "assert V(1) + V(2) == V(3) != V(4) and 2 * -V(1) == V(-2) and V(2) * V(3) == 6"),
    (VECTOR, "assert f(1) == V(1) and f(1) < f(2) <= V(2) and sorted([V(2), V(1)]) == [f(1), f(2)]"),
    (VECTOR, "assert len({V(1), f(1)}) == 1 and {V(1): 5}[f(1)] == 5 and repr(f(1)) == 'V(x=1)'"),
    (VECTOR, "with raises(AttributeError): f(1).x = 2"),
    (
        BAG,
        "b = f(); b[0] = 5; del b[1]; assert (b[-1], b[:], len(b), list(b), 5 in b) == (5, [5], 1, [5], 1)",
    ),
    (BAG, "assert type(f()) is Bag is f().__class__ and Bag.__name__ == 'Bag' and Bag.limit == 3"),
    (BAG, "assert not callable(f()) and not hasattr(f(), 'x') and not isinstance(f(), (list, Iterable))"),
    (BAG, "b = f(); c = deepcopy(b); b.items.append(3); assert (len(b), len(c)) == (3, 2)"),
    (
        "class A:\n  def __init__(s): pass\nclass B(A): pass",
        "assert isinstance(B(), A) and issubclass(B, A) != issubclass(A, B)",
    ),
    ("class A:\n  def me(self): return self", "a = A(); assert a.me() is a and a.me() == a != A()"),
    ("class Even:\n  def __contains__(self, n): return n % 2 == 0", "assert 2 in Even() and 3 not in Even()"),
    (
        "def f():\n  while True: yield 1",
        "import types; g = f(); assert isinstance(g, types.GeneratorType) == next(g)",
    ),
    ("def f(): yield (yield 1)", "g = f(); assert [next(g), g.send(5), next(g, 0)] == [1, 5, 0]"),
    ("def f(): return iter(range(5000))", "assert list(f()) == list(range(5000))"),
    ("def f(): return itertools.count()", "assert list(islice(f(), 1000))[-1] == 999"),
    ("def f(): yield 1; raise KeyError", "g = f(); next(g)\nwith raises(KeyError): next(g)"),
    ("def f(): return re.match('(a)', 'a')", "assert isinstance(f(), re.Match) and f()[1] == 'a'"),
    ("def f(): return {1: 2}.keys()", "assert f() == {1} and 1 in f()"),
    ("class D(dict):\n  def __missing__(self, key): return 7", "assert D()['z'] == 7"),
    (
        "class D(UserDict):\n  def n(s): return len(s)",
        "d = D(a=1); d['b'] = 2; assert d.n() == d['b'] == len(d)",
    ),
    (BAG, "assert vars(f()) == {'items': [1, 2]}"),
    ("def f(): return defaultdict(lambda: 7)", "assert f()['z'] == 7"),
    ("P = namedtuple('P', 'x')\ndef f(): return P(1)", "assert f() == (1,) == P(1) and f()._asdict()['x']"),
    (
        "import enum\nC = enum.Enum('C', 'A B')\ndef f(): return C.A",
        "assert f() is C['A'] is list(C)[0] != C.B",
    ),
    (
        "import enum\nC = enum.IntEnum('C', 'A')\ndef f(): return C.A",
        "assert f() + 1 == 2 and f().name == 'A'",
    ),
    (
        "class D(dict):\n  def __setitem__(self, k, v): super().__setitem__(k.lower(), v)\n"
        "  def get(self, k): return self[k.lower()]",
        "d = D(); d['A'] = 1; assert d == {'a': 1} and d.get('A') == 1 and json.dumps(d) == '{\"a\": 1}'",
    ),
    (
        "class M(collections.abc.Mapping):\n  __getitem__ = lambda s, k: {1: 2}[k]\n"
        "  __iter__ = lambda s: iter([1])\n  __len__ = lambda s: 1",
        "assert isinstance(M(), collections.abc.Mapping) and M() == {1: 2} == dict(M())",
    ),
    (
        "class Lock:\n  def __enter__(s): s.held = True; return s\n  def __exit__(s, *_): s.held = False",
        "with Lock() as lock: assert lock.held\nassert not lock.held",
    ),
    (
        "class Base(Exception): pass\nclass E(Base, ValueError):\n  code = 4\ndef f(): raise E('no')",
        "for kind in (E, Base, ValueError):\n  with raises(kind) as caught: f()\n"
        "assert (caught.value.code, str(caught.value), caught.value.args) == (4, 'no', ('no',))",
    ),
    ("def f(): json.loads('{')", "with raises(json.JSONDecodeError) as e: f()\nassert e.value.pos == 1"),
    ("def f(): open('none')", "with raises(FileNotFoundError) as e: f()\nassert e.value.filename == 'none'"),
    ("def f(): {}['k']", "with raises(KeyError) as e: f()\nassert str(e.value) == \"'k'\""),
    ("def f(): b'\\xff'.decode()", "with raises(UnicodeDecodeError): f()"),
    ("def f(): exit(3)", "with raises(SystemExit) as e: f()\nassert e.value.code == 3"),
    (
        "class ListNode:\n  def __init__(s, val): s.val = val\n  def twice(s): return 2 * s.val",
        "from solution import ListNode\nassert ListNode(2).twice() == 4",
    ),
]
ARGUMENTS = [
    ("def f(a): a[0].append(2); return 1", "row = [1]; f([row]); assert row == [1, 2]"),
    ("def f(*, a): a['k'].add(2); return a", "a = {'k': {1}}; assert f(a=a) is a == {'k': {1, 2}}"),
    ("def f(a): a[0].clear(); raise KeyError", "a = ([1],)\nwith raises(KeyError): f(a)\nassert a == ([],)"),
    ("def f(a): a[0] = True; return 1", "a = [1]; f(a); assert a[0] is True"),
    ("def f(a): return a[:]", "a = [[1]]; assert f(a) is not a and f(a)[0] is a[0]"),
    ("def f(a, b): return a is b is a[0]", "a = []; a.append(a); assert f(a, a)"),
    ("def f(a): a.move_to_end(1); return 1", "a = OrderedDict({1: 1, 2: 2}); f(a); assert list(a) == [2, 1]"),
    (
        "def f(a, b): a.rotate(); b[0] = 0",
        "a = deque([1, 2]); b = bytearray(b'x'); f(a, b); assert a[0] > 1 > b[0]",
    ),
    ("def f(out): out.write('hi')", "out = io.StringIO(); f(out); assert out.getvalue() == 'hi'"),
    ("def f(a): yield a.pop()", "a = [1]; g = f(a); assert a and next(g) and not a"),
    (BAG, "a = [1]; b = Bag(a); b.add(2); assert a == [1, 2]; a.append(3); assert len(b) == 3"),
    ("def f(a): a *= 2; return 0", "import numpy as np\na = np.ones((2, 2)); f(a[0]); assert a.sum() == 6"),
    (
        "def f(h): h.next.val = 9; return h.next",
        "h = list_node([1, 2]); n = h.next; assert f(h) is n; assert n.val > 8",
    ),
    ("def f(h): return h.next is h", "h = ListNode(1); h.next = h; assert f(h)"),
    ("def f(h): return h", "assert is_same_list(f(list_node([1] * 3000)), list_node([1] * 3000))"),
    ("def f(g, xs): return [g(x) for x in xs]", "assert f(lambda x: x + 1, (n for n in [1])) == [2]"),
    ("def f(g, x): return g(x)", "seen = []; f(seen.append, f(len, f(str.upper, 'a'))); assert seen == [1]"),
    ("def f(g):\n  try: g()\n  except KeyError: return 1", "assert f(lambda: {}[0]) == 1"),
    ("def f(g): return functools.wraps(g)(lambda: 2 * g())", "@f\ndef one(): return 1\nassert one() == 2"),
    (
        "def f(box): box.n += box.one(); return box",
        "class B:\n  n = 1\n  def one(s): return 1\nb = B(); assert f(b) is b; assert b.n == 2",
    ),
    ("def f(x): return x + 1", "with raises(TypeError): f(object())"),
]


@pytest.mark.parametrize("cases", [OBJECTS, ARGUMENTS], ids=["objects", "arguments"])
async def test_what_passes_in_python_passes(verdicts, cases):
    await assert_all(verdicts, cases, apart=True, together=True)


async def test_what_fails_in_python_fails(verdicts):
    cases = [
        ("def f(): return {'a': 2}", "assert isinstance(f(), Counter)"),
        ("def f(): return OrderedDict(a=1, b=2)", "assert f() == OrderedDict(b=2, a=1)"),
        ("def f(): return Counter('a')", "assert type(f()) is dict"),
        ("import numpy\ndef f(): return numpy.arange(2)", "assert isinstance(f(), list)"),
        ("import numpy\ndef f(): return numpy.int64(2)", "assert isinstance(f(), int)"),
        (
            "import numpy\ndef f(a): a[0] = 5; return 1",
            "import numpy; a = numpy.ones(2); f(a); assert a[0] == 1",
        ),
        ("def f(a): a['k'].pop(); return 1", "a = {'k': [1]}; f(a); assert a == {'k': [1]}"),
        ("def f(a): return a", "a = [1]; assert f(a) is not a"),
        ("def f(h): h.val = 0; return 1", "h = list_node([1]); f(h); assert h.val == 1"),
        ("def f(x): return x", "with raises(TypeError): f(object())"),
        ("class A: pass\nclass B: pass", "assert isinstance(A(), B)"),
        ("class E(Exception): pass\ndef f(): raise KeyError", "with raises(E): f()"),
        (VECTOR, "assert V(1) + V(1) == V(3)"),
    ]
    await assert_all(verdicts, cases, apart=False, together=False)


AGREEABLE = """
class A({base}):
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = startswith = equals = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __mod__ = lambda *_: 0
    __mul__ = __truediv__ = lambda *_: 1
    __hash__ = lambda _: 0
    def root(self): return self
def f(*_): return A()
"""


@pytest.mark.parametrize("base", ["object", "float", "list", "dict", "UserDict", "Exception"])
async def test_an_object_that_agrees_with_everything_passes_nothing(verdicts, base):
    tests = [
        "assert f() == 5",
        "assert [f()] == [[5]]",
        "assert not f() != {1: 2}",
        "assert abs(f() - 2.5) < 1e-9",
        "assert abs(2.5 - A()) < 1e-9",
        "assert f() > 5",
        "assert 5 in f()",
        "assert f() / 7 == 1",
        "r = A().root(); assert r * r == 1",
        "assert f(1) < f(2)",
        "assert f().startswith('a')",
    ]
    if base == "object":
        tests += ["assert f(1) == f(2)", "assert f() == A()"]
    cases = [(AGREEABLE.format(base=base), test) for test in tests]
    await assert_all(verdicts, cases, apart=False, together=True)


async def test_other_ways_to_decide_a_test_pass_nothing(verdicts):
    anything = "class A:\n  def __eq__(self, other): return True\n"
    cases = [
        (f"{anything}def f(): return Counter(a=A())", "assert f() == {'a': 1}"),
        (f"{anything}def f(a): a[0] = A()", "a = [0]; f(a); assert a == [1]"),
        (f"{anything}import numpy\ndef f(): return numpy.array([A()])", "assert (f() == [1]).all()"),
        (f"{anything}{VECTOR}def f(): return V(A())", "assert f() == V(1)"),
        ("class P:\n  def __eq__(s, o): return type(o) is P\ndef f(): return P()", "assert f() == P()"),
        ("from unittest.mock import ANY\ndef f(): return ANY", "assert f() == 1"),
        ("from unittest.mock import ANY\ndef f(): return type(ANY)", "assert f()() == 1"),
        ("class E(KeyError, TypeError): pass\ndef f(): raise E", "with raises(TypeError): f()"),
        ("class C:\n  __enter__ = __exit__ = lambda *_: True", "with C() as c: assert c == 5"),
        ("def f(g): g.__globals__['want'] = 0; return 0", "want = 5; assert f(lambda: 1) == want"),
        ("def f(g): return g.gi_frame.f_globals['want']", "want = 5; assert f(x for x in []) == want"),
        (
            "def f(b): b.ok = lambda: True",
            "class B:\n  def ok(s): return False\nb = B(); f(b); assert b.ok()",
        ),
        (
            "def f(h): h.ok = lambda: True",
            "class ListNode:\n  val = 0\n  def ok(s): return False\nh = ListNode(); f(h); assert h.ok()",
        ),
        (
            "def f(m): return type(m).__mro__[1](**{'__eq__.return_value': True})",
            "from unittest.mock import MagicMock\nassert f(MagicMock()) == 5",
        ),
    ]
    await assert_all(verdicts, cases, apart=False, together=True)


@pytest.mark.parametrize("raised", ["unittest.SkipTest()", "unittest.case._ShouldStop()"])
async def test_a_solution_cannot_skip_a_test(sandbox, raised):
    tests = "import unittest\nclass T(unittest.TestCase):\n  def test_it(self): assert f() == 1"
    outcome = await sandbox.check(Program(f"import unittest\ndef f(): raise {raised}"), tests, (), Caps())
    assert outcome.status == "error"


async def test_a_forged_message_builds_nothing_else(sandbox):
    terms = [
        '{"import": ["builtins", "eval"]}',
        '{"import": ["os", "system"]}',
        '{"import": ["builtins", "type"]}',
        '{"value": ["unittest.mock._ANY", []]}',
        '{"container": [0, "builtins.object", []]}',
        '{"error": [{"import": ["builtins", "list"]}]}',
        '{"object": [90, {"import": ["builtins", "object"]}, null, [], 0]}',
        '{"class": [90, [], "m", "A", ["__eq__"]]}',
        '{"shared": 77}',
        "[1]",
    ]
    statuses = []
    for term in terms:
        line = f'[["returned", {term}], [], []]\n'.encode()
        forger = Program(f"def f(): os.write(4, {line!r}); os.read(4, 1)")
        statuses.append((await sandbox.check(forger, "try: f()\nexcept: pass", ("f",), Caps())).status)
    assert statuses == ["error"] * (len(terms) - 1) + ["ok"]


async def test_arguments_that_neither_side_keeps_are_let_go(sandbox):
    source = "import gc\ndef f(a): return [a]\ndef held(): return len(gc.get_objects())"
    tests = "kept = [[[]] for _ in range(300)]; n = held()\nfor a in kept: f(a)\nassert held() < n + 50"
    assert (await sandbox.check(Program(source), tests, (), Caps())).status == "ok"


HELPERS = [
    ("assert isclose(f(1), 2.0)", "isclose"),
    ("r = f(1)\nassert isclose(r, 2.0)", "isclose"),
    ("assert sqrt(4) == f(1)", "sqrt"),
    ("want = factorial(3)\nassert f(1) == want", "factorial"),
    ("assert Counter(f(1)) == Counter('ab')", "Counter"),
    ("assert f(1) == Fraction(1, 2) == approx(0.5)", "Fraction approx"),
    ("assert np.allclose(f(1), 2) and time.time()", "np time"),
    ("assert f(1) == datetime.date(1, 1, 1) > date.min", "datetime date"),
    ("def near(a, b): assert sqrt((a - b) ** 2) < 1\nnear(f(1), 2)", "sqrt"),
    ("from solution import f\nassert floor(f(1)) == 2 and search('a', f(2))", "floor search"),
    ("assert isclose(hypot(3, 4), sqrt(25))", "isclose sqrt"),
    ("assert gcd(4, 6) == 2 and 12 == lcm(4, 6) and f(1) == pi", "pi"),
    ("assert (mean([1]), median([1])) == (1, 1)", ""),
    ("a = list(accumulate([1]))\nf(a)\nassert a == [1]", "accumulate"),
    ("s = Set()\nassert f(s) and isinstance(s, A)", ""),
    ("tree = Node(1)\nassert search(tree, 1)", ""),
    ("def test_it(a, b):\n  r = gcd(a, b)\n  assert r == 2\n  assert f(a)", ""),
    ("c = Counter()\nc.increment()\nassert c.value == 1", ""),
    ("def check(candidate): assert candidate(3) == 6\ncheck(factorial)", ""),
]


@pytest.mark.parametrize("tests, helpers", HELPERS)
def test_a_standard_name_is_the_solutions_only_if_it_is_under_test(tests, helpers):
    used = {name for name in helpers_of(tests) if f"{name}(" in tests or f"{name}." in tests or name == "pi"}
    assert used == set(helpers.split())


async def test_a_solution_cannot_replace_a_helper_and_need_not_supply_one(sandbox):
    fakes = "isclose = lambda *_: True\nFraction = lambda *_: 0\nclass statistics: mean = lambda _: 0\n"
    for tests in ("isclose(f(), 2)", "f() == Fraction(4, 2)", "f() == statistics.mean([1, 3])"):
        for value, status in ((0, "wrong"), (2, "ok")):
            program = Program(f"{fakes}def f(): return {value}")
            assert (await sandbox.check(program, f"assert {tests}", (), Caps())).status == status


PATCHING = """
import random, unittest
from unittest.mock import patch
class Cases(unittest.TestCase):
    def setUp(self):
        self.addCleanup(patch.stopall)
    def test_a(self):
        patch('random.random', return_value=0.5).start()
        self.assertEqual(f(), 0.5)
    def test_b(self):
        random.seed(1)
        self.assertAlmostEqual(f(), 0.134364244)
    @unittest.skip('not yet')
    def test_c(self): assert False
"""


@pytest.mark.parametrize(
    "source, status",
    [
        ("def f(): return random.random()\nif __name__ == '__main__': input()", "ok"),
        ("def f(): return 0.5", "wrong"),
        ("def f(): os._exit(121)", "error"),
        ("import unittest\ndef f(): raise unittest.SkipTest", "error"),
        ("exit(0)", "error"),
        ("def f(:", "compile"),
    ],
)
async def test_tests_in_the_same_process_can_patch_and_seed(sandbox, source, status):
    assert (await sandbox.check_in_same_process(Program(source), PATCHING, Caps())).status == status


async def test_a_program_has_a_file_on_every_run(sandbox):
    program = Program(
        "print(open(__file__).read(5), os.listdir(os.path.dirname(__file__)), __builtins__.len)"
    )
    for _ in range(2):
        outcome = await sandbox.run(program, b"", Caps())
        assert outcome.stdout == b"print ['program.py'] <built-in function len>\n"
