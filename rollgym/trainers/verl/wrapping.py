"""Puts our code around one of verl's functions, where verl offers no hook."""

from collections.abc import Callable
from functools import wraps
from typing import Any

Wrapper = Callable[..., Any]


def around(owner: Any, name: str) -> Callable[[Wrapper], Wrapper]:
    """A decorator. Calls of `owner.name` then go to the decorated function, with the original put first."""

    def install(wrapper: Wrapper) -> Wrapper:
        original = getattr(owner, name)

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, wrapped)
        return wrapper

    return install
