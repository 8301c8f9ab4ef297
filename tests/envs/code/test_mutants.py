import ast

import pytest

from rollgym.data.rows import read_rows
from rollgym.envs.code.probes import mutants
from tests.support import shared

CLAMP = "def f(x):\n    é = 'é'; y = x + 1  # kept\n    return y if y < 9 else max(y, 2)\n"


def test_each_mutant_changes_one_place_and_says_which():
    found = mutants(CLAMP, limit=99)
    assert found["line 3, column 17: `y < 9` becomes `y <= 9`"] == CLAMP.replace("y < 9", "(y <= 9)")
    assert CLAMP.replace("x + 1", "(x - 1)") in found.values()
    assert len(set(found.values())) == 6


def test_the_choice_is_bounded_and_seeded():
    source = "x = [" + "1 + 2, " * 500 + "]"
    assert len(mutants(source)) == 8
    assert mutants(source) == mutants(source) != mutants(source, seed=1)


def test_the_body_of_a_function_stays_a_body():
    assert mutants("    return a + b\n") == {
        "line 1, column 12: `a + b` becomes `a - b`": "    return (a - b)\n"
    }


@pytest.mark.parametrize("source", ["", "print 1 + 1", "x = 1\n" * 20_000, "\0", "'\ud800'"], ids=len)
def test_what_cannot_be_mutated_has_no_mutants(source):
    assert mutants(source) == {}


def test_mutants_of_real_solutions_are_python_and_differ_from_them():
    sources = [row.fields["code"] for row in read_rows(shared("data/code/mbpp.jsonl.gz"))][::10]
    pairs = [(source, mutant) for source in sources for mutant in mutants(source).values()]
    assert len(pairs) > 3 * len(sources)
    assert all(ast.dump(ast.parse(source)) != ast.dump(ast.parse(mutant)) for source, mutant in pairs)
