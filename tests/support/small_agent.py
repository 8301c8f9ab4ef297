"""A coding agent of a few lines, run as a program. It gives each reply to bash, until one says "Done."."""

import json
import os
import subprocess
import sys
import urllib.request

messages = [{"role": "user", "content": sys.argv[1]}]
while True:
    request = urllib.request.Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages}).encode(),
        {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"},
    )
    with urllib.request.urlopen(request) as reply:
        messages.append(json.load(reply)["choices"][0]["message"])
    if (command := messages[-1]["content"]) == "Done.":
        break
    done = subprocess.run(
        ["bash", "-c", command], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    print(done.stdout, end="", flush=True)
    messages.append({"role": "user", "content": done.stdout or "Nothing."})
