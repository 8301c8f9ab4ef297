"""Tokenizers for each model family: its real chat template and markers, over a vocabulary that is at hand."""

import base64
import gzip
import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from rollgym.policies.byte_level import QWEN_PATTERN
from tests.support import SMOL, shared

_QWEN = (None, "<|im_end|>", ["<|endoftext|>", "<|im_start|>"])
_QWEN_PLAIN = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|python_tag|>"]
_DEEPSEEK = [
    "User",
    "Assistant",
    *(f"tool▁{what}▁{end}" for what in ("output", "outputs") for end in ("begin", "end")),
]
# BOS, EOS, other special tokens, and added tokens that are not marked special.
_MARKERS = {
    "qwen": (*_QWEN, _QWEN_PLAIN),
    "llama": ("<|begin_of_text|>", "<|eot_id|>", _LLAMA, []),
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", [], [f"<｜{m}｜>" for m in _DEEPSEEK]),  # noqa: RUF001
    "gemma": ("<bos>", "<eos>", ["<start_of_turn>", "<end_of_turn>"], []),
}


@cache
def smol_json():
    return AutoTokenizer.from_pretrained(SMOL).backend_tokenizer.to_str()


@cache
def _qwen_json():
    lines = gzip.decompress(shared("data/tokenizers/qwen.tiktoken.gz").read_bytes()).splitlines()
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, lines)}
    with patch("tiktoken.load.load_tiktoken_bpe", return_value=ranks):
        return TikTokenConverter("qwen", pattern=QWEN_PATTERN, extra_special_tokens=[]).converted().to_str()


def family(template, vocabulary=None):
    """`template` names one of those that the trl package ships."""
    bos, eos, special, plain = next(
        markers for name, markers in _MARKERS.items() if template.startswith(name)
    )
    backend = tokenizers.Tokenizer.from_str(vocabulary or smol_json())
    backend.add_special_tokens([token for token in (bos, eos, *special) if token])
    backend.add_tokens(plain)
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    text = (trl_templates() / f"{template}.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, chat_template=text, name_or_path=template
    )


def qwen(pattern=QWEN_PATTERN):
    config = json.loads(_qwen_json())
    config["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = pattern
    return family("qwen2_5", json.dumps(config | {"normalizer": {"type": "NFC"}}))


def for_template(text, more=()):
    """A token for each byte, and for each marker that the template's source spells."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    markers = sorted(set(re.findall(r"<[^<>\s'{}]+>|\[/?[A-Z_]{4,}\]", text)))
    backend.add_special_tokens(["<s>", "</s>", *markers, *more])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=text, name_or_path="model"
    )


def trl_templates():
    return Path(find_spec("trl").origin).parent / "chat_templates"
