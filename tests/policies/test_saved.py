"""Holds our reader of saved tokenizers to AutoTokenizer. Run it before raising COMPARED_VERSIONS."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import tokenizers
from transformers import AutoTokenizer

from rollgym import InputError
from rollgym.policies import saved
from rollgym.policies.rendering import render_chat
from rollgym.policies.tokenizer import Tokenizer
from tests.support import CORPUS, QUESTIONS, SMOL, vocabularies
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang, searcher

TEXT = "<|im_start|>It's  12345 e\u0301té, 北京!\r\n\n\t  7 <think> x</think><|endoftext|> THEY'RE <|eot_id|>"
QUESTION = {"role": "user", "content": " Is 1 < 2, é?\n"}
CALL = {"type": "function", "function": {"name": "search", "arguments": {"query": "<é>", "k": None}}}
TOOL = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Finds <é>.",
        "parameters": {"type": "object", "properties": {"query": {"type": "string", "description": "It."}}},
    },
}
CHATS = [
    ([QUESTION], {"add_generation_prompt": True}),
    ([{"role": "system", "content": "Be brief."}, QUESTION], {"enable_thinking": False}),
    ([QUESTION, {"role": "assistant", "content": "<think>hm</think>Yes."}, QUESTION], {}),
    (
        [
            QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "A"},
        ],
        {"tools": [TOOL], "add_generation_prompt": True},
    ),
]


def behaviour(source):
    """Everything that decides a tokenizer's ids and prompts."""
    config = json.loads(source.backend_tokenizer.to_str())
    model = {key: value or None for key, value in config["model"].items()}
    encoded = source.backend_tokenizer.encode(TEXT)
    return [
        model,
        *(config[step] for step in ("added_tokens", "normalizer", "pre_tokenizer")),
        config["decoder"]["type"],
        encoded.ids,
        source.backend_tokenizer.decode(encoded.ids, False),
        (source.eos_token_id, source.unk_token_id, source.chat_template),
        {role: token for role, token in source.special_tokens_map.items() if role.endswith("_token")},
    ]


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
def test_a_published_tokenizer_is_read_as_auto_tokenizer_reads_it(name):
    assert behaviour(saved.read_saved(name)) == behaviour(AutoTokenizer.from_pretrained(name))


def small_vocabulary():
    """The start of SmolLM2's, which loads quickly."""
    config = json.loads(vocabularies.smol_json())
    vocabulary = {token: n for token, n in config["model"]["vocab"].items() if n < 600}
    merges = [pair for pair in config["model"]["merges"][:600] if "".join(pair) in vocabulary]
    return json.dumps(config | {"model": config["model"] | {"vocab": vocabulary, "merges": merges}})


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    folder, vocabulary = tmp_path_factory.mktemp("families"), small_vocabulary()
    for template in ("qwen3", "llama3_1"):
        vocabularies.family(template, vocabulary).save_pretrained(folder / template)
    return folder


def edited(source, folder, model_type, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return str(folder)


@pytest.mark.parametrize(
    "name, model_type", [(name, model) for name, kind in saved._CLASSES.items() for model in kind.model_types]
)
def test_each_known_class_is_read_as_auto_tokenizer_reads_it(families, tmp_path, name, model_type):
    template = "qwen3" if saved._CLASSES[name].steps else "llama3_1"
    folder = edited(families / template, tmp_path, model_type, tokenizer_class=name)
    assert behaviour(saved.read_saved(folder)) == behaviour(AutoTokenizer.from_pretrained(folder))


@pytest.mark.real
def test_qwens_whole_vocabulary_is_read_as_auto_tokenizer_reads_it(tmp_path):
    vocabularies.qwen().save_pretrained(tmp_path / "saved")
    folder = edited(tmp_path / "saved", tmp_path / "model", "qwen2", tokenizer_class="Qwen2Tokenizer")
    assert behaviour(saved.read_saved(folder)) == behaviour(AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(
    "template, model_type, settings",
    [
        ("qwen3", "qwen2", {}),
        ("qwen3", "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        ("qwen3", "qwen3", {"tokenizer_class": "Qwen2Tokenizer", "add_prefix_space": True}),
        ("qwen3", "llama", {"pad_token": "<new>"}),
        ("qwen3", "llama", {"eos_token": "</think>"}),
        ("qwen3", "llama", {"extra_special_tokens": ["<new>"]}),
        ("qwen3", "llama", {"image_token": "<new>"}),
        ("qwen3", "llama", {"added_tokens_decoder": {"999": {"content": "<new>", "special": True}}}),
        ("qwen3", "llama", {"split_special_tokens": True}),
        ("llama3_1", "llama", {"add_bos_token": False}),
    ],
)
def test_anything_else_is_left_to_auto_tokenizer(families, tmp_path, template, model_type, settings):
    folder = edited(families / template, tmp_path, model_type, **settings)
    assert saved.read_saved(folder) is None
    expected = AutoTokenizer.from_pretrained(folder).backend_tokenizer.to_str()
    whole = tokenizers.Tokenizer.from_str(expected)
    assert Tokenizer.load(folder).encode_prompt(TEXT) == whole.encode(TEXT, add_special_tokens=False).ids


def test_a_version_of_transformers_that_was_not_compared_is_asked_itself(monkeypatch):
    monkeypatch.setattr(saved, "version", lambda package: "5.999.0")
    assert saved.read_saved(SMOL) is None


def test_a_broken_file_is_named_as_before(families, tmp_path):
    folder = edited(families / "qwen3", tmp_path, "llama")
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(InputError, match="cannot load the tokenizer"):
        Tokenizer.load(folder)


def test_real_templates_render_as_in_transformers(families):
    source = AutoTokenizer.from_pretrained(families / "llama3_1")
    compared = 0
    for path in (Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"):
        if path.stem.endswith("_training") or not path.stem.startswith(("qwen", "llama", "g", "deepseek")):
            continue
        template = path.read_text()
        for messages, arguments in CHATS:
            if (ours := render_chat(template, source.special_tokens_map, messages, arguments)) is not None:
                theirs = source.apply_chat_template(
                    messages, chat_template=template, tokenize=False, **arguments
                )
                assert ours == theirs, path.name
                compared += 1
    assert compared > 80


@pytest.mark.parametrize(
    "message, arguments",
    [
        ({"role": "assistant", "content": "Well, "}, {"continue_final_message": True}),
        ({"role": "assistant", "content": "Yes.", "reasoning": "hm"}, {}),
        ({"role": "assistant", "content": "Yes.", "tool_calls": None}, {}),
        ({"role": "assistant", "content": "Yes."}, {"chat_template": "other"}),
    ],
)
def test_an_unusual_conversation_is_rendered_by_transformers(families, tmp_path, message, arguments):
    tokenizer = Tokenizer.load(edited(families / "qwen3", tmp_path, "llama"))
    assert render_chat(tokenizer.chat_template, {}, [QUESTION, message], arguments) is None
    ours = tokenizer.apply_chat_template([QUESTION, message], **arguments)
    assert ours == tokenizer.source.apply_chat_template([QUESTION, message], tokenize=False, **arguments)


def test_a_run_against_a_server_imports_neither_transformers_nor_torch(smol, tmp_path):
    with serve(FakeSGLang(smol, searcher(smol))) as server:
        run = ["run", "search-r1", "--tasks", QUESTIONS, "--set", f"retriever={CORPUS}", "--limit", "1"]
        command = [sys.executable, "-X", "importtime", "-m", "rollgym", *run, "--policy", server.url]
        done = subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert server.bodies and "tokenizers" in imported and not imported & {"torch", "transformers"}
