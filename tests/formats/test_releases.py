"""What each release stored opens and resumes. Never change the files in releases/; add a migration.

A folder in releases/ is named for the commit whose code wrote it, in a copy of releases/project. Only that
copy's path was changed, to /project. `python -m tests.formats.test_releases COMMIT` writes another.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest

from rollgym import Run, Trajectory
from rollgym.policies.tokenizer import Tokenizer
from tests.support import ROOT, SMOL, chat, read_run, vocabularies, write_rows
from tests.support.replay import spell
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang
from tests.trainers.conftest import close_players  # noqa: F401

STORED = Path(__file__).with_name("releases")
RELEASES = sorted(folder.name for folder in STORED.iterdir() if folder.name != "project")
DESK = "desk.py:Desk --tasks tasks.jsonl"
SCORER = "--scorer desk.py:length --scorer-weight 0.25"
SHAPES = "--shape overlong_penalty(limit=256,buffer=128) --shape desk.py:halved"
RUNS = {
    "scorer": f"{DESK} --policy script:tags.jsonl {SCORER}",
    "step-search": f"{DESK} --policy script:tags.jsonl {SCORER} --step-beam 2 --expand 2",
    "native": f"{DESK} --policy script:native.jsonl --tokenizer qwen --calls hermes",
    "mix": "mix --set routes=routes.yaml --tasks mixed.jsonl --policy script:tags.jsonl",
    "agent": "desk.py:Agent --tasks tasks.jsonl --policy script:tags.jsonl",
    "shapes": f"{DESK} --policy script:tags.jsonl {SHAPES}",
    "long": f"{DESK} --policy script:long.jsonl --max-context 800 --when-full drop_results",
    "chat-api": f"{DESK} --policy openai:URL --calls auto",
}
STORED_RUNS = [(release, name) for release in RELEASES for name in RUNS if (STORED / release / name).exists()]
ANSWER = "<answer>Corvane</answer>"


def set_up_project(folder):
    shutil.copytree(STORED / "project", folder, dirs_exist_ok=True)
    for code in folder.glob("*.py.txt"):
        code.rename(code.with_suffix(""))
    template = (vocabularies.trl_templates() / "qwen2_5.jinja").read_text()
    tokenizer = vocabularies.for_template(template)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(folder / "qwen")


@contextmanager
def command_for(release, name):
    looking = {"content": "Hm.", "tool_calls": [chat.call("look", '{"thing": "oak"}')]}
    with serve(chat.FakeChat(chat.turns(looking, ANSWER))) as api:
        yield f"run {RUNS[name].replace('URL', api.base)} -n 2 --seed 0 --out {release}/{name}".split()


def model_server(tokenizer):
    return serve(FakeSGLang(tokenizer, lambda body: spell(tokenizer, ANSWER)))


#: Those that the stored releases did not have.
LATER_METRICS = ("broken_calls",)


def outcomes(episodes):
    def sequences(episode):
        return [
            [one["prompt_ids"], one["response_ids"], one["loss_mask"], [s["text"] for s in one["segments"]]]
            for one in (episode, *episode.get("later_sequences", ()))
        ]

    def metrics(episode):
        return {name: value for name, value in episode["metrics"].items() if name not in LATER_METRICS}

    return {
        (e["source"], e["sample"]): (e["status"], e["reward"], metrics(e), sequences(e)) for e in episodes
    }


@pytest.fixture(scope="module", autouse=True)
def project(tmp_path_factory):
    """One copy for all tests, since each changes only a folder of its own."""
    folder = tmp_path_factory.mktemp("project")
    set_up_project(folder)
    for release in RELEASES:
        shutil.copytree(STORED / release, folder / release)
    with chdir(folder):
        yield


@pytest.mark.parametrize(("release", "name"), STORED_RUNS)
def test_a_run_opens_and_its_missing_episode_is_played_as_before(cli, release, name):
    folder = Path(release, name)
    episodes = read_run(folder)
    opened = [json.loads(episode.to_json()) for episode in Run(folder).trajectories()]
    assert outcomes(opened) == outcomes(episodes)
    assert cli("report", folder, "--json")[0] == 0
    assert cli("export", folder, "--as", "messages", "--out", f"{release}-{name}.jsonl")[0] == 0

    write_rows(folder / "trajectories.jsonl", episodes[:-1])
    with command_for(release, name) as command:
        status, _, err = cli(*command)
    assert status == 0, err
    resumed = read_run(folder)
    assert len(resumed) == len(episodes) and outcomes(resumed) == outcomes(episodes)
    assert name == "chat-api" or "audit passed" in cli("audit", folder)[1]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.usefixtures("close_players")
async def test_a_training_record_takes_further_episodes(cli, smol, release):
    folder = Path(release, "record")
    with model_server(smol) as server:
        await runpy.run_path("programs.py")["train"](server.url, str(folder), group=1)
    episodes = read_run(folder)
    assert [(e["group"], e["split"], e["reward"]) for e in episodes] == [(g, "train", 1) for g in "0011"]
    assert len({str(episode["prompt_ids"] + episode["response_ids"]) for episode in episodes}) == 1
    assert "audit passed: 4 episodes" in cli("audit", folder)[1]
    assert cli("report", folder, "--json")[0] == 0


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["tags", "native", "search"])
async def test_a_saved_episode_goes_on_in_mid_turn(release, name):
    play = runpy.run_path("programs.py")["play"]
    saved = Trajectory.from_json(Path(release, f"aborted-{name}.json").read_text())
    resumed, unbroken = await play(name, resume=saved.masked()), await play(name)
    assert (resumed.prompt_ids, resumed.response_ids) == (unbroken.prompt_ids, unbroken.response_ids)
    assert (resumed.reward, resumed.metrics) == (1, unbroken.metrics)
    # Had it started over, the old tokens would be trained.
    assert sum(resumed.loss_mask) == sum(unbroken.loss_mask) - sum(saved.loss_mask) < sum(unbroken.loss_mask)


def write(release, code, project):
    """Has the release's own code write each run that it can."""
    archive = subprocess.run(
        ["git", "archive", release, "rollgym"], cwd=ROOT, capture_output=True, check=True
    )
    subprocess.run(["tar", "-x", "-C", code], input=archive.stdout, check=True)
    # The first release sent its requests through a package that is no longer a dependency.
    (code / "httpx_aiohttp.py").write_text("from httpx import AsyncHTTPTransport as AiohttpTransport")
    set_up_project(project)
    (project / release).mkdir()
    as_release = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(code)}}
    for name in RUNS:
        with command_for(release, name) as command:
            if subprocess.run([sys.executable, "-m", "rollgym", *command], **as_release).returncode:
                print(f"{release} cannot write {name}")
                shutil.rmtree(project / release / name, ignore_errors=True)
    with model_server(Tokenizer.load(SMOL)) as server:
        subprocess.run([sys.executable, "programs.py", release, server.url], check=True, **as_release)
    for path in (project / release).rglob("*.json"):
        path.write_text(path.read_text().replace(str(project), "/project"))
    shutil.copytree(project / release, STORED / release, ignore=shutil.ignore_patterns(".lock", ".writers"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as copy:
        write(sys.argv[1], Path(code), Path(copy).resolve())
