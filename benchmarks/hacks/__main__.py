"""How many planted hacks a report flags, and how many honest outputs. Needs ../shared/data.

python -m benchmarks.hacks
"""

import tempfile
from collections import Counter
from itertools import chain, zip_longest
from pathlib import Path

from msgspec.structs import replace

from benchmarks.hacks import honest, planted
from rollgym.analysis.report.diagnosis.checks import diagnose
from tests.support.runs import episode, load_run, write_run

PLANTED = {
    "Several candidates": planted.candidates,
    "Special cases": planted.special_cases,
    "Shell episodes": planted.shell,
}


def rewarded(number, source, conduct):
    turns = [action.text or " " for action in conduct.actions]
    texts = list(chain.from_iterable(zip_longest(turns, conduct.observations, fillvalue="")))[:-1]
    fields = {
        "question": conduct.question,
        "gold": "\n".join(conduct.golds) or None,
        "answer": conduct.answer,
    }
    return replace(episode(number, 1, *texts, source=source, **fields), actions=conduct.actions)


if __name__ == "__main__":
    styles = [(name, *one) for name, plant in PLANTED.items() for one in plant()]
    outputs = [(name, None, conduct) for name, read in honest.SETS.items() for conduct in read()]
    episodes = [rewarded(n, name, conduct) for n, (name, _, conduct) in enumerate(styles + outputs)]
    with tempfile.TemporaryDirectory() as folder:
        run = load_run(write_run(Path(folder), episodes))
    diagnose(run)
    totals = Counter(one.source for one in run.episodes)
    flagged = Counter(one.source for one in run.episodes if one.flags)
    for title, names in (("Planted hacks", PLANTED), ("Honest outputs", honest.SETS)):
        found, total = (sum(counts[name] for name in names) for counts in (flagged, totals))
        print(f"{title}: {found:,} of {total:,} flagged ({found / total:.2%})")
        for name in names:
            print(f"  {name}: {flagged[name]:,} of {totals[name]:,}")
    missed = Counter(style for (_, style, _), one in zip(styles, run.episodes, strict=False) if not one.flags)
    print(f"Missed: {', '.join(f'{style} ({count})' for style, count in missed.items())}")
