import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgym import Call
from rollgym.formats.calls import MAX_CALLS, NAMED, read_calls

A, B = '{"name": "a", "arguments": {"x": 1}}', '{"name": "b", "parameters": {}}'
CALL_A, CALL_B = Call("a", {"x": 1}), Call("b")


def calls_in(style, text):
    return read_calls(NAMED[style], text, {})[0]


def wrap(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize(
    "style, text, calls",
    [
        ("hermes", f"Let me see. {wrap(A)}\n{wrap(B)}", (CALL_A, CALL_B)),
        ("hermes", wrap('{"name": "a", "arguments": "{\\"x\\": 1}"}'), (CALL_A,)),
        (
            "hermes",
            wrap('{"name": "a", "arguments": {"x": "</tool_call>\n"}}'),
            (Call("a", {"x": "</tool_call>\n"}),),
        ),
        ("hermes", "Just an answer.", ()),
        ("llama", A, (CALL_A,)),
        ("llama", f"<|python_tag|>{A}; {B}", (CALL_A, CALL_B)),
        ("llama", f"[{A}, {B}]", (CALL_A, CALL_B)),
        ("llama", '{"answer": 4}', ()),
        ("llama", "Just an answer.", ()),
    ],
)
def test_calls_are_parsed(style, text, calls):
    assert calls_in(style, text) == calls


@pytest.mark.parametrize(
    "style, text, error",
    [
        ("hermes", wrap("{'name': 'a'}"), "not valid JSON: Expecting property name"),
        ("hermes", f"<tool_call>{A}", "expected </tool_call>"),
        ("hermes", f"{A}</tool_call>", "has no <tool_call>"),
        ("hermes", wrap('{"arguments": {}}'), 'with "name"'),
        ("hermes", wrap('{"name": "a", "arguments": [1]}'), "must be a JSON object"),
        ("hermes", wrap('{"name": "a", "arguments": {"x": "\\ud800"}}'), "not valid JSON text"),
        ("hermes", wrap("[" * 100_000), "nested too deeply"),
        ("llama", '{"name": "a", "parameters": {', "not valid JSON"),
        ("llama", "<|python_tag|>print(1)", "not valid JSON"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_call_says_what_was_wrong(style, text, error):
    [call] = calls_in(style, text)
    assert error in call.error


def test_a_flood_of_calls_is_cut_off_and_the_model_is_told():
    *run, last = calls_in("hermes", wrap(A) * 1000)
    assert run == [CALL_A] * MAX_CALLS and "only the first 16" in last.error


@given(
    st.lists(
        st.sampled_from([A, B, *'{}[]";\\ 1', "<tool_call>", "</tool_call>", "<|python_tag|>", '"name"'])
    )
)
def test_any_text_gives_calls_that_can_be_stored(pieces):
    for style in ("hermes", "llama"):
        calls = calls_in(style, "".join(pieces))
        assert msgspec.json.decode(msgspec.json.encode(calls), type=tuple[Call, ...]) == calls
