"""Finds tags in text, in time linear in its length."""

from collections.abc import Iterable


def stop_end(text: str, stops: Iterable[str]) -> int | None:
    """Where the first stop tag to be completed ends."""
    return min((at + len(stop) for stop in stops if (at := text.find(stop)) >= 0), default=None)


def closing_body(text: str, name: str) -> str | None:
    """The stripped body of the `<name>…</name>` pair that ends the text."""
    before = text.removesuffix(f"</{name}>")
    _, opened, body = before.rpartition(f"<{name}>")
    return body.strip() if opened and len(before) < len(text) else None


def opens_thought(context: str) -> bool:
    """Whether what follows this text starts inside a thought."""
    return context[-32:].rstrip().endswith("<think>")


def skip_block(text: str, name: str) -> str:
    """Drop the `<name>` block that the text starts with, if it starts with one.

    A block may quote its own closing tag, so it runs to the last one before the next block opens.
    """
    opening, closing = f"<{name}>", f"</{name}>"
    if not text.lstrip().startswith(opening):
        return text
    first_end = text.find(closing)
    if first_end < 0:
        return ""
    following = text.find(opening, first_end)
    return text[text.rfind(closing, 0, following if following >= 0 else None) + len(closing) :]
