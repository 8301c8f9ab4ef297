"""Chooses and opens a container engine."""

import shutil
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from importlib.util import find_spec
from typing import Any

from rollgym.core.options import suggestion
from rollgym.errors import InputError, require_extra
from rollgym.plugins import load
from rollgym.sandboxes.container import ContainerEngine
from rollgym.sandboxes.local import PROGRAMS, LocalEngine


@asynccontextmanager
async def open_engine(
    name: str | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    build_args: Sequence[str] = (),
    max_containers: int | None = None,
) -> AsyncIterator[ContainerEngine]:
    """`name` is podman, docker, a Harbor provider or `file.py:Class`. None takes the first two in turn."""
    problems = []
    for candidate in [name] if name else filter(shutil.which, PROGRAMS):
        engine = _engine(candidate, options or {}, build_args, max_containers)
        try:
            await engine.open()
            break
        except InputError as error:
            problems.append(str(error))
    else:
        raise InputError(*problems or ["containers need podman or Docker, and neither is on the PATH"])
    try:
        yield engine
    finally:
        await engine.aclose()


def _engine(
    name: str, options: Mapping[str, Any], build_args: Sequence[str], most: int | None
) -> ContainerEngine:
    if name in PROGRAMS:
        if options:
            raise InputError(f"{name} takes no `engine_options`")
        return LocalEngine(name, build_args, most)
    if build_args:
        raise InputError(f"`build_args` are for podman and docker, not for {name}")
    kind = load(name, "class") if ":" in name else None
    if isinstance(kind, type) and issubclass(kind, ContainerEngine):
        if most:
            raise InputError(f"`max_containers` does not apply to {name}, whose `room_for` decides")
        return kind(**options)
    if kind is not None and not hasattr(kind, "preflight"):
        raise InputError(f"{name} is neither a rollgym.ContainerEngine nor a Harbor provider")
    purpose = (
        f"the engine {name!r} is neither podman nor docker.{suggestion(name, PROGRAMS)} A Harbor provider"
    )
    if sys.version_info < (3, 12) and not find_spec("harbor"):
        raise InputError(f"{purpose} needs Python 3.12 or later, with the `harbor` extra")
    require_extra("harbor", "harbor", purpose)
    from rollgym.sandboxes.harbor import HarborEngine, Provider

    return HarborEngine(Provider.of(kind) if kind else Provider.named(name), options, most)
