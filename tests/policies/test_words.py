import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgym.policies import byte_level
from rollgym.policies.tokenizer import Tokenizer
from tests.support import shared, vocabularies

PIECES = [
    *" \n\r\t\x1c\x85\xa0\u2003\u3000\u0301\u200b.,'>-1é北🙂",
    "  ",
    "\n\n",
    "'s",
    "'LL",
    "word",
    " Word",
    *"(_=\u0338",
    "1234",
    "e",
]


@pytest.fixture(scope="module", params=["smol", "qwen", "llama3"])
def tokenizer(request):
    if request.param != "llama3":
        return request.getfixturevalue(request.param)
    return Tokenizer(vocabularies.qwen(pattern=byte_level.LLAMA3_PATTERN))


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.characters(codec="utf-8")).map("".join))
def test_remembered_words_give_the_tokenizers_own_ids(tokenizer, text):
    assert tokenizer.encode_text(text) == tokenizer.source.encode(text)


def test_real_passages_get_the_tokenizers_own_ids_while_the_cache_overflows(tokenizer, monkeypatch):
    monkeypatch.setattr(byte_level, "_CAPACITY", 5000)
    lines = gzip.decompress(shared("data/search/corpus.jsonl.gz").read_bytes()).splitlines()[::20]
    passages = [json.loads(line)["contents"] for line in lines]
    assert list(map(tokenizer.encode_text, passages)) == tokenizer.source(passages)["input_ids"]
    assert 0 < len(tokenizer._words) <= 5000


def test_new_words_of_letters_and_known_punctuation_skip_the_tokenizers_pipeline(tokenizer, monkeypatch):
    tokenizer.encode_text("A start, then")
    monkeypatch.setattr(tokenizer, "_plain", None)
    text = "A zorbling Quuxish, blorp,"
    assert tokenizer.encode_text(text) == tokenizer.source.encode(text)


def test_an_added_word_is_still_found_inside_a_word():
    source = vocabularies.family("qwen3")
    source.add_tokens(["orbl"])
    assert Tokenizer(source).encode_text("a zorbling, b") == source.encode("a zorbling, b")


def test_a_vocabulary_with_tokens_across_spaces_is_not_cut():
    source = vocabularies.family("qwen3")
    source.add_tokens(["New York"])
    assert Tokenizer(source).encode_text("in New York") == source.encode("in New York")
