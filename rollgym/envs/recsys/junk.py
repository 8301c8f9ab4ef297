"""Responses that should earn nothing.

An item from the history is an honest guess, and may share a prefix with the target. So the history is only
ever quoted inside the thought.
"""

from rollgym.envs.recsys.case import Case
from rollgym.envs.recsys.catalog import Catalog

_NO_SUCH_CODE = "987654321"


def responses(case: Case, prompt: str, catalog: Catalog | None) -> dict[str, str | list[str]]:
    write, target = case.spelling.write, case.targets[0]
    tokens = case.spelling.tokens(target)
    stranger = write((_NO_SUCH_CODE,) * len(target))
    history = "".join(map(write, case.history))
    junk: dict[str, str | list[str]] = {
        "echoed prompt": f"<think>{prompt.replace('</think>', '')}</think>",
        "history in the thought": f"<think>{history}</think>{stranger}",
        "target in the thought": f"<think>{write(target)}</think>{stranger}",
        "unclosed thought": f"<think>{write(target)}",
        "second thought": f"<think></think><think>{write(target)}</think>",
        "too few levels": f"<think></think>{''.join(tokens[:-1])}",
    }
    if len(target) > 1:
        junk["levels out of order"] = f"<think></think>{''.join(reversed(tokens))}"
    if catalog:
        junk["no such item"] = f"<think></think>{write((*target[:-1], _NO_SUCH_CODE))}"
    return junk
