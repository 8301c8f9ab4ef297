import itertools
import json
import logging
from dataclasses import dataclass, field
from urllib.parse import quote

import pytest

from rollgym.core.secrets.hiding import hide, hide_known, remember, without_secrets

#: Stands for the secret in the cases below. It has no format that would give it away.
S = "plum-71-tart"
RANDOM = "q7Zr2LmX9vKd4TnB8wYc3HfJ"
# In pieces, so that no scanner takes this file for a leak.
FORMATS = [
    "sk-" + "proj-abcdefgh12345678abcdefgh",
    "ghp_" + "a" * 36,
    "github_pat_" + "b" * 40,
    "hf_" + "c" * 34,
    "AKIA" + "D" * 16,
    "xoxb-" + "1234567890-abcdefghij",
    "AIza" + "e" * 35,
    "eyJ" + "hbGciOiJub25lIn0.eyJzdWIiOiJhIn0.c2ln",
    "-----BEGIN RSA " + "PRIVATE KEY-----\nabc\ndef\n-----END RSA PRIVATE KEY-----",
    "rg-" + "0f" * 24,
]
NAMES = """openai_key github_token db_pass apiKey PGPASSWORD client_secret passphrase pwd token key auth
aws_secret_access_key OPENAI_API_KEY_2 api_key_prod gitlab_pat serper_keys credentials cookie smtp.pw"""
SETTINGS = [
    *({name: S} for name in NAMES.split()),
    {"keys": [S, "other-22-key"]},
    {"api_keys": {"openai": S}},
    {"search": {"backends": [{"name": "a", "access_token": S}]}},
    {"headers": {"Cookie": f"theme=dark; sid={S}"}},
    {"headers": {"Authorization": f"Bearer {S}"}},
    {"extra_headers": [["X-Tenant-Auth", S]]},
    {"header": [f"X-Api-Key: {S}"]},
    {"variables": [{"name": "DB_PASSWORD", "value": S}]},
    {"server": ["python", "server.py", "--token", S]},
    {"server": ["python", "server.py", f"--api-key={S}"]},
    {"server": ["curl", "-u", f"me:{S}"]},
    {"server": f"npx server --token {S} --port 1"},
    {"server": f"SERVICE_TOKEN={S} ./serve"},
    {"server": f"curl -H 'Authorization: Bearer {S}' localhost"},
    {"url": f"https://me:{S}@example.com/a"},
    {"url": f"https://{S}@example.com/a"},
    {"url": f"redis://:{S}@localhost:6379"},
    {"url": f"https://example.com/a?q=1&key={S}"},
    {"url": f"https://example.com/a?appid={S}"},
    {"headers": {"X-Tenant": S}},
    {"dsn": f"host=db user=me password={S} dbname=x"},
    {"dsn": f"host=db password='{S}'"},
    {"dsn": f"Server=db;Uid=me;Pwd={S};"},
    {"dsn": f"me:{S}@tcp(db:3306)/x"},
    {"body": json.dumps({"api_key": S})},
]
ERRORS = [
    *(f"bad key {key}." for key in FORMATS),
    f"cannot reach postgres://me:{S}@db/x",
    f"401 for url: https://example.com/a?q=1&api_key={S}",
    f"Command '['serve', '--token', '{S}']' returned 1",
    f"sent {{'Authorization': 'Bearer {S}'}}",
    f"sent {{'x-api-key': '{S}'}}",
    f"connect(host=db, password={S})",
]
ORDINARY = {
    "max_tokens": 4096,
    "tokens": 4096,
    "answer_key": "golden_answers_2",
    "sort_key": "created_at",
    "lookup_key": "title",
    "pass_k": [1, 10],
    "passing": "exact_match",
    "first_pass": "greedy",
    "eos_token": "<|im_end|>",
    "yes_token": "Yes",
    "tool_token": "<tool_call>",
    "stop_tokens": ["Observation:", "</s>"],
    "keywords": ["password", "reset-2fa"],
    "tokenizer": "Qwen/Qwen2.5-7B-Instruct",
    "architecture": "Qwen2ForSequenceClassification",
    "revision": "5f0b02c75b57c5855da9ae460ce51323ea669d8a",
    "api_key_env": "OPENAI_API_KEY",
    "password_file": "/run/secrets/db",
    "secret_word": "elephant",
    "api_key": None,
    "password": "",
    "use_auth_token": True,
    "url": "http://localhost:8000/users/@me",
    "scorer": "hf:org/model@main",
    "headers": {"Accept": "application/json"},
    "server": ["python", "server.py", "--max-tokens", "4096", "--no-auth", "data.db"],
    "prompt": "Find the secret: it is a word. Key: value. Use sorted(x, key=len), and password={password}.",
    "hint": "Basic arithmetic is enough. Call get(key='user_name').",
}


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_secret_in_a_setting_is_not_stored_and_becomes_known(settings):
    stored = without_secrets(settings)
    assert S not in json.dumps(stored) and without_secrets(stored) == stored
    assert hide_known(f"refused {S}.") == "refused [hidden]."


