import pytest

from rollgym import InputError, ToolError, tool
from rollgym.tools.arguments import UncheckedArguments


def taking(argument, **more):
    return tool(
        lambda a=None: a, name="t", parameters={"type": "object", "properties": {"a": argument}, **more}
    )


def test_other_names_for_types_become_json_schemas_own():
    given = {
        "type": "dict",
        "properties": {
            "type": {"type": "tuple", "items": {"type": "float"}, "default": {"type": "float"}},
            "map": {"type": "HashMap", "additionalProperties": {"type": ["String", "long"]}},
            "free": {"type": "any"},
        },
    }
    made = tool(lambda **got: got, name="t", parameters=given)
    assert made.schema == {
        "type": "object",
        "properties": {
            "type": {"type": "array", "items": {"type": "number"}, "default": {"type": "float"}},
            "map": {"type": "object", "additionalProperties": {"type": ["string", "integer"]}},
            "free": {},
        },
    }
    assert given["type"] == "dict" and made.bind({"type": [1.5], "free": [0]})() == {
        "type": [1.5],
        "free": [0],
    }
    with pytest.raises(ToolError, match="not of type 'number'"):
        made.bind({"type": ["1.5"]})


@pytest.mark.parametrize("name", ["flaot", ["string", "flaot"], None])
def test_an_unknown_type_is_refused_at_any_depth(name):
    with pytest.raises(InputError, match=r"tool t: .*unknown type ('flaot'|None); use one of string"):
        taking({"type": "array", "items": {"anyOf": [{"type": name}]}})


def test_a_servers_schema_is_read_alike():
    assert UncheckedArguments({"type": "dict"}, "t").schema == {"type": "object"}
    with pytest.raises(InputError, match="unknown type 'dikt'"):
        UncheckedArguments({"type": "dikt"}, "t")


def test_null_is_taken_only_where_it_is_the_default_or_the_argument_is_nullable():
    def annotated(a: str = None):  # noqa: RUF013
        return a

    nullable = taking({"type": "string", "enum": ["x"], "nullable": True})
    for made in (nullable, taking({"type": "string", "default": None}), tool(annotated)):
        assert made.bind({"a": None})() is None
    for made in (taking({"type": "string"}), tool(lambda a="x": a, name="t")):
        with pytest.raises(ToolError):
            made.bind({"a": None})


def test_a_tag_holds_json_if_the_root_may_name_more_arguments():
    assert taking({"type": "string"}, additionalProperties=False).text_argument == "a"
    assert taking({"type": "string"}, additionalProperties={"type": "integer"}).text_argument is None


def test_references_that_multiply_or_go_round_are_refused():
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(20)} | {"20": {}}
    with pytest.raises(InputError, match="over 10,000 parts"):
        taking({"items": {"$ref": "#/$defs/0"}}, **{"$defs": doubling})
    with pytest.raises(InputError, match="leads back to itself"):
        taking({"anyOf": [{"$ref": "#/properties/a"}]})
    holding_itself = {"type": "array"}
    holding_itself["items"] = holding_itself
    with pytest.raises(InputError, match="over 64 levels"):
        taking(holding_itself)
