"""TRL's rows: the task behind each prompt, and an episode as one row, however many sequences it has.

TRL forms groups by position and knows one row for each prompt. So an episode's sequences lie end to end in
its row, with the later prompts masked, and are taken apart again only to pass through the model. Advantages,
importance ratios and every loss then see whole episodes.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from rollgym.core.records import MAIN_ROLE
from rollgym.core.task import GeneratedTask, Task
from rollgym.data.columns import QUESTION, pick
from rollgym.data.columns.cells import holds_nothing
from rollgym.data.rows import Row
from rollgym.data.survey import Survey
from rollgym.envs.spec import EnvSpec
from rollgym.errors import InputError
from rollgym.rollout.trajectory import Trajectory
from rollgym.trainers.outcome import Tokens, tokens_of
from rollgym.trainers.rows import to_task

DEFAULT_SOURCE = "trl"


class TasksByPrompt:
    """The tasks of some rows, by their prompt. `rollgym check` holds rows to the same rules."""

    def __init__(self, spec: EnvSpec, survey: Survey) -> None:
        self._survey = survey
        self._maker, self._routes = spec.task_maker(), spec.routes
        self._tasks: dict[str, Task] = {}

    @classmethod
    def of(cls, spec: EnvSpec, datasets: Any) -> "TasksByPrompt":
        """From a data set, or a dictionary in which a set's name is the source of rows that have none."""
        named = datasets if isinstance(datasets, dict) else {DEFAULT_SOURCE: datasets}
        named = {name: dataset for name, dataset in named.items() if dataset is not None}
        tasks = cls(spec, Survey({name: partial(_rows_of, name, each) for name, each in named.items()}))
        for name, dataset in named.items():
            if not hasattr(dataset, "__len__"):
                raise InputError("rollgym looks rows up by their prompt, so a streamed data set will not do")
            for row in dataset:
                tasks.add(row, name, name)
        return tasks

    def add(self, row: Mapping[str, Any], source: str, file: Any) -> Task:
        """Read a row of one of the survey's files as TRL would play it. Raises `InputError` if it cannot."""
        if "prompt" not in row:
            raise InputError("TRL needs a `prompt` column, which may be a copy of `question`")
        # TRL takes these two columns for the model, even if the environment reads them.
        if not holds_nothing([row.get("image"), row.get("images")]):
            raise InputError("a row has images, and rollgym plays text only")
        key = repr(row["prompt"])
        if row["prompt"] == pick(row, QUESTION):
            # TRL requires the column; a mere copy of the question is no prompt of the row's own.
            row = {name: value for name, value in row.items() if name != "prompt"}
        task = to_task(self._maker, row, source, self._survey, [file])
        if self._grading_key(self._tasks.setdefault(key, task)) != self._grading_key(task):
            raise InputError(
                f"two rows differ in their answer or other columns, but have the prompt {key:.200}"
            )
        return task

    def get(self, prompt: Any) -> Task | None:
        return self._tasks.get(repr(prompt))

    def _grading_key(self, task: Task) -> tuple[Any, ...]:
        """What decides how a task is played and graded."""
        route = id(self._routes.pick(task.source))
        if isinstance(task, GeneratedTask):
            return route, task.seed
        extra = {name: value for name, value in task.extra.items() if name not in ("index", "extra_info")}
        return route, task.answer, extra


def _rows_of(name: str, dataset: Iterable[Mapping[str, Any]]) -> Iterator[Row]:
    return (Row(f"row {number} of the data set {name}", dict(row)) for number, row in enumerate(dataset, 1))


class Span(NamedTuple):
    """Where a sequence begins among its row's unpadded tokens, and where its response does."""

    start: int
    response_start: int
    role: str = MAIN_ROLE


#: The spans of rows, by their unpadded ids. TRL hands the model nothing else to know a row by.
SpansByRow = dict[tuple[int, ...], list[Span]]


def to_row(episode: Trajectory, filler: int) -> tuple[Tokens, list[Span]]:
    sequences = episode.trained_sequences
    if episode.status == "failed" or not sequences:
        row = tokens_of(episode, filler)
        return row, [Span(0, len(row.prompt))]
    first, *later = sequences
    row = Tokens(first.prompt_ids, first.response_ids, first.loss_mask, first.logprobs)
    spans = [Span(0, len(row.prompt), first.role)]
    for sequence in later:
        start, prompt = len(row.prompt) + len(row.response), sequence.prompt_ids
        spans.append(Span(start, start + len(prompt), sequence.role))
        row.response.extend(prompt + sequence.response_ids)
        row.mask.extend([0] * len(prompt) + sequence.loss_mask)
        row.logprobs.extend([0.0] * len(prompt) + sequence.logprobs)
    return row, spans


class SplitBatch:
    """A padded batch of rows as a padded batch of their sequences, in TRL's layout.

    That layout has prompts padded on the left, and then `width` columns of responses padded on the right.
    A row that is not in `known` is one sequence.
    """

    def __init__(self, ids: Any, attention: Any, width: int, known: SpansByRow) -> None:
        self._row_shape = len(ids), width
        #: For each sequence: its row, and where its response starts and ends among that row's responses.
        self._places: list[tuple[int, int, int]] = []
        prompts, responses = [], []
        for number, (padded, is_token) in enumerate(zip(ids, attention.bool(), strict=True)):
            row = padded[is_token]
            offset = int(is_token[:-width].sum())
            spans = known.get(tuple(row.tolist())) or [Span(0, offset)]
            for span, following in pairwise([*spans, Span(len(row), len(row))]):
                prompts.append(row[span.start : span.response_start])
                responses.append(row[span.response_start : following.start])
                self._places.append((number, span.response_start - offset, following.start - offset))
        self.ids = _padded(prompts, responses)
        self.attention = _padded(_ones_like(prompts), _ones_like(responses))
        self.width = max(map(len, responses))

    def as_rows(self, values: Any) -> Any:
        """A value for each response token of each sequence, moved to its place in its row. The rest are 0."""
        rows = values.new_zeros(self._row_shape)
        for sequence, (row, start, end) in zip(values, self._places, strict=True):
            rows[row, start:end] = sequence[: end - start]
        return rows


def _padded(prompts: list[Any], responses: list[Any]) -> Any:
    import torch
    from torch.nn.utils.rnn import pad_sequence

    left = pad_sequence(prompts, batch_first=True, padding_side="left")
    return torch.cat([left, pad_sequence(responses, batch_first=True)], dim=1)


def _ones_like(tensors: list[Any]) -> list[Any]:
    return [tensor.new_ones(len(tensor)) for tensor in tensors]
