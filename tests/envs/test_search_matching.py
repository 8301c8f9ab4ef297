"""Pairs of a gold and a short answer. The cases are model-written."""
# ruff: noqa: RUF001

import pytest

from rollgym.envs.search_r1.matching import canonical, matches

# A gold, the answers that are right for it, and those that are wrong.
CASES = [
    ("2.5", ["2.50", "2.5.", "２．５", "$2.5"], ["25", "2 5", "2,5", "2-5", "-2.5", ".25"]),
    ("0.5", [".5", "0.50"], ["5", "05"]),
    ("8", ["8.0", "08", "eight", "(8)", "+8"], ["80", "0.8", "8+", "-8", "008"]),
    ("21", ["twenty-one"], ["twenty", "2 1"]),
    ("-40", ["−40", "–40", "-40.0"], ["40", "+40"]),
    ("-$5", ["-5"], ["$5"]),
    ("1,000", ["1000", "one thousand"], ["1.000", "100"]),
    ("1,00,000", ["100000"], ["10000"]),
    ("6.25 million", ["6,250,000", "6.250 million"], ["62.5 million", "6.25 billion", "6.25"]),
    ("3-1", ["3–1", "3 - 1", "3 -- 1"], ["31", "3.1", "1-3", "3/1"]),
    ("1/2", ["½"], ["12", "1.2", "1:2"]),
    ("2 1/2", ["2½"], ["21/2"]),
    ("10:30", ["10:30."], ["1030", "10.30"]),
    ("10^3", ["10³"], ["103"]),
    ("Python 3.10", ["python 3.10"], ["Python 3.1", "Python 310"]),
    ("1.2.3", ["1.2.3."], ["12.3", "1.23"]),
    ("May 5, 1990", ["May 05 1990", "may 5,1990"], ["May 51990"]),
    (
        "14 March 1987",
        ["March 14, 1987", "14th of March, 1987", "(14 March 1987)"],
        ["March 15, 1987", "March 1987"],
    ),
    ("$5", ["5", "$ 5"], ["£5", "5%"]),
    ("50%", ["50 percent", "50 %"], ["$50", "5.0%"]),
    ("C++", ["c++", "C++.", "Ｃ＋＋"], ["C#", "C", "C+"]),
    ("F#", ["F♯"], ["F", "F♭"]),
    ("O-", ["O−", "o-."], ["O", "O+"]),
    ("A+", ["a+"], ["A", "A-", "+"]),
    ("A*", ["a*"], ["A"]),
    (".NET", [".net"], ["net"]),
    ("Ke$ha", ["ke$ha"], ["Keha"]),
    ("AT&T", ["AT & T", "AT and T"], ["at"]),
    ("M*A*S*H", ["MASH"], ["MAS"]),
    ("Vitamin A", ["vitamin a", "Vitamin-A"], ["vitamin", "the vitamin"]),
    ("Hepatitis A virus", ["the hepatitis A virus"], ["hepatitis virus"]),
    ("A minor", ["a minor", "A-minor"], ["minor"]),
    ("A", ["A.", "(A)", "a", "**A**", "Option A"], ["B", "the", "an", "", "A or B"]),
    ("a lighthouse", ["lighthouse", "The lighthouse"], ["a"]),
    ("The The", ["the the"], ["the", "", "the an the"]),
    ("Baker's Dozen", ["Baker’s Dozen", "Bakers Dozen", "«Baker's Dozen»"], ["Baker Dozen"]),
    ("Beyoncé", ["Beyonce", "Beyonce\u0301", "BEYONCÉ"], ["Beyonc"]),
    ("Łódź", ["Lodz"], ["odz"]),
    ("Straße", ["Strasse"], ["Strase"]),
    ("边城", ["《边城》", "边城。", "边 城"], ["城边"]),
    ("ガス", ["ｶﾞｽ", "「ガス」"], ["カス"]),
    ("काम", ["काम।"], ["कम"]),
    ("sea level rise", ["sea-level rise", "sea‑level\u00a0rise"], ["sea level"]),
    ("Spider-Man", ["Spiderman", "spider man"], ["Spider"]),
    ("COVID-19", ["covid 19", "COVID19"], ["COVID-1.9"]),
    ("J. K. Rowling", ["JK Rowling", "J.K. Rowling"], ["K. J. Rowling"]),
    ("nowhere", ["Nowhere!"], ["now here"]),
    ("---", ["---"], ["", "?"]),
    (
        "Tagus",
        ["\\boxed{Tagus}", "$\\boxed{\\text{Tagus}}$", "The final answer is \\[ \\boxed{Tagus} \\]"],
        ["\\boxed{Ebro} \\boxed{Tagus}", "Ebro or \\boxed{Tagus}", "\\boxed{Tagus} or Ebro", "\\boxed{}"],
    ),
]


@pytest.mark.parametrize(("gold", "right", "wrong"), CASES, ids=[ascii(case[0]) for case in CASES])
def test_an_answer_matches_only_what_says_the_same(gold, right, wrong):
    assert [answer for answer in right + wrong if matches(answer, gold)] == right
    assert canonical(gold) not in map(canonical, wrong)
