"""A scorer's step scores for a run's transcripts, kept in the run folder."""

import json
from pathlib import Path

from rollgym.core.seeds import short_digest
from rollgym.core.transcript import Transcript
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import transcript_of
from rollgym.rollout.upgrade import former_scorer_identities
from rollgym.runs.cache_file import FORMAT, CacheFile, CacheLine
from rollgym.scorers.scorer import Score, Scorer


class _CachedScore(CacheLine):
    transcript: str
    steps: list[float]
    overlong: bool


class ScoreCache:
    """A file for each scorer, with a line for each distinct transcript. Any reduction can be read from it.

    Stored scores are used if the scorer is known to be unchanged, or if the user says so with `reuse`.
    Otherwise they are replaced.
    """

    def __init__(self, folder: Path, scorer: Scorer, *, reuse: bool = False) -> None:
        self._scorer = scorer
        path, *older = _files_of(folder, scorer)
        if reuse:
            path = next(filter(Path.exists, (path, *older)), path)
        is_stale = not (reuse or scorer.version)
        self._file = CacheFile(path, "scores", replace=is_stale)
        self._known = {} if is_stale else {line.transcript: line for line in self._file.read(_CachedScore)}
        #: How many transcripts were not in the cache.
        self.scored = 0

    async def score(self, episode: Trajectory, separator: str) -> Score:
        transcript = transcript_of(episode, separator)
        key = _key(transcript)
        if key not in self._known:
            _, steps, overlong = await self._scorer.score(transcript)
            if key not in self._known:  # or copies of one response might differ in the last digit
                self._known[key] = _CachedScore(FORMAT, key, list(steps), overlong)
                self.scored += 1
                self._file.append(self._known[key])
        return self._scorer.reduced(self._known[key].steps, self._known[key].overlong)


def _files_of(folder: Path, scorer: Scorer) -> list[Path]:
    """The scorer's file, and then those that `reuse` may take in its place."""
    own = scorer.identity | ({"version": scorer.version} if scorer.version else {})
    identities = (own, *former_scorer_identities(scorer.identity))
    names = (short_digest(json.dumps(identity, sort_keys=True).encode(), 24) for identity in identities)
    return [folder / "scores" / f"{name}.jsonl" for name in names]


def _key(transcript: Transcript) -> str:
    question, turns, steps = transcript.question, transcript.turns, transcript.steps
    return short_digest(f"Transcript({question=!a}, {turns=!a}, {steps=!a})".encode(), 24)
