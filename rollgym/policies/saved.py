"""Reads a model's saved tokenizer without importing transformers, which takes seconds and brings torch.

AutoTokenizer does not simply load tokenizer.json: it picks a class, and some classes rebuild parts of the
file. This module knows a few such choices for the versions of transformers that it was compared with.
Whatever it does not recognise is left to AutoTokenizer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from rollgym.policies.byte_level import QWEN_PATTERN

#: The first and last versions of transformers that tests/policies/test_saved.py has passed with.
#: 5.0 gives SmolLM2 other ids than these do.
COMPARED_VERSIONS = (5, 10), (5, 27)
_FILES = ("config.json", "tokenizer*.json", "*_tokens*.json", "*chat_template*")
_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
#: Keys of tokenizer_config.json that are read here, or that change neither ids nor prompts.
_KNOWN_KEYS = {
    *_ROLES,
    *_TOKEN_LISTS,
    *("tokenizer_class", "added_tokens_decoder", "chat_template", "clean_up_tokenization_spaces", "errors"),
    *("model_max_length", "model_input_names", "padding_side", "truncation_side", "vocab_size"),
    *("backend", "is_local", "local_files_only"),
}
#: Keys that change nothing while they are off.
_SWITCHES = {"add_prefix_space", "add_bos_token", "add_eos_token", "split_special_tokens"}

_END = "<|endoftext|>"
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
_QWEN_SPLIT = {"type": "Split", "pattern": {"Regex": QWEN_PATTERN}, "behavior": "Isolated", "invert": False}


@dataclass(frozen=True)
class _Class:
    """One of transformers' tokenizer classes."""

    #: The models for which AutoTokenizer takes the class at its word.
    model_types: tuple[str, ...]
    default_tokens: dict[str, str]
    #: The steps that it puts in place of the file's, around a plain BPE model. None if it keeps the file's.
    steps: dict[str, Any] | None = None


_AS_SAVED = _Class(("llama", "gpt_oss", "glm4_moe"), {})
_CLASSES = {
    "PreTrainedTokenizerFast": _AS_SAVED,
    "TokenizersBackend": _AS_SAVED,
    "GPT2Tokenizer": _Class(
        ("gpt2", "llama"),
        {"bos_token": _END, "eos_token": _END, "unk_token": _END},
        {"normalizer": None, "pre_tokenizer": _BYTE_LEVEL},
    ),
    "Qwen2Tokenizer": _Class(
        ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
        {"eos_token": _END, "unk_token": _END, "pad_token": _END},
        {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [_QWEN_SPLIT, _BYTE_LEVEL | {"use_regex": False}],
            },
        },
    ),
}


@dataclass(frozen=True)
class SavedTokenizer:
    """The parts of a transformers tokenizer that a rollout needs, under transformers' names."""

    name_or_path: str
    backend_tokenizer: tokenizers.Tokenizer
    special_tokens_map: dict[str, str]
    chat_template: str | None
    eos_token_id: int | None
    unk_token_id: int | None


def read_saved(name: str) -> SavedTokenizer | None:
    """What AutoTokenizer would load for a model's name or folder, or None where that is not certain."""
    installed = tuple(int(part) for part in version("transformers").split(".")[:2])
    if not COMPARED_VERSIONS[0] <= installed <= COMPARED_VERSIONS[1]:
        return None
    try:
        return _read(name, model_folder(name, _FILES))
    except Exception:  # tokenizers raises this very class; AutoTokenizer will name what is wrong
        return None


def model_folder(name: str, patterns: Sequence[str]) -> Path:
    """A model's own folder, or the Hub's cache with the files that match. Raises OSError or ValueError."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Hidden(tqdm):
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"disable": True})  # type: ignore[no-untyped-call]

    return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=Hidden))


def parse_tokenizer_json(text: str | bytes) -> dict[str, Any]:
    """Leaves the vocabulary and the merges unparsed, as `msgspec.Raw`, since they are most of the file."""
    parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
    model = msgspec.json.decode(parts.pop("model"), type=dict[str, msgspec.Raw])
    config = {key: msgspec.json.decode(raw) for key, raw in parts.items()}
    config["model"] = {
        key: raw if key in ("vocab", "merges") else msgspec.json.decode(raw) for key, raw in model.items()
    }
    return config


def build_backend(config: dict[str, Any]) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_buffer(msgspec.json.encode(config))


def _read(name: str, folder: Path) -> SavedTokenizer | None:
    model_type = msgspec.json.decode((folder / "config.json").read_bytes())["model_type"]
    settings = msgspec.json.decode((folder / "tokenizer_config.json").read_bytes())
    kind = _CLASSES.get(settings.get("tokenizer_class", "GPT2Tokenizer" if model_type == "gpt2" else None))
    if kind is None or model_type not in kind.model_types or not _has_plain_settings(settings, folder):
        return None

    config = parse_tokenizer_json((folder / "tokenizer.json").read_bytes())
    roles = {role: settings.get(role, kind.default_tokens.get(role)) for role in _ROLES}
    special_tokens = {role: token for role, token in roles.items() if token is not None}
    if not _adds_no_token(settings, special_tokens, config["added_tokens"]):
        return None
    # Versions differ over which counts when the settings deny a token that the file adds to every text.
    if _wraps_texts(config["post_processor"]) and (kind.steps or not _SWITCHES.isdisjoint(settings)):
        return None
    if kind.steps:
        model = {"type": "BPE", "vocab": config["model"]["vocab"], "merges": config["model"]["merges"]}
        config |= kind.steps | {"model": model, "decoder": _BYTE_LEVEL}
    backend = build_backend(config | {"truncation": None, "padding": None})
    if any(backend.token_to_id(token["content"]) != token["id"] for token in config["added_tokens"]):
        return None

    template_file = folder / "chat_template.jinja"
    template = template_file.read_text("utf-8") if template_file.exists() else settings.get("chat_template")
    ids = {role: backend.token_to_id(token) for role, token in special_tokens.items()}
    return SavedTokenizer(name, backend, special_tokens, template, ids.get("eos_token"), ids.get("unk_token"))


def _has_plain_settings(settings: dict[str, Any], folder: Path) -> bool:
    unread = ["additional_chat_templates"]
    if "added_tokens_decoder" not in settings:
        unread += ["special_tokens_map.json", "added_tokens.json"]  # transformers then falls back on these
    return (
        all(key in _KNOWN_KEYS or (key in _SWITCHES and not value) for key, value in settings.items())
        and all(isinstance(settings.get(key), str | None) for key in (*_ROLES, "chat_template"))
        and all(isinstance(settings.get(key) or [], list) for key in _TOKEN_LISTS)
        and not any((folder / name).exists() for name in unread)
    )


def _adds_no_token(settings: dict[str, Any], roles: dict[str, str], added: list[dict[str, Any]]) -> bool:
    """Whether tokenizer.json has every token that the settings name, and in the same way."""
    by_id = {str(token["id"]): {key: token[key] for key in token.keys() - {"id"}} for token in added}
    special = [token["content"] for token in added if token["special"]]
    named = [*roles.values(), *(token for key in _TOKEN_LISTS for token in settings.get(key) or ())]
    return settings.get("added_tokens_decoder", by_id) == by_id and all(token in special for token in named)


def _wraps_texts(post_processor: dict[str, Any] | None) -> bool:
    match post_processor:
        case None | {"type": "ByteLevel"} | {"type": "TemplateProcessing", "single": [{"Sequence": _}]}:
            return False
    return True
