"""Chooses the episodes that a page can browse, and lays out their tokens."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from rollgym.analysis.report.reading import EpisodeSummary
from rollgym.analysis.report.statistics import grouped
from rollgym.core.draws import draw
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import Record, decode

_MOST_TOKENS = 1_000_000
# A character is at most four bytes, and so at most four tokens.
_LONGEST_CHARACTER = 4


def choose(
    episodes: Sequence[EpisodeSummary], wanted: Iterable[EpisodeSummary], most: int
) -> list[EpisodeSummary]:
    """Choose about `most` episodes, in whole groups.

    First come the groups of the `wanted` episodes and one for each status and source, then a seeded draw.
    """
    groups = grouped(episodes, lambda episode: episode.group_key)
    kinds = {(episode.status, episode.source, episode.split): episode for episode in episodes}
    needed = dict.fromkeys(episode.group_key for episode in (*wanted, *kinds.values()))
    drawn = draw(groups.keys() - needed, len(groups))
    chosen: list[EpisodeSummary] = []
    tokens = 0.0
    for key in (*needed, *drawn):
        if key not in needed and (len(chosen) >= most or tokens >= _MOST_TOKENS):
            break
        chosen += groups[key]
        tokens += sum(map(_response_tokens, groups[key]))
    return sorted(chosen, key=_display_order)


def _response_tokens(episode: EpisodeSummary) -> float:
    return episode.usage.get("sampled_tokens", 0) + episode.usage.get("observation_tokens", 0)


def _display_order(episode: EpisodeSummary) -> tuple[str, int, str, int, str, int]:
    task_id = episode.task_id  # shorter ones first, so that task 9 comes before task 10
    return episode.split or "", episode.step or 0, episode.source, len(task_id), task_id, episode.sample


class Layout:
    """Splits episodes into the pieces of text that the page shows.

    A piece is a token, or without a tokenizer a whole segment.
    """

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._decode = cache(tokenizer.decode) if tokenizer else None

    def of(self, episode: EpisodeSummary) -> tuple[str, list[dict[str, Any]]]:
        """The prompt's text, and the segments."""
        with episode.file.open("rb") as file:
            file.seek(episode.offset)
            line = file.readline()
        if episode.file.stem.isdecimal():  # a dump of verl's, which has only text
            row = json.loads(line)
            return row["input"], [{"origin": "text", "pieces": [str(row["output"])]}]
        record = decode(line)
        plain = "\n\n".join(f"[{message.role}]\n{message.content}" for message in record.messages)
        prompt = self._decode(tuple(record.prompt_ids)) if self._decode else plain
        return prompt, list(self._segments(record))

    def _segments(self, record: Record) -> Iterator[dict[str, Any]]:
        # An observation closes a turn, so a turn's reward is shown on the segment before one, or on the last.
        rewards = iter(record.turn_rewards if any(record.turn_rewards) else ())
        for segment, following in zip_longest(record.segments, record.segments[1:]):
            ends_turn = following is None or following.origin == "env"
            ids, span = record.response_ids[segment.start : segment.end], slice(segment.start, segment.end)
            sampled = segment.origin == "policy"
            logprobs = (segment.masked_logprobs or record.logprobs[span]) if sampled else ()
            masked = sampled and bool(ids) and not any(record.loss_mask[span])
            # A chat API's turn has no ids, and its calls stand apart from its text.
            counted = segment.usage.completion_tokens if segment.usage else None
            calls = [
                f"\n{call.name}({call.error or json.dumps(call.arguments)})" for call in segment.tool_calls
            ]
            yield {
                "origin": "masked" if masked else segment.origin,
                "seconds": segment.seconds,
                "finish": segment.finish,
                "reward": next(rewards, None) if sampled and ends_turn else None,
                "cut": segment.cut,
                "tokens": counted if record.is_text else len(ids),
                "pieces": list(self._pieces(ids)) if self._decode else [segment.text, *calls],
                "ids": ids if self._decode else None,
                "logprobs": [round(logprob, 3) for logprob in logprobs],
                "ranked": segment.ranked,
            }

    def _pieces(self, ids: list[int]) -> Iterator[str]:
        """Each token's text. A character that takes several tokens is shown on the last."""
        assert self._decode
        start = 0
        for end in range(1, len(ids) + 1):
            text = self._decode(tuple(ids[start:end]))
            whole = not text.endswith("\ufffd") or end == len(ids) or end - start == _LONGEST_CHARACTER
            if whole:
                start = end
            yield text if whole else ""
