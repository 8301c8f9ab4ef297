"""The text that the model reads for an MCP tool's result."""

import json
from typing import Any

from mcp import types

from rollgym.tools.tool import Result


def result_of(result: types.CallToolResult) -> Result:
    texts = [_block_text(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _is_shown(structured, texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    text = "\n".join(texts)
    if result.is_error and not text.startswith("Error"):
        text = f"Error: {text}"
    return Result(text, ok=not result.is_error)


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{block.type} left out: it is not text]"


def _is_shown(value: Any, texts: list[str]) -> bool:
    """Servers wrap a plain value, as in {"result": 2}, and may give each item of a list its own text."""
    if any(_spells(text, value) for text in texts):
        return True
    if isinstance(value, list):
        return len(value) == len(texts) > 0 and all(map(_spells, texts, value))
    return isinstance(value, dict) and len(value) == 1 and _is_shown(next(iter(value.values())), texts)


def _spells(text: str, value: Any) -> bool:
    try:
        return bool(text == value or json.loads(text) == value)
    except (ValueError, RecursionError):
        return False
