"""Whatever a model writes, our parsers return a result. benchmarks/parsers.py times the same pieces."""

import json
from collections.abc import Callable
from typing import NamedTuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgym.core.records import Action
from rollgym.core.text import closing_body, drop_blocks, fenced, last_block, stop_end
from rollgym.core.thoughts import THINK_TAGS
from rollgym.core.transcript import Transcript
from rollgym.envs.code import compare
from rollgym.envs.code.suite import Case, Rules, Suite, public_cases
from rollgym.envs.math import answers, notation
from rollgym.envs.recsys import sids
from rollgym.envs.search_r1 import reward
from rollgym.envs.search_r1.reward import format_valid
from rollgym.formats.calls import MAX_CALLS, NAMED, read_calls
from rollgym.tools.call_formats import tag_call
from rollgym.tools.tool import tool


@tool
def look(query: str) -> str:
    return query


@tool
def add(a: int, b: int) -> int:
    return a + b


def check_tags(text: str) -> None:
    end = stop_end(text, ["</look>", "</result>"])
    assert end is None or text[:end].endswith(("</look>", "</result>"))
    assert "<look>" not in (closing_body(text, "look") or "")
    assert not THINK_TAGS.opens(text) or "<think>" in text
    kept = drop_blocks(text, "result")
    assert kept == text or ("<result>" in text and len(kept) < len(text))


def check_fences(text: str) -> None:
    assert len(last_block(text) or "") <= len(text)
    assert last_block(fenced(text)) == text.rstrip().replace("\r\n", "\n") + "\n"


def check_transcript(text: str) -> None:
    transcript = Transcript.of("q", text)
    assert all(step and step == step.strip() and "<think>" not in step for step in transcript.steps)
    assert transcript.response == transcript.response.strip()


def check_tag_calls(text: str) -> None:
    for name in ("look", "add"):
        [call] = tag_call(f"{text}</{name}>", [look, add])
        assert call.name == name and not (call.error and call.arguments)
    assert len(tag_call(text, [look, add])) == text.endswith(("</look>", "</add>"))


def check_calls(text: str) -> None:
    for syntax in NAMED.values():
        calls = read_calls(syntax, text, {})[0]
        assert len(calls) <= MAX_CALLS + 1
        for call in calls:
            assert json.dumps([call.name, call.arguments], ensure_ascii=False, allow_nan=False).encode()


def check_sids(text: str) -> None:
    if spelling := sids.sid_format_of(text):
        assert spelling.write(spelling.find(text)[0]) in text
    assert all(len(sid) == 3 for sid in sids.ONEREC.find(text))
    assert not sids.ONEREC.is_outrun_in(text) or "<s_d_" in text


def check_answers(text: str) -> None:
    answer = answers.last_answer(text, "####")
    assert answer is None or (answer and answer in text)
    assert not answers.balanced(text) or answers.balanced(f"{{{text} }}")


def check_notation(text: str) -> None:
    assert "$" not in notation.bare(text)
    assert notation.readable(text) is None or answers.balanced(text)


def check_reward(text: str) -> None:
    assert reward.exact_match(text, text)
    assert 0 <= reward.f1(text, "the lake") <= 1
    assert reward.mentions(text, [text]) == bool(reward.words(text))
    assert not format_valid([Action(text)]) or text.endswith("</answer>")


def check_compare(text: str) -> None:
    data = text.encode(errors="surrogatepass")
    assert compare.same_output(data + b"\n", data, ignore_case=True)
    assert not compare.same_output(data + b" x", b"0.5")
    assert not compare.same_output(b"x" + data, data)
    assert not compare.same_output(data + b"x", b"0.5")
    for expected in (b'["unwritten"]', b'[[0.25, {"a": "unwritten"}]]'):
        assert not compare.same_result(data, expected, wrapped=True, ignore_case=True)


SUITES = [
    Suite([Case(given, expected), Case(b"[90417]", b"52963")], Rules(kind=kind))
    for kind, given, expected in [("stdin", b"1", b"1"), ("call", b"[1]", b"1"), ("asserts", b"1", b"")]
]


def check_examples(text: str) -> None:
    for suite in SUITES:
        assert public_cases(suite, text) in ([], [suite.cases[0]])
    assert SUITES[1].cases[1] not in public_cases(SUITES[1], f"Input: {text}\nOutput: 1")


class Parser(NamedTuple):
    check: Callable[[str], None]
    #: What it looks for, whole and in part.
    pieces: list[str]


JSON = [*'{}[]",: \\1', '{"a":', '"\\ud800"', "NaN", "1e999"]
CALL = ['{"name":"look","arguments":', '{"name":"look"}', '"name"']
PARSERS = {
    "tags": Parser(check_tags, [*"<> a.", "</", "<look>", "</look>", "<result>", "</result>", "<think>"]),
    "fences": Parser(check_fences, [*"` \n\ra", "```", "```\n", "```python\n", "```!\n", "    ", "\r\n"]),
    "transcript": Parser(check_transcript, [*"< \na", "\n\n", "<think>", "</think>"]),
    "tag_calls": Parser(check_tag_calls, [*JSON, "<look>", "</look>", "<add>", "</add>"]),
    "calls": Parser(check_calls, [*JSON, *CALL, ";", "<tool_call>", "</tool_call>", "<|python_tag|>"]),
    "sids": Parser(check_sids, [*"<>1٣", "<a_", "<s_a_", "<a_1>", "<b_2>", "<s_a_1>", "<s_b_2><s_c_3>"]),
    "answers": Parser(check_answers, [*"{}\\$ \n1", "\\boxed", "\\boxed{", "<answer>", "</answer>", "####"]),
    "notation": Parser(
        check_notation,
        [*"{}1 ,.=~/$i", "**", "\\,", "\\cdot", "\\text", "\\text{", "\\text{m}", "\\text{ or }", " 000"],
    ),
    "reward": Parser(
        check_reward, [*" .<İ", "a", "the ", "lake", "<think>", "</think>", "<answer>", "</answer>"]
    ),
    "compare": Parser(check_compare, [*JSON, *".e-\nß", "0.5", "null"]),
    "examples": Parser(
        check_examples,
        [*"-*# \n:,=a1[", "Input", "Input:", "\nOutput: ", "Sample Input ", "```", "<|", "\nInput: 1\n"],
    ),
}


@pytest.mark.parametrize("name", PARSERS)
@settings(max_examples=120, derandomize=True, deadline=None)
@given(data=st.data())
def test_any_text_gives_a_sound_result(name, data):
    check, pieces = PARSERS[name]
    # Half of a surrogate pair can come from a JSON file or a server's reply.
    rare = st.characters() | st.just("\ud800")
    check("".join(data.draw(st.lists(st.sampled_from(pieces) | rare))))


@pytest.mark.parametrize("name", PARSERS)
def test_so_does_a_flood_of_any_piece(name):
    """Past Python's limits on recursion and on the digits of an integer."""
    check, pieces = PARSERS[name]
    openings = {"tag_calls": '<add>{"a":', "calls": "<tool_call>" + CALL[0], "examples": "Input: 1\nOutput: "}
    for piece in pieces:
        check(piece * 5000)
        check(openings.get(name, pieces[-1]) + piece * 5000)
