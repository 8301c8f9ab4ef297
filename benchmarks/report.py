"""How long a report of 100,000 episodes takes to make, and its page to open. Needs Chromium.

python -m benchmarks.report
"""

import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from shutil import which

from msgspec.structs import replace
from playwright.sync_api import sync_playwright

from tests.support.runs import episode, prose, write_run

TASKS, GROUP, SOURCES = 12_500, 8, 7
PHASES = ("reset", "model", "tools", "grade", "paused", "teardown", "other")


def episodes():
    """Of about 1,000 tokens each, with five metrics and their seconds."""
    draws = random.Random(0)
    shapes = [episode(0, 0, prose(n) * 3, prose(n, 1) * 27, prose(n, 2) * 3) for n in range(1000)]
    for task in range(TASKS):
        for sample in range(GROUP):
            metrics = {name: draws.random() for name in "abcde"}
            place = {"task_id": str(task), "source": f"set{task % SOURCES}", "sample": sample}
            outcome = {"reward": float(draws.random() < 0.4), "metrics": metrics}
            phases = {phase: round(draws.expovariate(1), 6) for phase in PHASES}
            seconds = phases | {"total": sum(phases.values()), "tools/search": phases["tools"]}
            yield replace(draws.choice(shapes), **place, **outcome, seconds=seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        run, html = write_run(Path(scratch, "run"), episodes()), Path(scratch, "page.html")
        command = [sys.executable, "-m", "rollgym", "report", run, "--html", html]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        cpu = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        print(f"{(run / 'trajectories.jsonl').stat().st_size / 1e6:.0f} MB reported in {cpu:.1f} s of CPU")
        browser = driver.chromium.launch(
            executable_path=which("chromium"), args=["--disable-background-networking"]
        )
        page, started = browser.new_page(), time.perf_counter()
        page.goto(html.as_uri())
        page.wait_for_selector(".sample")
        print(
            f"the page of {html.stat().st_size / 1e6:.0f} MB opened in {time.perf_counter() - started:.1f} s"
        )
