"""Reads an episode's whole line, and lays it out as the page shows it."""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from rollgym.analysis.report.page.reward_parts import Term, terms_of, terms_of_mean
from rollgym.analysis.report.summaries import EpisodeSummary
from rollgym.core.records import MAIN_ROLE
from rollgym.core.secrets.hiding import hide, hide_known
from rollgym.core.seeds import short_digest
from rollgym.core.task import gold_text, shortened
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.segments import MID_TURN, EpisodeSequence, Segment
from rollgym.rollout.trajectory import Trajectory, decode
from rollgym.runs.description import Description
from rollgym.runs.integrity import EpisodeDecoder
from rollgym.runs.spending import TOTAL, spending_of

# A character is at most four bytes, and so at most four tokens.
_LONGEST_CHARACTER = 4
_NOTE_CHARACTERS = 4000
_BLANK: dict[str, Any] = {
    "summary": False,
    "reward": None,
    "finish": None,
    "cut": 0,
    "logprobs": [],
    "ranked": [],
}


class LaidOut(NamedTuple):
    #: The episode's question and segments, and what explains its reward.
    fields: dict[str, Any]
    #: The texts that `fields` name by their digests, so that a page holds a shared prompt once.
    prompts: dict[str, str]


class Layout:
    """Splits a run's episodes into pieces of text: tokens, or without a tokenizer whole segments.

    `description` is None for verl's dumps.
    """

    def __init__(self, description: Description | None, tokenizer: Tokenizer | None) -> None:
        self._decode_line = EpisodeDecoder(description) if description else decode
        self._tokenizer = tokenizer
        # Only for single tokens: a page that follows a run would otherwise keep every prompt.
        self._decode = cache(tokenizer.decode) if tokenizer else None

    def of(self, episode: EpisodeSummary) -> LaidOut:
        """Raises `LineMoved` if the episode's line is no longer where it was."""
        prompts: dict[str, str] = {}
        if episode.file.stem.isdecimal():
            row = episode.read_again(json.loads, _is_row_of)
            return LaidOut(self._dumped(row, prompts), prompts)
        record = episode.trajectory(self._decode_line)
        notes = {name: shortened(hide(note), _NOTE_CHARACTERS) for name, note in record.notes.items()}
        # An environment whose gold is not the task's answer gives it as a note.
        gold = notes.pop("gold", record.gold)
        fields = {
            "question": record.question and shortened(hide_known(record.question), _NOTE_CHARACTERS),
            "answer": record.answer and shortened(hide_known(record.answer), _NOTE_CHARACTERS),
            "gold": gold and hide_known(gold),
            "notes": notes,
            "prompt": self._prompt(record.sequences[0], prompts),
            "segments": list(self._segments(record, prompts)),
            "terms": _terms(record),
            "roles": _roles(record),
            "seconds": _seconds(record),
        }
        return LaidOut(fields, prompts)

    def _dumped(self, row: dict[str, Any], prompts: dict[str, str]) -> dict[str, Any]:
        """A row of verl's has only text. It does not say which answer was graded, so none is shown."""
        return {
            "question": None,
            "answer": None,
            "gold": gold_text(row.get("gts")),
            "notes": {},
            "terms": [],
            "roles": [],
            "seconds": [],
            "prompt": _stored(row["input"], prompts),
            "segments": [{"origin": "logged", "turn": None, "pieces": [hide_known(str(row["output"]))]}],
        }

    def _prompt(self, sequence: EpisodeSequence, prompts: dict[str, str]) -> str:
        if self._tokenizer:
            return _stored(self._tokenizer.decode(sequence.prompt), prompts)
        return _stored("\n\n".join(f"[{m.role}]\n{m.content}" for m in sequence.messages), prompts)

    def _segments(self, record: Trajectory, prompts: dict[str, str]) -> Iterator[dict[str, Any]]:
        """Those of all sequences, with a `restart` before each later one.

        Turns are numbered throughout. A summary is no turn, since the environment never sees it.
        """
        rewards = iter(record.turn_rewards if any(record.turn_rewards) else ())
        turn, turn_is_open, has_roles = 0, False, bool(_roles(record))
        for number, sequence in enumerate(record.sequences, 1):
            role = {"role": sequence.role} if has_roles else {}
            # It answers the turn before, though its ids end this prompt. A plain restart's is empty.
            if sequence.observation and sequence.observation.text:
                yield self._segment(sequence.observation) | {"turn": turn}
            if number > 1:
                yield self._restart(sequence, number, prompts) | role
            for at, segment in enumerate(sequence.segments, 1):
                reward = None
                if segment.origin == "policy" and not segment.summary:
                    turn += not turn_is_open
                    goes_on = at < len(sequence.segments) and sequence.segments[at].origin == "policy"
                    turn_is_open = goes_on and segment.finish in MID_TURN
                    if sequence.trained and not turn_is_open:
                        reward = next(rewards, None)
                yield self._segment(segment) | {"turn": turn, "sequence": number, "reward": reward} | role

    def _restart(self, sequence: EpisodeSequence, number: int, prompts: dict[str, str]) -> dict[str, Any]:
        return {
            "origin": "restart",
            "sequence": number,
            "cause": sequence.cause,
            "prompt": self._prompt(sequence, prompts),
            "tokens": len(sequence.prompt_ids),
        }

    def _segment(self, segment: Segment) -> dict[str, Any]:
        ids = list(segment.ids)
        shown: dict[str, Any] = {
            "origin": segment.origin,
            "seconds": segment.seconds,
            "tokens": len(ids) or None,
        }
        if segment.origin == "env":
            calls, shown["cut"] = [], segment.cut
        else:
            # A chat API's turn has no ids, and its calls stand apart from its text.
            calls = [
                f"\n{call.name}({call.error or json.dumps(call.arguments)})" for call in segment.tool_calls
            ]
            shown |= {
                "origin": "masked" if ids and segment.masked else "policy",
                "tokens": segment.usage.completion_tokens if segment.usage else shown["tokens"],
                "summary": segment.summary,
                "finish": segment.finish,
                "logprobs": [round(logprob, 3) for logprob in segment.logprobs],
                "ranked": segment.ranked,
            }
        texts = list(map(hide_known, [segment.text, *calls]))
        # The ids would spell a secret out.
        if self._decode and ids and texts[0] == segment.text:
            return _BLANK | shown | {"pieces": list(self._pieces(ids)), "ids": ids}
        return _BLANK | shown | {"pieces": texts, "ids": None}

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


