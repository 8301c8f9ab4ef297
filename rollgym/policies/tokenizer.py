"""Text to ids and back, with a line between text that may hold control tokens and text that may not."""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import msgspec
import tokenizers

from rollgym.core.seeds import short_digest
from rollgym.core.task import valid_text
from rollgym.errors import InputError, first_line
from rollgym.policies.byte_level import TokenBytes, WordCache, cuts_at_spaces
from rollgym.policies.rendering import render_chat
from rollgym.policies.saved import SavedTokenizer, build_backend, parse_tokenizer_json, read_saved

_ORDINARY = re.compile(r"[\w\s]+")


class Control(NamedTuple):
    """A control token's place in some text."""

    start: int
    end: int
    id: int


class Tokenizer:
    """Wraps a transformers tokenizer, which stays available as `source`.

    Control tokens are the special ones, and added ones that look like markers (`</tool_response>`).
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self.name = str(getattr(source, "name_or_path", ""))
        if not hasattr(source, "backend_tokenizer"):
            raise InputError(f"the tokenizer {self.name!r} has no tokenizer.json, which rollgym needs")
        config = parse_tokenizer_json(source.backend_tokenizer.to_str())
        config |= {"truncation": None, "padding": None}
        # The caller's own backend is copied, since transformers switches its truncation on and off.
        self._whole = (
            source.backend_tokenizer if isinstance(source, SavedTokenizer) else build_backend(config)
        )
        self._controls = {
            token_id: token
            for token_id, token in self._whole.get_added_tokens_decoder().items()
            if token.special or not _ORDINARY.fullmatch(token.content)
        }
        plain = _continuing_without(self._controls.keys(), config)
        if plain["added_tokens"]:
            self._plain = build_backend(plain)
        else:  # sharing the model saves parsing its vocabulary again
            self._plain = build_backend(plain | {"model": {"type": "BPE", "vocab": {}, "merges": []}})
            self._plain.model = self._whole.model
        byte_level = (config["decoder"] or {}).get("type") == "ByteLevel"
        self._spellings = TokenBytes(self._whole.id_to_token) if byte_level else None
        self._words = None
        if self._spellings is not None and cuts_at_spaces(plain):
            self._model = self._plain.model
            merge = None if plain["added_tokens"] else self._merge
            self._words = WordCache(self._encode_plain, self._spellings, merge)
        self._forbidden = self._controls.keys() - {source.unk_token_id}
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._finder.add_tokens(list(self._controls.values()))
        self._found_ids = {self._finder.token_to_id(t.content): n for n, t in self._controls.items()}
        initials = sorted({re.escape(token.content[0]) for token in self._controls.values()})
        self._control_initial = re.compile("|".join(initials))
        self._split_markup = lru_cache(256)(self._split)
        # Decoders strip the space that a text starts with, so ids are decoded behind a known token.
        self._anchor = self._plain.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._whole.decode(self._anchor, False))
        self.size: int = max(self._whole.get_vocab().values()) + 1
        # With one object for each id, a long context takes a fifth of the memory and is quick to copy.
        self._shared_ids = list(range(self.size))
        self.eos_id: int | None = source.eos_token_id

    @classmethod
    def load(cls, name: Any) -> "Tokenizer":
        """From a model's name or folder, or from a transformers tokenizer."""
        if isinstance(name, Tokenizer):
            return name
        if hasattr(name, "convert_ids_to_tokens"):
            return cls(name)
        if name == BYTES:
            return cls(_byte_tokenizer())
        return cls(read_saved(str(name)) or _auto_tokenizer(str(name)))

    @property
    def source(self) -> Any:
        """The transformers tokenizer. Asking for it may import transformers, which takes seconds."""
        if isinstance(self._source, SavedTokenizer):
            self._source = _auto_tokenizer(self.name)
        return self._source

    @property
    def chat_template(self) -> Any:
        """The template's text, several by name, or None."""
        return self._source.chat_template

    @property
    def control_texts(self) -> list[str]:
        return [token.content for token in self._controls.values()]

    def apply_chat_template(
        self, messages: Sequence[dict[str, Any]], *, stand_in: bool = False, **arguments: Any
    ) -> str:
        """The text that transformers' method of this name gives.

        A `stand_in` conversation only shows the template's markers, so its thoughts need no transformers.
        """
        saved = self._source
        if isinstance(saved, SavedTokenizer) and saved.chat_template:
            text = render_chat(saved.chat_template, saved.special_tokens_map, messages, arguments, stand_in)
            if text is not None:
                return text
        return str(self.source.apply_chat_template(messages, tokenize=False, **arguments))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give each id the same meaning."""
        vocabulary = self._whole.get_vocab()
        entries = [(token, vocabulary[token]) for token in sorted(vocabulary)]
        return short_digest(json.dumps(entries).encode())

    def decode(self, ids: Sequence[int]) -> str:
        if self._spellings is not None:
            return self._spellings.decode(ids)
        return str(self._whole.decode([*self._anchor, *ids], False)[self._anchor_length :])

    def encode_prompt(self, text: str, *, add_bos: bool = False) -> list[int]:
        """The start of a sequence. With `add_bos`, it gets the tokenizer's BOS unless it has it already."""
        ids: list[int] = self._whole.encode(valid_text(text), add_special_tokens=False).ids
        return self._bos + ids if add_bos and ids[: len(self._bos)] != self._bos else ids

    def encode(self, spans: Iterable[tuple[str, bool]]) -> list[int]:
        """A continuation, from (text, trusted) spans. A control token must lie within one trusted span.

        Text is joined across spans, so the ids are those that the tokenizer gives the whole.
        """
        ids: list[int] = []
        pending = ""
        for text, trusted in spans:
            for piece in self._split_markup(text) if trusted else (text,):
                if isinstance(piece, str):
                    pending += piece
                else:
                    ids += self.encode_text(pending)
                    ids.append(piece)
                    pending = ""
        return ids + self.encode_text(pending)

    def encode_text(self, text: str) -> list[int]:
        """A continuation that holds no control token, whatever it spells."""
        return self._encode_plain(text) if self._words is None else self._words.encode(text)

    def _encode_plain(self, text: str) -> list[int]:
        if not text:
            return []
        try:
            ids: list[int] = self._plain.encode(text, add_special_tokens=False).ids
        except TypeError:
            return self._encode_plain(valid_text(text))
        if self._forbidden.isdisjoint(ids):
            return list(map(self._shared_ids.__getitem__, ids))
        # Some vocabularies hold their markers as ordinary entries too. Halving finds and breaks them.
        half = len(text) // 2
        return self._encode_plain(text[:half]) + self._encode_plain(text[half:]) if half else []

    def _merge(self, piece: str) -> list[int]:
        """The ids of one piece in GPT-2's alphabet, without the normalising, splitting and offsets."""
        ids = [self._shared_ids[token.id] for token in self._model.tokenize(piece)]
        return ids if self._forbidden.isdisjoint(ids) else self._encode_plain(self.decode(ids))

    def single_id(self, marker: str) -> int | None:
        """The id of a control token that is exactly this text."""
        token: int | None = self._whole.token_to_id(marker)
        return token if token in self._controls else None

    def special_id(self, role: str) -> int | None:
        """The id of the token with a role such as "pad_token", if there is one."""
        text = self._source.special_tokens_map.get(role)
        return None if text is None else self.single_id(text)

    def is_control(self, token: int) -> bool:
        return token in self._controls

    def find_controls(self, text: str) -> list[Control]:
        if not self._control_initial.search(text):
            return []
        found = self._finder.encode(valid_text(text), add_special_tokens=False)
        return [
            Control(at[0], at[1], self._found_ids[n])
            for n, at in zip(found.ids, found.offsets, strict=True)
            if n
        ]

    def _split(self, markup: str) -> tuple[str | int, ...]:
        pieces: list[str | int] = []
        at = 0
        for control in self.find_controls(markup):
            pieces += [markup[at : control.start], control.id]
            at = control.end
        return (*pieces, markup[at:])

    @cached_property
    def _bos(self) -> list[int]:
        with_bos = self._whole.encode("a", add_special_tokens=True)
        return list(with_bos.ids[: with_bos.special_tokens_mask.index(0)])


