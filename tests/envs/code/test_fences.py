import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgym.core.text import fenced, last_block


@pytest.mark.parametrize(
    "text, body",
    [
        ("```python\na\n```\nor\n```\nb\n```\nDone.", "b\n"),
        ("```python\na\n```\n```python\ncut off", "a\n"),
        ("```py\r\na\r\nb\r\n```\r\n", "a\nb\n"),
        ("Here it is: ```python\na\n```", "a\n"),
        ("```python\n    return 1\n```", "    return 1\n"),
        ("1. Code:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b\n"),
        ("````python\ns = '''\n```\n'''\n````", "s = '''\n```\n'''\n"),
        ('```python\ndef f():\n    """\n    ```\n    """\n```', 'def f():\n    """\n    ```\n    """\n'),
        ("```python\nprint('```')\n```", "print('```')\n"),
        ("```python\nprint(1)```", "print(1)\n"),
        ("```python\na\n``` That is all", "a\n"),
        ("I will wrap it in ```\n```python\na\n```", "a\n"),
        ("Use ```x```\n```python\na\n```", "a\n"),
        ("```python\na", None),
        ("print(1)", None),
    ],
)
def test_the_last_closed_block_is_found(text, body):
    assert last_block(text) == body


@given(st.text("`a \n"))
def test_any_code_survives_being_fenced(code):
    assert last_block(fenced(code)) == code.rstrip() + "\n"


@pytest.mark.parametrize("piece", ["`", "```\n", "x```\n", " ", "```a"])
def test_a_degenerate_reply_takes_linear_time(piece):
    began = time.process_time()
    last_block("```python\n" + piece * 50_000)
    assert time.process_time() - began < 2
