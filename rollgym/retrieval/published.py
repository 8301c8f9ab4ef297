"""Reads how an encoder is meant to be used, from the files that it publishes for Sentence Transformers."""

import re
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from huggingface_hub import hf_hub_download

from rollgym.errors import InputError, first_line

T = TypeVar("T")
_MOST_TOKENS = 512
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
#: E5 gives its prefixes only in prose, so nothing but its name can tell: on the Hub, or as a folder.
_E5 = re.compile(r"(^|/|--)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?(/snapshots/\w+)?$", re.I)


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Usage(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    similarity_fn_name: Literal["cosine", "dot", "euclidean", "manhattan"] | None = None

    def prompt(self, *names: str) -> str:
        return next(filter(None, map(self.prompts.get, (*names, self.default_prompt_name or ""))), "")


class _Lengths(msgspec.Struct):
    max_seq_length: int | None = None


def published_settings(model: str, *, own_pooling: bool = True) -> dict[str, Any]:
    """Fields for an `Encoding`. With `own_pooling`, an encoder whose layers we cannot run is refused."""
    usage = _read(model, "config_sentence_transformers.json", _Usage) or _Usage()
    query, passage = usage.prompt("query"), usage.prompt("document", "passage", "corpus")
    if not (query or passage) and _E5.search(Path(model).absolute().as_posix()):
        query, passage = "query: ", "passage: "
    modules = _read(model, "modules.json", list[_Module]) or []
    layers = {module.type.rpartition(".")[2]: module.path for module in modules}
    lengths = _read(model, "sentence_bert_config.json", _Lengths) or _Lengths()
    settings = {
        "query_prefix": query,
        "passage_prefix": passage,
        "normalize": "Normalize" in layers or usage.similarity_fn_name != "dot",
        "max_tokens": min(lengths.max_seq_length or _MOST_TOKENS, _MOST_TOKENS),
    }
    if own_pooling and layers:
        settings["pooling"] = _pooling(model, layers, prefixed=bool(query or passage))
    return settings


def _pooling(model: str, layers: dict[str, str], *, prefixed: bool) -> str:
    config = _read(model, f"{layers.get('Pooling', '1_Pooling')}/config.json", dict[str, Any]) or {}
    flagged = [name.removeprefix("pooling_mode_") for name, value in config.items() if value is True]
    mode = (
        config.get("pooling_mode") or "+".join(name for name in flagged if name != "include_prompt") or "mean"
    )
    pooling = _POOLINGS.get(str(mode))
    if others := sorted(layers.keys() - {"Transformer", "Pooling", "Normalize"}):
        need = f"a {others[0]} layer"
    elif pooling is None:
        need = f"{mode} pooling"
    elif pooling == "mean" and prefixed and config.get("include_prompt") is False:
        need = "a mean that leaves out the prefix"
    else:
        return pooling
    raise InputError(
        f"the encoder {model} needs {need}, which rollgym lacks. "
        "Choose another, or name a --pooling to use anyway"
    )


def _read(model: str, name: str, kind: type[T]) -> T | None:
    """None if the encoder has no such file. That it cannot be found at all shows when it is loaded."""
    try:
        path = Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))
        data = path.read_bytes()
    except (OSError, ValueError):
        return None
    try:
        return msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"cannot read {name} of the encoder {model}: {first_line(error)}") from None
