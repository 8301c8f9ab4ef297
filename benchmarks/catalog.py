"""Time and memory to load a catalogue of a million items, in each layout.

python -m benchmarks.catalog
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.figures import report

ITEMS = 1_000_000
LOAD = """
import sys, time
from pathlib import Path
from rollgym.envs.recsys.catalog import Catalog
started = time.process_time()
catalog = Catalog.read(Path(sys.argv[1]))
catalog.choices
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(len(catalog), time.process_time() - started, peak)
"""


def write(folder):
    codes = np.random.default_rng(0).integers(8192, size=(ITEMS, 3)).tolist()
    index = {item: [f"<a_{a}>", f"<b_{b}>", f"<c_{c}>"] for item, (a, b, c) in enumerate(codes)}
    (folder / "index.json").write_text(json.dumps(index))
    packed = {}
    for item, (a, b, c) in enumerate(codes):
        listed = {"pid": item, "count": item % 1000, "count_after_downsample": 1}
        packed.setdefault((a * 8192 + b) * 8192 + c, []).append(listed)
    (folder / "sid2pid.json").write_text(json.dumps(packed))
    pyarrow.parquet.write_table(
        pyarrow.table({"pid": range(ITEMS), "sid": codes}), folder / "pid2sid.parquet"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for path in sorted(Path(folder).iterdir()):
            items, seconds, peak = subprocess.check_output([sys.executable, "-c", LOAD, path]).split()
            print(f"  {path.name}: {int(items)} items in {float(seconds):.1f} s of CPU")
            report(f"peak GB for {path.name}", int(peak) / 1e6, at_most=1)
