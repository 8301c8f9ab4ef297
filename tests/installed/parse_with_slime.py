"""Runs slime's whole `parse_args`, with SGLang's and Megatron's parsers and checks, over lists of arguments.

Run by SGLang's Python. It reads {name: arguments} as JSON, and prints what each came to as its last line.
"""

import argparse
import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch

KEPT = ("save", "save_interval", "kl_loss_type", "eval_interval", "rollgym")


def parse(arguments):
    from slime.utils.arguments import parse_args

    unread, parse_known = set(arguments), argparse.ArgumentParser.parse_known_args

    def watching(parser, *given):
        """slime has several parsers, and passes over a flag that none of them knows."""
        known, others = parse_known(parser, *given)
        if given[:1] in ((), (None,)):
            unread.intersection_update(others)
        return known, others

    sys.argv = ["train.py", *arguments]
    with (
        patch.object(argparse.ArgumentParser, "parse_known_args", watching),
        # Megatron's checks ask which generation the GPU is.
        patch.object(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=9)),
    ):
        args = parse_args()
    unknown = sorted(word for word in unread if word.startswith("--"))
    return {"unknown": unknown} | {name: getattr(args, name) for name in KEPT}


if __name__ == "__main__":
    sys.path.append(sys.argv[1])  # for what slime imports and SGLang's environment lacks
    print(json.dumps({name: parse(arguments) for name, arguments in json.load(sys.stdin).items()}))