def _is_not_torch_advice(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("PyTorch was not found")


# transformers says this as it is imported, though a tokenizer needs no PyTorch.
logging.getLogger("transformers").addFilter(_is_not_torch_advice)


def _auto_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the tokenizer {name!r}: {first_line(error)}") from None


def _continuing_without(controls: Iterable[int], config: dict[str, Any]) -> dict[str, Any]:
    """A copy that matches none of `controls`, and puts no space in front of a text as if it came first."""
    dropped = set(controls)
    kept = [token for token in config["added_tokens"] if token["id"] not in dropped]
    model = config["model"]
    vocabulary = msgspec.json.decode(model["vocab"]) if kept else None
    if isinstance(vocabulary, dict):
        # Added tokens that the vocabulary lacks would be numbered anew, now that there are gaps.
        model = model | {"vocab": {token["content"]: token["id"] for token in kept} | vocabulary}
    elif vocabulary is not None:
        kept = [token for token in kept if token["id"] < len(vocabulary)]
    steps = {name: _without_prefix(config[name]) for name in ("normalizer", "pre_tokenizer")}
    changes = steps | {"added_tokens": kept, "model": model, "post_processor": None}
    return config | changes


def _without_prefix(step: Any) -> Any:
    match step:
        case {"pretokenizers": [{"type": "WhitespaceSplit"}, *_]}:
            return step  # here the prefix is all that separates words
        case {"type": "Prepend"}:
            return {"type": "Sequence", "normalizers": []}
        case {"type": "Metaspace"}:
            return {key: step[key] for key in ("type", "replacement", "split")} | {"prepend_scheme": "never"}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return step | {"add_prefix_space": False}
        case {"type": "Sequence"}:
            return {k: list(map(_without_prefix, v)) if isinstance(v, list) else v for k, v in step.items()}
    return step


#: The name of a built-in tokenizer with one id for each byte, for scripts that need no model.
BYTES = "bytes"
_BYTES_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _byte_tokenizer() -> Any:
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_BYTES_TEMPLATE, name_or_path=BYTES
    )
