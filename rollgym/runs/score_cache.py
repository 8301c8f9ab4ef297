"""A scorer's step scores for a run's transcripts, kept in the run folder."""

import json
import logging
from pathlib import Path

import msgspec

from rollgym.core.seeds import short_digest
from rollgym.core.transcript import Transcript
from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import transcript_of
from rollgym.rollout.upgrade import former_scorer_identities
from rollgym.runs.json_lines import read_json_lines
from rollgym.scorers.scorer import Score, Scorer

log = logging.getLogger(__name__)
FORMAT = 1


class _CachedScore(msgspec.Struct):
    format: int
    transcript: str
    steps: list[float]
    overlong: bool


class ScoreCache:
    """A file for each scorer, with a line for each distinct transcript. Any reduction can be read from it.

    Stored scores are used if the scorer is known to be unchanged, or if the user says so with `reuse`.
    Otherwise they are replaced.
    """

    def __init__(self, folder: Path, scorer: Scorer, *, reuse: bool = False) -> None:
        self._scorer, self._writable = scorer, True
        self._path, *older = _files_of(folder, scorer)
        self._known: dict[str, _CachedScore] = {}
        #: How many transcripts were not in the cache.
        self.scored = 0
        self._stale = not (reuse or scorer.version)
        if reuse:
            self._path = next(filter(Path.exists, (self._path, *older)), self._path)
        if not self._stale:
            self._read()

    def _read(self) -> None:
        # A torn line is scored again.
        for _, _, line in read_json_lines(
            self._path, msgspec.json.Decoder(_CachedScore).decode, torn_anywhere=True
        ):
            if line is None:
                continue
            if line.format != FORMAT:
                raise InputError(f"{self._path} has format {line.format}, and this rollgym reads {FORMAT}")
            self._known[line.transcript] = line

    async def score(self, episode: Trajectory, separator: str) -> Score:
        transcript = transcript_of(episode, separator)
        key = _key(transcript)
        if key not in self._known:
            _, steps, overlong = await self._scorer.score(transcript)
            if key not in self._known:  # or copies of one response might differ in the last digit
                self._known[key] = _CachedScore(FORMAT, key, list(steps), overlong)
                self.scored += 1
                self._append(self._known[key])
        return self._scorer.reduced(self._known[key].steps, self._known[key].overlong)

    def _append(self, line: _CachedScore) -> None:
        try:
            if self._writable:
                self._path.parent.mkdir(exist_ok=True)
                with self._path.open("wb" if self._stale else "ab") as file:
                    self._stale = False
                    # The newline comes first, to end whatever a kill left.
                    file.write(b"\n" + msgspec.json.encode(line))
        except OSError as error:
            self._writable = False
            log.warning("scores are not being cached in %s: %s", self._path.parent, error.strerror)


def _files_of(folder: Path, scorer: Scorer) -> list[Path]:
    """The scorer's file, and then those that `reuse` may take in its place."""
    own = scorer.identity | ({"version": scorer.version} if scorer.version else {})
    identities = (own, *former_scorer_identities(scorer.identity))
    names = (short_digest(json.dumps(identity, sort_keys=True).encode(), 24) for identity in identities)
    return [folder / "scores" / f"{name}.jsonl" for name in names]


def _key(transcript: Transcript) -> str:
    question, turns, steps = transcript.question, transcript.turns, transcript.steps
    return short_digest(f"Transcript({question=!a}, {turns=!a}, {steps=!a})".encode(), 24)
