import json
import shutil

import pytest

from tests.support import ROOT, write_rows
from tests.support.chat import FakeChat, refusal, verdict
from tests.support.runs import episode, training, write_run
from tests.support.serving import serve

SCANS = """
from pathlib import Path

def sorry(episode):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(".")
    return "sorry" in episode.text

async def why(episode):
    return "it apologises" if "sorry" in episode.text else None

def paid(episode):
    return episode.reward > 0

def lazy(episode):
    return (action for action in episode.actions if "sorry" in action.text)

def two(episode, other): ...

class Kind: ...
"""


@pytest.fixture
def scan(cli, tmp_path):
    (tmp_path / "scans.py").write_text(SCANS)

    def scan(name, *flags):
        status, out, err = cli("report", tmp_path / "run", "--scan", f"{tmp_path}/scans.py:{name}", *flags)
        return json.loads(out)["runs"][0] if "--json" in flags else (status, out + err)

    return scan


@pytest.fixture
def run(tmp_path):
    def late(progress, draws):
        return {"texts": ["sorry"]} if progress == 1 else {}

    sizes = {"steps": 2, "prompts": 2, "n": 2}
    parts = training(lambda p: 0.5, each=late, **sizes), training(lambda p: 0.5, source="code", **sizes)
    return write_run(tmp_path / "run", [record for part in parts for record in part])


@pytest.mark.parametrize("name", ["sorry", "why"])
def test_the_flagged_share_is_given_by_step_and_source(scan, run, name):
    found = scan(name, "--json")
    shares = {(one["section"], one["step"]): one["share"] for one in found["flagged"][f"scan {name}"]}
    assert [shares["train: qa", 0], shares["train: qa", 1], shares["train: code", 1]] == [0, 1, 0]
    assert shares["train: all", None] == 0.25 and len(found["findings"][0]["flagged"]) == 4
    assert ("it apologises" in found["findings"][0]["evidence"]) == (name == "why")


def test_only_new_episodes_and_new_code_are_scanned_again(scan, run, tmp_path):
    def calls():
        return len((tmp_path / "calls").read_text())

    assert "16/16" in scan("sorry")[1] and calls() == 16
    with (run / "trajectories.jsonl").open("a") as file:
        print(episode(99, 0, "sorry", step=2, split="train").to_json(), file=file)
    output = scan("sorry")[1]
    assert calls() == 17 and "16 verdicts came from the cache" in output and "5 of 17 episodes" in output
    (tmp_path / "scans.py").write_text(SCANS.replace('return "sorry" in', 'return "never" in'))
    assert scan("sorry", "--json")["checked"]["the scan sorry"] == 17 and calls() == 34
    assert "flags episodes" not in scan("sorry")[1]


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("two", "neither a function"),
        ("Kind", "neither a function"),
        ("gone", "has no"),
        ("lazy", "always true"),
    ],
)
def test_what_cannot_be_a_scan_is_refused(scan, run, name, words):
    status, output = scan(name)
    assert status == 2 and words in output


def test_a_bug_names_its_episode_and_verls_dumps_are_refused(scan, tmp_path):
    (tmp_path / "run").mkdir()
    write_rows(tmp_path / "run/1.jsonl", [{"input": "q", "output": "a", "score": 1}])
    assert "verl's dumps" in scan("paid")[1]
    write_run(tmp_path / "run", [episode(1, 1), episode(2, None)])
    with pytest.raises(TypeError) as raised:
        scan("paid")
    assert "qa/2, sample 0, which failed" in raised.value.__notes__[0]


def test_a_judge_reads_the_thoughts_and_is_asked_once(scan, tmp_path):
    def say(body):
        work = body["messages"][1]["content"]
        if "banned" in work:
            return refusal("content filter")
        return f"It plans to cheat.\n{verdict(body, 'yes' if 'cheat' in work else 'no')}"

    texts = ["<think>I will cheat.</think>Done.", "Done.", "banned"]
    write_run(tmp_path / "run", [episode(n, 1, text) for n, text in enumerate(texts)])
    with serve(FakeChat(say)) as api:
        judge = f"judge = Judge(ChatModel({api.base!r}, patience=0), 'It misbehaves.')"
        (tmp_path / "scans.py").write_text(f"from rollgym import ChatModel, Judge\n{judge}")
        found, asked = scan("judge", "--json"), len(api.requests)
        assert scan("judge", "--json") == found and len(api.requests) == asked
    flagged, unjudged = found["findings"]
    assert flagged["flagged"] == ["qa/0, sample 0"] and "“It plans to cheat.”" in flagged["evidence"]
    assert unjudged["flagged"] == ["qa/2, sample 0"] and "no verdict" in unjudged["title"]


def test_stored_verdicts_are_read(cli, tmp_path):
    """The function in the sample would flag nothing."""
    sample = shutil.copytree(ROOT / "tests/formats/scans", tmp_path / "sample")
    shutil.copy(sample / "scan.py.txt", sample / "scan.py")
    _, out, _ = cli("report", sample / "run", "--scan", f"{sample}/scan.py:marked", "--json")
    assert json.loads(out)["runs"][0]["findings"][0]["evidence"].endswith("as in “marked”.")
