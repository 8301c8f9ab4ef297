"""Shortens a huge observation before it is tokenised, to a start that is still over the limit.

The limits then treat it as they would have treated the whole, which could take a minute and a gigabyte.
"""

from collections.abc import Iterable
from itertools import accumulate

from msgspec.structs import replace

from rollgym.core.records import Markup, Observation, Spans
from rollgym.policies.tokenizer import Tokenizer

#: Text of up to this many characters is always tokenised whole.
WHOLE_CHARACTERS = 1 << 17
_CHARACTERS_A_TOKEN = 8
# So that the tokens which are kept lie well before the cut, where it cannot have changed them.
_SPARE_TOKENS = 256
# Enough for a closing tag, which a cut observation keeps.
_TAIL_CHARACTERS = 64


def is_oversize(observation: Observation) -> bool:
    texts = [message.content for message in observation.messages] or map(_text, observation.spans)
    return sum(map(len, texts)) > WHOLE_CHARACTERS


def is_far_over(texts: Iterable[str], tokens: int, tokenizer: Tokenizer) -> bool:
    """Whether huge texts surely hold more than `tokens`. It tokenises no more of them than that takes."""
    text, step = "\n".join(texts), WHOLE_CHARACTERS // 4
    if len(text) <= max(WHOLE_CHARACTERS, _CHARACTERS_A_TOKEN * tokens):
        return False
    # A piece may have a few tokens more than it has within the whole.
    counts = (len(tokenizer.encode_text(text[at : at + step])) - 4 for at in range(0, len(text), step))
    return any(count > tokens + _SPARE_TOKENS for count in accumulate(counts))


def shorten(observation: Observation, tokens: int, tokenizer: Tokenizer) -> tuple[Observation, int]:
    """The observation with well over `tokens` tokens left, and an estimate of how many were dropped."""
    if not observation.messages:
        spans, dropped = _shorten_spans(observation.spans, tokens, tokenizer)
        return replace(observation, content=spans), dropped
    messages, total = [], 0
    for message in observation.messages:
        spans, dropped = _shorten_spans((message.content,), tokens, tokenizer)
        messages.append(replace(message, content="".join(map(_text, spans))) if dropped else message)
        total += dropped
    return replace(observation, content=tuple(messages)), total


def _shorten_spans(spans: Spans, tokens: int, tokenizer: Tokenizer) -> tuple[Spans, int]:
    length = sum(len(_text(span)) for span in spans)
    characters = max(WHOLE_CHARACTERS // 2, _CHARACTERS_A_TOKEN * (tokens + _SPARE_TOKENS))
    while 2 * characters < length:
        head = _head(spans, characters)
        count = len(tokenizer.encode((_text(span), isinstance(span, Markup)) for span in head))
        if count > tokens + _SPARE_TOKENS:
            last = spans[-1]
            tail = last if isinstance(last, Markup) else last[-_TAIL_CHARACTERS:]
            return (*head, tail), round(count * (length - characters) / characters)
        characters *= 2
    return spans, 0


def _head(spans: Spans, characters: int) -> Spans:
    kept: list[str | Markup] = []
    for span in spans:
        if len(_text(span)) >= characters:
            return (*kept, Markup(span.text[:characters]) if isinstance(span, Markup) else span[:characters])
        kept.append(span)
        characters -= len(_text(span))
    return tuple(kept)


def _text(span: str | Markup) -> str:
    return span if isinstance(span, str) else span.text
