"""An episode as one row of TRL's batch, however many sequences it has.

TRL forms groups by position and knows one row for each prompt. So an episode's sequences lie end to end in
its row, with the later prompts masked, and are taken apart again only to pass through the model. Advantages,
importance ratios and every loss then see whole episodes.
"""

from itertools import pairwise
from typing import Any, NamedTuple

from rollgym.rollout.trajectory import Trajectory
from rollgym.trainers.outcome import Tokens, tokens_of


class Span(NamedTuple):
    """Where a sequence begins among its row's unpadded tokens, and where its response does."""

    start: int
    response_start: int


#: The spans of rows, by their unpadded ids. TRL hands the model nothing else to know a row by.
SpansByRow = dict[tuple[int, ...], list[Span]]


def to_row(episode: Trajectory, filler: int) -> tuple[Tokens, list[Span]]:
    sequences = [sequence for sequence in episode.sequences if sequence.segments]
    if episode.status == "failed" or not sequences:
        row = tokens_of(episode, filler)
        return row, [Span(0, len(row.prompt))]
    first, *later = sequences
    row = Tokens(first.prompt_ids, first.response_ids, first.loss_mask, first.logprobs)
    spans = [Span(0, len(row.prompt))]
    for sequence in later:
        start, prompt = len(row.prompt) + len(row.response), sequence.prompt_ids
        spans.append(Span(start, start + len(prompt)))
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