def _is_row_of(row: Any, episode: EpisodeSummary) -> bool:
    if not (isinstance(row, dict) and row.keys() >= {"input", "output", "score"}):
        return False
    # A row with a `uid` may have been named for the prompt of another in its group.
    has_task = "uid" in row or short_digest(ascii(row["input"]).encode(), 12) == episode.task_id
    return has_task and episode.reward in (None, row["score"])


def _stored(prompt: str, prompts: dict[str, str]) -> str:
    text = hide_known(prompt)
    digest = short_digest(text.encode(errors="surrogatepass"), 16)
    prompts[digest] = text
    return digest


def _terms(record: Trajectory, role: str | None = None) -> list[Term]:
    """The parts of the episode's reward, or of the one that a role has for itself."""
    if role is not None:
        return (
            terms_of(record.role_rewards[role], record.role_parts[role]) if role in record.role_parts else []
        )
    if record.role_rewards:
        return terms_of_mean(record.role_rewards)
    if record.reward is None or record.reward_parts is None:
        return []
    return terms_of(record.reward, record.reward_parts)


def _seconds(record: Trajectory) -> list[tuple[str, float]]:
    """The total, and then the phases and tools that took any time to speak of, the longest first."""
    spending = spending_of(record)
    seconds = {name: round(value, 3) for name, value in spending.seconds.items()}
    total = seconds.pop(TOTAL)
    parts = sorted(((name, value) for name, value in seconds.items() if value), key=lambda part: -part[1])
    return [(TOTAL, total), *parts] if spending.is_timed else parts


def _roles(record: Trajectory) -> list[dict[str, Any]]:
    """Each role's name, whether it is trained, and on what reward. Empty if the episode has only one."""
    trained = {sequence.role: sequence.trained for sequence in record.sequences if sequence.segments}
    if not trained.keys() - {MAIN_ROLE}:
        return []
    return [
        {"name": name, "trained": own, "reward": record.reward_of(name), "terms": _terms(record, name)}
        for name, own in trained.items()
    ]
