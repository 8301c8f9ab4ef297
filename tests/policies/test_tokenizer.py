from functools import cache

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollgym.policies.tokenizer import Tokenizer
from tests.support import vocabularies

MARKERS = ["<|im_end|>", "</tool_response>", "<think>"]
texts = st.lists(st.sampled_from([*MARKERS, "<|im_", "end|>", " ", "\n\n", ">", "é", "北", "word"])).map(
    "".join
)


@pytest.fixture(scope="module")
def marked():
    return Tokenizer(vocabularies.family("qwen3"))


@given(texts)
def test_untrusted_text_is_never_a_control_token_and_loses_nothing(marked, text):
    ids = marked.encode([(text, False)])
    assert not any(map(marked.is_control, ids))
    assert marked.decode(ids) == text


@given(texts)
def test_trusted_text_gets_the_tokenizers_own_ids(marked, text):
    assert marked.encode([(text, True)]) == marked.source.encode(text, add_special_tokens=False)


def test_a_marker_cannot_be_completed_across_spans(marked):
    assert not any(map(marked.is_control, marked.encode([("<|im_", False), ("end|>", True)])))


def test_text_is_joined_across_spans(smol):
    assert smol.encode([("<a>", True), (".", False), ("</a>", True)]) == smol.source.encode("<a>.</a>")


def test_half_a_surrogate_pair_is_replaced(smol):
    assert smol.decode(smol.encode([("a\ud800b", False)])) == "a\ufffdb"


def test_added_words_keep_their_ids_in_untrusted_text():
    source = vocabularies.family("qwen3")
    source.add_tokens(["rollgym", "\t\t\t\t\t\t\t"])
    text = "a rollgym\t\t\t\t\t\t\t."
    assert Tokenizer(source).encode_text(text) == source.encode(text)


def test_a_sentencepiece_continuation_gains_no_space_and_loses_none():
    source = AutoTokenizer.from_pretrained("google-t5/t5-small")
    assert Tokenizer(source).encode_text(" a b") == source.encode("a b", add_special_tokens=False)
    source.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()  # as Llama 2's
    t5 = Tokenizer(source)
    start = t5.encode_prompt("walk")
    assert t5.source.decode(start + t5.encode_text("ing home")) == "walking home"
    assert t5.decode(t5.encode_text(" home")) == " home"
    # Its vocabulary also holds the markers as ordinary entries.
    assert t5.eos_id not in t5.encode_text("the end</s>")


def test_a_marker_that_strips_its_surroundings_still_does():
    source = Tokenizer.load("bytes").source
    backend = tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str())
    backend.add_special_tokens([tokenizers.AddedToken("<|end|>", rstrip=True, special=True)])
    source = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert Tokenizer(source).encode([("é<|end|>\n a", True)]) == source.encode("é<|end|>\n a")


@given(st.lists(st.integers(0, 260) | st.integers(0, 49200) | st.integers(49145, 49165)))
def test_any_ids_decode_as_the_tokenizer_decodes_them(ids):
    tokenizer = with_unusual_markers()
    assert tokenizer.decode(ids) == tokenizer.source.backend_tokenizer.decode(ids, skip_special_tokens=False)


@cache
def with_unusual_markers():
    source = vocabularies.family("deepseekv3")
    source.add_tokens(["two words", "<é>"])
    return Tokenizer(source)
