from contextlib import ExitStack

import pytest

from tests.support.chat import FakeChat
from tests.support.serving import serve


@pytest.fixture
def chat():
    """Starts stand-ins for a chat API, which last as long as the test."""
    with ExitStack() as stack:
        yield lambda *arguments, **more: stack.enter_context(serve(FakeChat(*arguments, **more)))
