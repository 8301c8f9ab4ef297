import datetime
import json
import sqlite3
from collections import deque
from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from types import SimpleNamespace

import numpy as np
import pydantic
import pytest
import sympy

from rollgym import Call, InputError, tool
from rollgym.tools.toolbox import Toolbox


class Sale(pydantic.BaseModel):
    item: str
    day: datetime.date


async def text_of(value):
    [result] = await Toolbox([tool(lambda: value, name="look")]).run([Call("look")])
    return result.text


@pytest.mark.parametrize(
    "value, wanted",
    [
        ([Sale(item="é", day="2020-01-02")], [{"item": "é", "day": "2020-01-02"}]),
        ({np.int64(3): [np.float32(0.1), np.float64(2), np.True_]}, {"3": [0.1, 2.0, True]}),
        (np.arange(2000).reshape(1, -1), [list(range(2000))]),
        (np.array([0.1], np.float32), [0.1]),
        (np.datetime64("2020-01-02", "ns"), "2020-01-02T00:00:00.000000000"),
        ([{"a": 1}.keys(), deque([1])], [["a"], [1]]),
        ([Decimal("1.10"), Fraction(1, 3), PurePosixPath("a/b")], ["1.10", "1/3", "a/b"]),
        (sympy.Symbol("x") + 1, "x + 1"),
        (OSError("<Connection object at 0x7f0000001000>"), "<Connection object at 0x7f0000001000>"),
    ],
)
async def test_a_result_is_json(value, wanted):
    assert await text_of(value) == json.dumps(wanted, ensure_ascii=False)


async def test_sqlite_rows_are_json_and_a_cursor_is_a_mistake():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert await text_of(db.execute("select 1 a, null b").fetchall()) == '[{"a": 1, "b": null}]'
        assert await text_of(db.execute("select 1 a, 2 a").fetchone()) == "[1, 2]"
        with pytest.raises(InputError, match="tool look returned an object of type Cursor"):
            await text_of(db.execute("select 1"))


@pytest.mark.parametrize("value", [(n for n in "a"), {"a": object()}, SimpleNamespace(a=object()), text_of])
async def test_a_memory_address_is_the_authors_mistake(value):
    with pytest.raises(InputError, match=r"tool look returned .*; return its data as text"):
        await text_of(value)
