"""How many tokens a server takes, from what it announces and from how it refuses."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# The scheduler takes prompts below the context length less 6, and stops a reply 2 short of it.
PROMPT_MARGIN, _TOTAL_MARGIN = 6, 2
#: If the server counts more than this beyond the ids that were sent, draft tokens do not explain it.
_MOST_DRAFT_TOKENS = 1024

_INPUT_LIMIT = re.compile(r"maximum allowed length \((\d+) tokens")
_CONTEXT = re.compile(r"context length (?:of |is |\()(\d+) tokens")
_COUNTED_INPUT = re.compile(r"The input \((\d+) tokens\)|(\d+) tokens from the input")
_PROMPT_TOO_LONG = re.compile(r"longer than the model's context length|exceeds the maximum allowed length")


class Window(NamedTuple):
    #: The most tokens that a prompt and its reply may hold together.
    total: int
    #: The most that a prompt may hold.
    prompt: int

    @classmethod
    def of_context(cls, context: int, draft_tokens: int = 0) -> "Window":
        return cls(context - max(_TOTAL_MARGIN, draft_tokens), context - PROMPT_MARGIN - 1)

    @classmethod
    def of_input_limit(cls, limit: int, draft_tokens: int = 0) -> "Window":
        return cls.of_context(limit + PROMPT_MARGIN, draft_tokens)

    def room(self, length: int) -> int:
        """How many tokens fit after a prompt of this length."""
        return max(0, self.total - length) if length <= self.prompt else 0

    def within(self, other: "Window | None") -> "Window":
        return self if other is None else Window(min(self.total, other.total), min(self.prompt, other.prompt))


def draft_tokens(info: Mapping[str, Any]) -> int:
    """The tokens that speculative decoding adds to each request's length, by the server's settings."""
    if not info.get("speculative_algorithm"):
        return 0
    tree = (info.get("speculative_eagle_topk") or 0) * (info.get("speculative_num_steps") or 0)
    return int(max(tree, info.get("speculative_num_draft_tokens") or 0))


def stated_window(refusal: str, sent: int) -> Window | None:
    """The window that the refusal of a prompt of `sent` ids states, if it states one that adds up."""
    counted = _COUNTED_INPUT.search(refusal)
    drafts = int(counted[1] or counted[2]) - sent if counted else 0
    if not 0 <= drafts <= _MOST_DRAFT_TOKENS:
        return None
    if limit := _INPUT_LIMIT.search(refusal):
        return Window.of_input_limit(int(limit[1]))
    if context := _CONTEXT.search(refusal):
        return Window.of_context(int(context[1]), drafts)
    return None


def blames_prompt(refusal: str) -> bool:
    """Whether a refusal says that the prompt alone is too long, and gives no figure to check that by."""
    return bool(_PROMPT_TOO_LONG.search(refusal)) and not re.search(r"\d tokens", refusal)
