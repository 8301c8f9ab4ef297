"""Runs slime's own code without Ray or Megatron, with the flags that our launch scripts pass."""

import argparse
import asyncio
import functools
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import MagicMock, patch

import pytest
from aiohttp import web

from rollgym.trainers import player
from tests.support import ROOT, SMOL, write_rows
from tests.support.sglang import FakeSGLang

CHECKOUT = os.environ.get("SLIME_CHECKOUT")
needs_slime = pytest.mark.skipif(not CHECKOUT, reason="set SLIME_CHECKOUT to a checkout of THUDM/slime")
FILTER = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
FULLY_ASYNC = ("--rollout-function-path", "slime.rollout.fully_async_rollout.generate_rollout_fully_async")


class FakeRouter(FakeSGLang):
    """Also answers what slime asks of its router and workers when it ends a step."""

    async def handle(self, request):
        if request.path == "/workers":
            return web.json_response({"workers": [{"url": self.url}]})
        if request.path == "/v1/loads":
            return web.json_response({"loads": []})
        if request.path == "/abort_request" and (await request.json()).get("abort_all"):
            for waiting in self.running.values():
                waiting.set()
            return web.Response()
        return await super().handle(request)


def launch_arguments(script, folder, **variables):
    """What one of our scripts passes to slime's train.py. A stand-in for `ray` prints it."""
    ray = folder / "ray"
    ray.write_text("#!/bin/sh\nprintf '%s\\n' \"$@\"\n")
    ray.chmod(0o755)
    places = dict.fromkeys(("MEGATRON_MODEL", "MEGATRON", "SAVE"), str(folder))
    files = {"TRAIN_DATA": str(folder / "train.jsonl"), "VALIDATION_DATA": str(folder / "validation.jsonl")}
    environment = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "HF_MODEL": SMOL}
    printed = subprocess.check_output(
        [ROOT / "examples" / script], cwd=CHECKOUT, env=environment | places | files | variables, text=True
    ).splitlines()
    return printed[printed.index("train.py") + 1 :]


@functools.cache
def import_slime():
    sys.path.insert(0, CHECKOUT)
    stood_in = ("srt", "srt.constants", "srt.server_args", "srt.utils")
    for name in (
        "sglang",
        "sglang_router",
        "sglang_router.launch_router",
        *(f"sglang.{m}" for m in stood_in),
    ):
        sys.modules.setdefault(name, MagicMock())
    from slime.utils import processing_utils

    # slime loads these anew for each data set, which takes seconds.
    processing_utils.load_tokenizer = functools.cache(processing_utils.load_tokenizer)
    processing_utils.load_processor = functools.cache(processing_utils.load_processor)


def parse(arguments):
    """slime's own flags, defaults and checks. Megatron's and SGLang's flags are passed over."""
    from slime.utils.arguments import get_slime_extra_args_provider, slime_validate_args

    parser = get_slime_extra_args_provider()(argparse.ArgumentParser(allow_abbrev=False))
    parser.set_defaults(debug_rollout_only=False, debug_train_only=False, load_debug_rollout_data=None)
    parser.set_defaults(sglang_dp_size=1, sglang_server_concurrency=16)
    args, _ = parser.parse_known_args(arguments)
    slime_validate_args(args)
    return args


class Job:
    """slime's RolloutManager. `logged` has all that it would send to wandb, by step."""

    def __init__(self, args):
        from slime.ray import rollout
        from slime.utils.misc import SingletonMeta

        SingletonMeta._instances.clear()
        self.args, self.logged = args, {"rollout": {}, "eval": {}}
        with patch.multiple(rollout, start_rollout_servers=lambda *_: ({}, []), Lock=MagicMock()):
            self.manager = rollout.RolloutManager.__ray_metadata__.modified_class(args, None)
        self.manager._split_train_data_by_dp = lambda data: data  # which would put it in Ray's store

    def log(self, args, metrics, step_key):
        self.logged[step_key.partition("/")[0]].setdefault(metrics[step_key], {}).update(metrics)

    def step(self, number):
        """The step's training data."""
        return self.manager.generate(number)

    def evaluate(self, number):
        self.manager.eval(number)
        return self.logged["eval"][number]


@contextmanager
def slime_job(folder, url, settings, rows, *flags, script="slime/train.sh", **overrides):
    """Steps of one group of four, unless `flags` say otherwise. `overrides` replace parsed arguments."""
    import_slime()
    from slime.observability import logging_utils

    write_rows(folder / "train.jsonl", rows)
    small = ["--rollout-batch-size", 1, "--over-sampling-batch-size", 1, "--n-samples-per-prompt", 4]
    lengths = ["--global-batch-size", 4, "--rollout-max-response-len", 200]
    args = parse([*launch_arguments(script, folder), *map(str, [*small, *lengths, *flags])])
    args.rollgym = {"record": str(folder / "run"), "record_share": 1, "retries": 0} | settings
    args.sglang_router_ip, args.sglang_router_port = "127.0.0.1", url.rpartition(":")[2]
    vars(args).update(rollout_shuffle=False, **overrides)
    job = Job(args)
    try:
        with patch.object(logging_utils, "log", job.log):
            yield job
    finally:
        _shut_down()


def _shut_down():
    """slime never closes anything, but a test must."""
    from slime.rollout import fully_async_rollout, sglang_rollout

    worker = fully_async_rollout._global_worker
    if worker:
        worker.data_buffer = MagicMock(get_samples=lambda count: [])
    for loop, key in [slot for slot in player._opened if slot[0].is_running()]:
        opening = player._opened.pop((loop, key))
        if opening.done() and not opening.exception() and isinstance(opening.result(), player.Player):
            asyncio.run_coroutine_threadsafe(opening.result().close(), loop).result()
    fully_async_rollout._stop_global_worker()
    sglang_rollout.EVAL_PROMPT_DATASET.clear()
