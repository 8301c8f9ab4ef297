"""Starts and stops a real SGLang server or router, on loopback."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import httpx

from tests.support import ROOT, SMOL
from tests.support.serving import free_port

#: The virtual environment that serves. `make test-real` names it.
VENV = ROOT / os.environ.get("ROLLGYM_TEST_SERVER", ".venv-sglang")
PYTHON = VENV / "bin/python"
IS_VERSION_1 = any(VENV.glob("lib/*/site-packages/sglang-1.*"))
ADMIN_KEY = "admin"
SERVER = [
    *("cpu_server", "--model-path", SMOL, "--device", "cpu", "--attention-backend", "torch_native"),
    *("--model-impl", "transformers", "--dtype", "float32", "--max-total-tokens", "16384", "--sleep-on-idle"),
    *("--context-length", "2048", "--enable-custom-logit-processor", "--disable-overlap-schedule"),
    # Version 1 labels weights only if it has such a key, which aborts then need too.
    *(("--admin-api-key", ADMIN_KEY) if IS_VERSION_1 else ()),
]


class Process:
    def __init__(self, arguments, log, ready="health", modules=""):
        port = free_port()
        self.url, self.log, self.ready, self.modules = f"http://127.0.0.1:{port}", log, ready, modules
        self.command = [PYTHON, "-m", *arguments, "--host", "127.0.0.1", "--port", str(port)]

    def start(self):
        # More threads than one make it four times slower on two cores.
        path = os.pathsep.join(str(folder) for folder in (ROOT / "tests/real", self.modules) if folder)
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.command, stdout=log, stderr=log, env=environment, start_new_session=True
            )
        deadline = time.monotonic() + 400
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if httpx.get(f"{self.url}/{self.ready}", timeout=30).status_code == 200:
                    return
            time.sleep(1)
        self.kill()
        raise RuntimeError(f"{self.command[2]} did not start:\n{self.log.read_text()[-3000:]}")

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.kill()


def router(worker, log):
    metrics = ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    package = "smg" if IS_VERSION_1 else "sglang_router"
    arguments = [f"{package}.launch_router", "--policy", "manual", "--worker-urls", worker.url, *metrics]
    return Process(arguments, log, ready="get_model_info")
