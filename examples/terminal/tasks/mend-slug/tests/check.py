import subprocess
import sys

CASES = {"a b": "a-b", "Hello, World!": "hello-world", "  Top 10  tips ": "top-10-tips"}

for title, slug in CASES.items():
    # As another user, so that the program can neither read these cases nor write the reward.
    printed = subprocess.check_output([sys.executable, "/app/slug.py", title], text=True, user="nobody")
    assert printed == f"{slug}\n", f"{title!r} gave {printed!r}"
