"""The code blocks of the page on writing an environment."""

import re
import sys

from tests.support import ROOT

GUESS, SPELLING, TERSE, _, UNIT_TEST = re.findall(
    r"```python\n(.*?)```", (ROOT / "docs/environments.md").read_text("utf-8"), re.DOTALL
)


def names_of(code):
    exec(code, names := {"__name__": __name__})
    return names


def test_the_guessing_game_passes_its_unit_test(tmp_path, monkeypatch):
    (tmp_path / "guess.py").write_text(GUESS)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        names_of(UNIT_TEST)["test_guess"]()
    finally:
        sys.modules.pop("guess", None)


def test_the_environment_with_options_reads_its_resource(tmp_path):
    (words := tmp_path / "words.txt").write_text("quay quince\n")
    with names_of(SPELLING)["Spelling"](tasks=[{"question": "qu"}], words=words) as env:
        for word, reward in (("quince", 1), ("quaz", 0)):
            env.reset()
            assert env.step(word)[1] == reward


def test_the_subclass_of_math_charges_for_its_tool():
    with names_of(TERSE)["TerseMath"](tasks=[{"question": "How many divisors has 6?", "answer": "4"}]) as env:
        assert "Be brief." in env.reset()[0]
        assert re.search(r"1, ?2, ?3, ?6", env.step('<divisors>{"number": 6}</divisors>')[0])
        assert env.step("\\boxed{4}")[1] == 0.9
