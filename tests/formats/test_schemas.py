"""Arguments get their schema's types, and the model sees that schema."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

import pytest
from msgspec import Meta

from rollgym import Engine, InputError, Message, Task, ToolEnv, make_env, tool
from rollgym.envs.episode.written import grade_response
from rollgym.formats.chat_format import ChatFormat
from rollgym.formats.logs import log_format
from rollgym.formats.template import ChatTemplate, ToolDescription
from rollgym.policies.tokenizer import Tokenizer
from tests.support import agents
from tests.support.replay import Replay, play
from tests.support.vocabularies import for_template, trl_templates

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
ASKED = [Message("user", "Hi.")]
TASK = Task(id="1", prompt="Go.")


@cache
def format_of(name):
    return ChatFormat(Tokenizer(for_template((trl_templates() / f"{name}.jinja").read_text())), (), "auto")


def read(schema, **written):
    chat = format_of("qwen3_5_think").offering([ToolDescription("t", "", schema)])
    [call] = chat.parse(agents.call("t", xml=True, **written)).calls
    return call.arguments


def one(argument, **more):
    return {"type": "object", "properties": {"a": argument, "b": WHOLE}, **more}


WAYS = {
    "type": lambda kind: one(kind),
    "allOf": lambda kind: one({"allOf": [{"description": "A."}, kind]}),
    "narrowed": lambda kind: one({"allOf": [{"type": ["string", "number", "boolean", "object"]}, kind]}),
    "definitions": lambda kind: one({"$ref": "#/definitions/a~1b"}, definitions={"a/b": kind}),
    "sibling": lambda kind: {"properties": {"a": {"$ref": "#/properties/b"}, "b": kind}},
    "anchor": lambda kind: one({"$ref": "#k"}, **{"$defs": {"x": {"$anchor": "k", **kind}}}),
    "inner id": lambda kind: one({"$id": "urn:a", "$ref": "#/$defs/x", "$defs": {"x": kind}}),
    "root ref": lambda kind: {"$ref": "#/$defs/x", "$defs": {"x": one(kind)}},
    "root allOf": lambda kind: {"allOf": [one({}), one(kind)]},
    "root anyOf": lambda kind: {"anyOf": [{"properties": {"b": WHOLE}}, one(kind)]},
    "additional": lambda kind: {"type": "object", "additionalProperties": kind},
    "pattern": lambda kind: {"patternProperties": {"^a": kind}, "additionalProperties": {"type": "array"}},
    "dependent": lambda kind: {"dependentSchemas": {"a": one(kind)}},
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_bare_value_has_its_type_however_the_schema_says_so(way):
    for text in ("4410", "true", "null", "[1]", "007", "1.10"):
        assert read(way(TEXT), a=text) == {"a": text}
    for kind, text in {"float": "1.5", "integer": "7", "boolean": "true", "dict": '{"k": "1"}'}.items():
        assert json.dumps(read(way({"type": kind}), a=text)["a"]) == text
        assert read(way({"type": kind}), a="[1]") == {"a": "[1]"}


@pytest.mark.parametrize(
    "argument, text, value",
    [
        ({"const": "4410"}, "4410", "4410"),
        ({"anyOf": [{"not": {}}, TEXT]}, "4410", "4410"),
        ({"const": 4410}, "4410", 4410),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"pattern": "^[0-9]+$"}, "4410", "4410"),
        ({"type": ["integer", "string"]}, "1.10", "1.10"),
        ({"type": ["integer", "string"]}, "1", 1),
        (WHOLE, "2.0", 2),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": "string", "default": None}, "null", None),
        ({"type": "any"}, "[1]", [1]),
        ({"type": "any"}, "NaN", "NaN"),
    ],
)
def test_what_a_bare_value_stands_for(argument, text, value):
    assert repr(read(one(argument), a=text)["a"]) == repr(value)


def when(kind):
    return {"properties": {"kind": {"const": kind}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"oneOf": [{"allOf": [when("zip"), one(TEXT)]}, {"allOf": [when("count"), one(WHOLE)]}]},
        {"if": when("zip"), "then": one(TEXT), "else": one(WHOLE)},
        {"allOf": [{"if": when("count"), "then": one(WHOLE)}, {"if": when("zip"), "then": one(TEXT)}]},
    ],
)
def test_a_type_may_depend_on_another_argument(schema):
    assert [read(schema, a="4410", kind=kind)["a"] for kind in ("zip", "count")] == ["4410", 4410]


@dataclass
class Address:
    street: Annotated[str, Meta(description="With its number.")]
    type: Literal["house", "barge"]
    floor: Literal[31, 47] | None = None


@dataclass
class Folder:
    label: str
    inside: list["Folder"]


@tool
def send(
    to: Address,
    copies: list[Address],
    sizes: list[int] | None,
    filed: Folder,
    weights: dict[str, bool],
    speed: Literal["slow", "rapid"] | None = None,
):
    """Sends it."""


def prompt(name, *tools):
    return format_of(name).offering(tools).prompt(ASKED)


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "gemma4_v2", "nemotron_3_nano", "qwen3_5_think"])
def test_the_prompt_shows_nested_fields_values_and_descriptions(name):
    shown = prompt(name, send).lower()
    for word in ("street", "with its number.", "barge", "47", "label", "inside", "boolean", "rapid"):
        assert word in shown
    assert ": any" not in shown and 'type:<|"|><|"|>' not in shown


def test_a_template_that_picks_keywords_writes_the_types_in_its_own_way():
    assert "sizes: number[] | null" in prompt("gptoss", send) and "copies: object[]" in prompt("gptoss", send)
    assert 'sizes:{items:{type:"INTEGER"},nullable:true,type:"ARRAY"}' in prompt("gemma4", send).replace(
        '<|"|>', '"'
    )


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v2"])
def test_arguments_that_only_the_root_or_a_keywords_name_would_hide_are_shown(name):
    forms = [{"properties": {"zip": TEXT}}, {"properties": {"type": {"enum": ["barge"]}}}]
    schema = {"anyOf": forms, "patternProperties": {"^note_": TEXT}}
    assert all(word in prompt(name, ToolDescription("t", "", schema)) for word in ("zip", "barge", "^note_"))


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_5_think"])
def test_a_schema_that_the_template_shows_already_reaches_it_as_it_is(name):
    properties = {
        "city": {"description": "Where.", "type": "string", "enum": ["a", "b"], "default": "a"},
        "days": {"type": "integer", "minimum": 1},
        "tags": {"type": "array", "items": TEXT},
        "point": {"type": "object", "properties": {"x": WHOLE}, "required": ["x"]},
        "extra": {"type": "object"},
    }
    simple = ToolDescription("t", "Does.", {"type": "object", "properties": properties, "required": ["city"]})
    tools = [simple, send] if name == "qwen3_5_think" else [simple]
    assert prompt(name, *tools) == ChatTemplate(format_of(name).tokenizer, tools, {}).render(ASKED)


def listing(each_tool):
    text = (trl_templates() / "qwen2_5.jinja").read_text().replace("tool | tojson", each_tool)
    return ChatFormat(Tokenizer(for_template(text)), [send], "auto")


def test_a_template_that_shows_no_arguments_gets_them_in_the_description_or_is_refused():
    assert "With its number." in listing("tool.function.name + tool.function.description").prompt(ASKED)
    with pytest.raises(InputError, match=r"tool send: .* shows neither its arguments nor its description"):
        listing("tool.function.name")


def test_a_schema_that_explodes_is_refused_only_where_it_must_be_written_out():
    levels = {
        str(n): {"properties": {side: {"$ref": f"#/$defs/{n + 1}"} for side in "lr"}} for n in range(40)
    }
    huge = ToolDescription("t", "", one({"$ref": "#/$defs/0"}, **{"$defs": levels | {"40": TEXT}}))
    assert "#/$defs/40" in prompt("qwen3_5_think", huge)
    with pytest.raises(InputError, match=r"tool t: its schema has over 10,000 parts"):
        prompt("gptoss", huge)


class Unlocking(ToolEnv):
    """Calling `think` brings a tool."""

    got = None

    @tool
    def think(self, thought: str) -> str:
        post = tool(self.keep, name="post", parameters=WAYS["definitions"](TEXT))
        self.tools = [*self.tools, post]
        return "noted"

    tools = (think,)

    def keep(self, a, b):
        self.got = a, b

    async def grade(self, answer):
        return self.got == ("4410", 4410)


async def test_a_tool_that_is_added_in_mid_episode_is_shown_and_typed_when_played_and_when_scored():
    tokenizer = format_of("qwen3_5_think").tokenizer
    calls = agents.call("think", xml=True, thought="<think>"), agents.call("post", xml=True, a=4410, b=4410)
    turns = [f"Hm.</think>{turn}" for turn in (*calls, "Done.")]
    episode, _ = await play(tokenizer, *turns, env=Unlocking, task=TASK, calls="auto")
    assert episode.reward == 1 and '"definitions": {"a/b": {"type": "string"}}' in episode.segments[1].text
    async with make_env(Unlocking).open(native_calls=True) as pool:
        written = log_format("auto", tokenizer, pool.toolbox.tools)
        assert (await grade_response(pool.new(), TASK, turns, log_format=written)).value == 1


async def test_an_agents_tools_are_typed_and_refused_alike():
    def declared(schema):
        return [{"type": "function", "function": {"name": "add", "parameters": schema}}]

    async def agent(endpoint):
        with pytest.raises(agents.Refused, match=r"400.*unknown type 'flaot'"):
            await agents.chat(endpoint, [agents.ASK], tools=declared(one({"type": "flaot"})))
        schema = {"type": "dict", "properties": {"a": {"allOf": [TEXT]}, "b": {"type": "float"}}}
        message = await agents.chat(endpoint, [agents.ASK], tools=declared(schema))
        return json.loads(message["tool_calls"][0]["function"]["arguments"]) == {"a": "4410", "b": 1.5}

    script = [agents.turn("Hm.", agents.call(xml=True, a=4410, b=1.5))]
    episode, policy = await agents.play(agent, script, "qwen3_5_think")
    assert episode.reward == 1 and '"b": {"type": "number"}' in policy.tokenizer.decode(episode.prompt_ids)


async def test_a_reference_that_leads_nowhere_is_refused_at_start_up():
    class Broken(Unlocking):
        tools = (tool(lambda a, b: a, name="t", parameters=one({"$ref": "#/$defs/gone"})),)

    with pytest.raises(InputError, match=r"must hold its \$ref '#/\$defs/gone'"):
        await Engine(Replay(), Broken, tokenizer=format_of("gptoss").tokenizer, calls="auto").__aenter__()
