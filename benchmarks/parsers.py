"""How each parser's time grows on repetitions of the pieces that it looks for.

A text 8 times as long should take about 8 times as long; quadratic time shows as up to 64.

python -m benchmarks.parsers [NAME...]
"""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from itertools import combinations, permutations
from typing import NamedTuple

from tests.test_parsers import PARSERS

SIZE, GROWTH = 1000, 8
#: Notation refuses over 1,000 characters unread.
SIZES = {"notation": 60}
#: A ratio above this is measured again with more care, since short timings are noisy.
SUSPECT = 9


class Shape(NamedTuple):
    before: str
    repeated: str
    after: str = ""
    #: Whether `before` is repeated too.
    both: bool = False

    def text(self, size: int) -> str:
        before = self.before * (size // len(self.before) if self.both else 1)
        return before + self.repeated * (size // len(self.repeated)) + self.after


def shapes(pieces: list[str]) -> Iterator[Shape]:
    yield from (Shape("", piece) for piece in pieces)
    yield from (Shape("", first + second) for first, second in combinations(pieces, 2))
    # A pattern backtracks over a run that follows its opening, and then fails to match.
    for first, second in permutations(pieces, 2):
        yield Shape(first, second, "?")
        yield Shape("", second, first)
        yield Shape(first, second, "a", both=True)


def seconds(parse: Callable[[str], object], text: str, tries: int) -> float:
    times = []
    for _ in range(tries):
        started = time.thread_time()
        parse(text)
        times.append(time.thread_time() - started)
    return min(times)


def ratio(parse: Callable[[str], object], shape: Shape, size: int) -> float:
    for tries in (1, 3, 15):
        short, long = (seconds(parse, shape.text(n), tries) for n in (size, GROWTH * size))
        if (found := long / max(short, 1e-6)) < SUSPECT:
            break
    return found


def main() -> None:
    gc.disable()  # a collection would be charged to whichever text it fell on
    for name in sys.argv[1:] or PARSERS:
        parse, pieces = PARSERS[name]
        worst, shape = max((ratio(parse, shape, SIZES.get(name, SIZE)), shape) for shape in shapes(pieces))
        print(f"{name:<12}{worst:5.1f}  {shape}", flush=True)


if __name__ == "__main__":
    main()
