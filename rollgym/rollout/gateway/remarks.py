"""What an episode notes of its agent's requests: all that they asked for and did not get."""

from collections import defaultdict
from collections.abc import Iterable

from rollgym.core.settings import Sampling
from rollgym.rollout.gateway.neutral import AgentRequest

_MOST, _LONGEST = 32, 200


class Remarks:
    def __init__(self) -> None:
        self._by_note: defaultdict[str, dict[str, None]] = defaultdict(dict)

    @property
    def notes(self) -> dict[str, str]:
        return {note: ", ".join(remarks) for note, remarks in self._by_note.items()}

    def add(self, note: str, remarks: Iterable[str]) -> None:
        for remark in remarks:
            if len(self._by_note[note]) < _MOST:
                self._by_note[note][remark[:_LONGEST]] = None

    def note_request(self, request: AgentRequest, sampling: Sampling, *, asks_for_json: bool) -> None:
        self.add("ignored", request.ignored)
        self.add("overridden", overridden(request, sampling))
        if asks_for_json:
            self.add("structured_output", ["the schema was put in the prompt, and no grammar enforced it"])


def overridden(request: AgentRequest, sampling: Sampling) -> list[str]:
    """The names of the request's sampling settings that are not the run's."""
    in_force = {"temperature": sampling.temperature, "top_p": sampling.top_p}
    return sorted(name for name, value in request.sampling.items() if in_force.get(name) != value)
