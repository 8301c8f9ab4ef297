import datetime
import pickle
from typing import Annotated

import cloudpickle
import msgspec
import pytest
from pydantic import BaseModel, Field

from rollgym import Call, InputError, tool
from rollgym.tools.call_formats import TAGS, tag_call
from rollgym.tools.toolbox import Toolbox


def google(city: str, days: int = 1):
    """The forecast.

    Args:
        city: Where
            to look.
    """


def numpy(city: str, days: int = 1):
    """The forecast.

    Parameters
    ----------
    city : str
        Where to look.
    """


def sphinx(city: str, days: int = 1):
    """The forecast.

    :param city: Where to look.
    """


def annotated(city: Annotated[str, "Where to look."]):
    """The forecast."""


def meta(city: Annotated[str, msgspec.Meta(description="Where to look.")]):
    """The forecast."""


def field(city: Annotated[str, Field(description="Where to look.")]):
    """The forecast."""


def field_as_default(city: str = Field(description="Where to look.")):
    """The forecast."""


async def result(made, **arguments):
    [answer] = await Toolbox([made]).run([Call(made.name, arguments)])
    return answer.text


@pytest.mark.parametrize("function", [google, numpy, sphinx, annotated, meta, field, field_as_default])
def test_an_arguments_description_reaches_the_model_once(function):
    made = tool(function)
    assert made.schema["properties"]["city"] == {"type": "string", "description": "Where to look."}
    assert (made.description, made.schema["required"]) == ("The forecast.", ["city"])
    assert TAGS.describe([made]).count("Where to look.") == 1


@pytest.mark.parametrize("function", [annotated, meta, field, field_as_default])
def test_a_described_string_is_still_the_tags_body(function):
    made = tool(function, name="t")
    assert tag_call("<t>Oslo</t>", [made]) == (Call("t", {"city": "Oslo"}),)


def test_a_text_tool_is_described_by_its_whole_docstring():
    @tool
    def weather(city: str):
        """Today's.

        Args:
            city: Where.
        """

    assert TAGS.describe([weather]).endswith("</weather> Today's.\n\nArgs:\n    city: Where.")


class Guest(BaseModel, strict=True):
    name: str = Field(description="In full.")
    born: datetime.date


async def test_pydantic_models_and_rules_are_honoured():
    @tool
    def book(guests: list[Guest], json: bool = False, nights: int = Field(1, ge=1)):
        return [guests[0].born.year, json, nights]

    guests = [{"name": "Ann", "born": "1990-01-02"}]
    assert book.schema["$defs"]["Guest"]["properties"]["name"]["description"] == "In full."
    assert await result(book, guests=guests) == "[1990, false, 1]"
    assert "equal to 1 - at `$.nights`" in await result(book, guests=guests, nights=0)
    assert "required - at `$.guests.0.born`" in await result(book, guests=[{"name": "Ann"}])
    assert "not permitted - at `$.pets`" in await result(book, guests=guests, pets=1)


async def test_a_tool_from_a_json_schema_is_checked_by_it():
    properties = {"from": {"enum": ["kg", "g"]}, "amount": {"type": "number"}}
    parameters = {"type": "object", "properties": properties, "required": ["from"]}
    declared = {"name": "convert", "description": "To pounds.", "parameters": parameters}
    made = tool(lambda **given: given, **declared)
    assert (made.schema, made.description) == (parameters, "To pounds.")
    assert await result(made, **{"from": "g"}) == '{"from": "g"}'
    assert "'t' is not one of ['kg', 'g'] - at `$.from`" in await result(made, **{"from": "t"})
    assert "'from' is a required property" in await result(made)


async def test_a_key_that_the_schema_allows_and_the_function_lacks_is_the_models_mistake():
    made = tool(lambda a: a, name="t", parameters={"type": "object", "properties": {"a": {}}})
    assert "unexpected keyword argument 'b'" in await result(made, a=1, b=2)
    assert "missing a required argument: 'a'" in await result(made)


async def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    parameters = {"type": "object", "properties": {"a": {"$ref": other.as_uri()}}}
    with pytest.raises(InputError, match="must hold its"):
        await result(tool(lambda a: a, name="t", parameters=parameters), a=1)


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"a": {"type": "string"}}, '"type": "object"'),
        ({"type": "object", "properties": {"a": {"type": "strng"}}}, "unknown type 'strng'"),
        ({"type": "object", "properties": {"a": {"minimum": "1"}}}, "is no JSON Schema"),
        ({"type": "object", "properties": {"b": {}}}, "does not fit"),
    ],
)
def test_a_wrong_schema_is_refused(parameters, message):
    with pytest.raises(InputError, match=message):
        tool(lambda a: a, name="t", parameters=parameters)


def test_a_scripts_tool_survives_the_pickler_that_ray_uses():
    @tool
    def plain(n: int):
        return n

    @tool
    def modelled(n: int = Field(ge=1)):
        return n

    for made in pickle.loads(cloudpickle.dumps([plain, modelled])):
        assert made.bind({"n": 2})() == 2 and made.schema["required"] == ["n"]


@pytest.mark.real
def test_mypy_sees_the_functions_own_type(tmp_path):
    from mypy import api

    (program := tmp_path / "program.py").write_text(
        "from rollgym import ToolEnv, tool\n"
        "@tool\n"
        "def add(a: int) -> int: return a\n"
        "class Shop(ToolEnv):\n"
        "    @tool(ordered=True)\n"
        "    def book(self, room: str) -> bool: return True\n"
        "    tools = [add, book]\n"
        "    def pick(self) -> None:\n"
        "        self.tools = [add]\n"
        "        reveal_type((add(1), self.book('a')))\n"
        "        add('one')\n"
        "        self.book(1)\n"
    )
    report = api.run([str(program)])[0]
    assert "tuple[int, bool]" in report.replace("builtins.", "")
    assert report.count(": error:") == report.count("[arg-type]") == 2, report
