"""Reads an episode's whole line, and lays it out as the page shows it."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

from rollgym.analysis.report.reading import EpisodeSummary
from rollgym.core.gold import gold_text, shortened
from rollgym.core.secrets.hiding import hide, hide_known
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.record import Record, SegmentRecord, SequenceRecord, decode
from rollgym.rollout.segments import MID_TURN

# A character is at most four bytes, and so at most four tokens.
_LONGEST_CHARACTER = 4
_NOTE_CHARACTERS = 4000


class Layout:
    """Splits episodes into pieces of text. A piece is a token, or without a tokenizer a whole segment.

    `prompt_number` stores a prompt's text, and returns the number by which the page finds it.
    """

    def __init__(self, tokenizer: Tokenizer | None, prompt_number: Callable[[str], int]) -> None:
        self._decode = cache(tokenizer.decode) if tokenizer else None
        self._prompt_number = prompt_number

    def of(self, episode: EpisodeSummary) -> dict[str, Any]:
        """The episode's question, prompt and segments, and what explains its reward."""
        with episode.file.open("rb") as file:
            file.seek(episode.offset)
            line = file.readline()
        if episode.file.stem.isdecimal():
            return self._dumped(json.loads(line))
        record = decode(line)
        notes = {name: shortened(hide(note), _NOTE_CHARACTERS) for name, note in record.notes.items()}
        # An environment whose gold is not the task's answer gives it as a note.
        gold = notes.pop("gold", record.gold)
        return {
            "question": record.question and shortened(hide_known(record.question), _NOTE_CHARACTERS),
            "answer": record.answer and shortened(hide_known(record.answer), _NOTE_CHARACTERS),
            "gold": gold and hide_known(gold),
            "notes": notes,
            "prompt": self._prompt(record.sequences[0]),
            "segments": list(self._segments(record)),
        }

    def _dumped(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row of verl's has only text. It does not say which answer was graded, so none is shown."""
        return {
            "question": None,
            "answer": None,
            "gold": gold_text(row.get("gts")),
            "notes": {},
            "prompt": self._prompt_number(row["input"]),
            "segments": [{"origin": "logged", "turn": None, "pieces": [hide_known(str(row["output"]))]}],
        }

    def _prompt(self, sequence: SequenceRecord) -> int:
        if self._decode:
            return self._prompt_number(self._decode(tuple(sequence.prompt_ids)))
        return self._prompt_number("\n\n".join(f"[{m.role}]\n{m.content}" for m in sequence.messages))

    def _segments(self, record: Record) -> Iterator[dict[str, Any]]:
        """Those of all sequences, with a `restart` before each later one. Turns are numbered throughout."""
        rewards = iter(record.turn_rewards if any(record.turn_rewards) else ())
        turn, turn_is_open = 0, False
        for number, sequence in enumerate(record.sequences, 1):
            # It answers the turn before, though its ids end this prompt. A plain restart's is empty.
            if sequence.observation and sequence.observation.text:
                yield self._observation(sequence.observation, sequence) | {"turn": turn}
            if number > 1:
                yield self._restart(sequence, number)
            for segment, following in zip_longest(sequence.segments, sequence.segments[1:]):
                sampled = segment.origin == "policy"
                if sampled and not turn_is_open:
                    turn += 1
                goes_on = following is not None and following.origin == "policy"
                turn_is_open = sampled and goes_on and segment.finish in MID_TURN
                # The environment never sees a summary, so it pays nothing for one.
                is_paid = sampled and not turn_is_open and not segment.summary
                reward = next(rewards, None) if is_paid else None
                yield self._response(segment, sequence) | {"turn": turn, "reward": reward}

    def _restart(self, sequence: SequenceRecord, number: int) -> dict[str, Any]:
        return {
            "origin": "restart",
            "sequence": number,
            "cause": sequence.cause,
            "prompt": self._prompt(sequence),
            "tokens": len(sequence.prompt_ids),
        }

    def _observation(self, segment: SegmentRecord, sequence: SequenceRecord) -> dict[str, Any]:
        return self._segment(segment, sequence.prompt_ids[segment.start : segment.end])

    def _response(self, segment: SegmentRecord, sequence: SequenceRecord) -> dict[str, Any]:
        span = slice(segment.start, segment.end)
        ids = sequence.response_ids[span]
        shown = self._segment(segment, ids)
        if segment.origin == "policy":
            logprobs = segment.masked_logprobs or sequence.logprobs[span]
            shown["logprobs"] = [round(logprob, 3) for logprob in logprobs]
            if ids and not any(sequence.loss_mask[span]):
                shown["origin"] = "masked"
        return shown

    def _segment(self, segment: SegmentRecord, ids: list[int]) -> dict[str, Any]:
        # A chat API's turn has no ids, and its calls stand apart from its text.
        counted = segment.usage.completion_tokens if segment.usage else None
        calls = [f"\n{call.name}({call.error or json.dumps(call.arguments)})" for call in segment.tool_calls]
        texts = list(map(hide_known, [segment.text, *calls]))
        # The ids would spell a secret out.
        has_tokens = bool(self._decode and ids) and texts[0] == segment.text
        return {
            "origin": segment.origin,
            "summary": segment.summary,
            "reward": None,
            "seconds": segment.seconds,
            "finish": segment.finish,
            "cut": segment.cut,
            "tokens": len(ids) if ids else counted,
            "pieces": list(self._pieces(ids)) if has_tokens else texts,
            "ids": ids if has_tokens else None,
            "logprobs": [],
            "ranked": segment.ranked,
        }

    def _pieces(self, ids: Sequence[int]) -> Iterator[str]:
        """Each token's text. A character that takes several tokens is shown on the last."""
        assert self._decode
        start = 0
        for end in range(1, len(ids) + 1):
            text = self._decode(tuple(ids[start:end]))
            whole = not text.endswith("\ufffd") or end == len(ids) or end - start == _LONGEST_CHARACTER
            if whole:
                start = end
            yield text if whole else ""