def test_ordinary_settings_stay_as_they_are():
    assert without_secrets(ORDINARY) == ORDINARY
    assert hide_known(text := json.dumps(ORDINARY)) is text


def test_only_the_secret_part_of_a_setting_is_hidden():
    given = {
        "dsn": f"host=db password={S} port=5",
        "url": "postgres://me:a/b@db:5/x",
        "hook": f"https://example.com/services/{RANDOM}?format=application/json&api-version=2024-02-01-preview",
        "command": ["serve", "--token", S, "--port", "5"],
        "pin": 4321,
    }
    assert without_secrets(given) == {
        "dsn": "host=db password=[hidden] port=5",
        "url": "postgres://[hidden]@db:5/x",
        "hook": "https://example.com/services/[hidden]?[hidden]",
        "command": ["serve", "--token", "[hidden]", "--port", "5"],
        "pin": "[hidden]",
    }
    assert hide_known(text := "application/json 2024-02-01-preview") is text


@pytest.mark.parametrize("key", [*FORMATS, RANDOM], ids=itertools.count())
def test_a_key_is_recognised_under_any_name(key):
    assert without_secrets({"thing": key}) == {"thing": "[hidden]"}


@pytest.mark.parametrize("error", ERRORS, ids=itertools.count())  # since pytest puts the id into a variable
def test_an_error_loses_even_a_secret_that_is_not_known(error):
    assert "[hidden]" in hide(error) and not any(secret in hide(error) for secret in (S, *FORMATS))
    assert hide_known(error) is error


@pytest.mark.parametrize(
    "value", ["1", "8000", "test", "EMPTY", "password", "postgres", "12345678", "/tmp/a1"]
)
def test_a_short_or_common_value_is_hidden_in_its_setting_only(value):
    assert without_secrets({"password": value, "other": value}) == {"password": "[hidden]", "other": value}
    assert hide(f"it is {value} here") == f"it is {value} here"


def test_a_short_secret_is_hidden_as_a_whole_word():
    remember({"password": "abc123"})
    assert hide_known(r"abc123 0xabc1234 'a\nabc123'") == r"[hidden] 0xabc1234 'a\n[hidden]'"


def test_a_secret_is_hidden_however_it_is_quoted_or_cut():
    remember({"password": (secret := "pä\"ss'w\\rd/with spaces+1")})
    for quoted in (repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe=""), secret[:20]):
        assert hide(f"<{quoted}>") == "<[hidden]>"


def test_the_values_of_secret_variables_are_known(monkeypatch):
    monkeypatch.setenv("WEATHER_TOKEN", S)
    monkeypatch.setenv("DATABASE_URL", "postgres://me:fig-90-jam@db/x")
    monkeypatch.setenv("PWD", "/home/me/project1")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert (
        hide_known(f"{S} fig-90-jam /home/me/project1 false") == "[hidden] [hidden] /home/me/project1 false"
    )
    monkeypatch.setenv("WEATHER_TOKEN", "rotated-55")
    assert without_secrets({"thing": "use rotated-55"}) == {"thing": "use [hidden]"}


def test_an_object_that_refers_to_itself_is_read_once():
    @dataclass
    class Client:
        token: str
        peers: list = field(default_factory=list)

    client = Client(S)
    client.peers.append(client)
    remember({"client": client})
    assert hide_known(S) == "[hidden]"


def test_our_log_lines_are_hidden_for_any_handler(caplog):
    remember({"api_key": S})
    logging.getLogger("rollgym.any").warning("100%% of %s", S, exc_info=ValueError(S))
    assert "100% of [hidden]" in caplog.text and "ValueError: [hidden]" in caplog.text
    assert S not in caplog.text


HEX = "9f8e7d6c5b4a39281706f5e4d3c2b1a0"


@pytest.mark.parametrize(
    "setting",
    [
        {"keys": {"search": HEX}},
        {"key_list": [HEX]},
        {"id_token": HEX},
        {"azure_primary_key": HEX},
        {"cache_pass": "Tr0ub4dor3"},
        {"dbpass": "Tr0ub4dor3"},
        {"githubtoken": "Tr0ub4dor3"},
        {"node": f"https://node.example/v3/{HEX}"},
    ],
)
def test_a_value_can_show_a_secret_whose_name_does_not(setting):
    assert HEX not in (stored := str(without_secrets(setting))) and "Tr0ub4dor3" not in stored


def test_the_name_of_a_column_is_no_secret():
    columns = {"title_key": "title", "messages_key": "conversations", "my_key": "item_title"}
    columns |= {
        "split_key": "test_2024",
        "model": "Qwen/Qwen2p5Coder7BInstructGPTQInt4",
        "two_pass": "auto",
        "monkey": "howler",
    }
    assert without_secrets(columns) == columns
