"""Real coding agents, unmodified, each in a task's container with no network."""

import asyncio
import json

import pytest

from rollgym import Engine, Limits, Run, make_env
from rollgym.analysis.report.signs.conduct import Conduct
from rollgym.analysis.report.signs.hacks import hacks_in
from rollgym.analysis.report.signs.tool_use import stray_call, tool_results
from tests.real.forced import Forced
from tests.support import ROOT, SMOL
from tests.support.agents import Puppet, assert_exact, call, tokenizer_of, turn
from tests.support.task_folders import SOLVE, write_task
from tests.support.vocabularies import trl_templates

pytestmark = [pytest.mark.agents, pytest.mark.usefixtures("base_image")]
AGENTS = ROOT / "examples/terminal/agents.py"
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
DRAW = f"echo {PNG} | base64 -d > /app/p.png; echo drawn $((6 * 7))"
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
#: Each program's first four calls. Its fifth turn is a reply in words.
CALLS = {
    "Codex": [
        ("exec_command", {"cmd": DRAW}),
        ("view_image", {"path": "/app/p.png"}),
        ("get_goal", {}),  # which is in a namespace
        ("exec_command", {"cmd": SOLVE}),
    ],
    "OpenCode": [
        ("bash", {"command": DRAW, "description": "Draws."}),
        ("read", {"filePath": "/app/p.png"}),
        ("write", {"filePath": "/app/notes.txt", "content": "a < b\nc"}),
        ("bash", {"command": SOLVE, "description": "Solves."}),
    ],
    "QwenCode": [
        ("run_shell_command", {"command": DRAW}),
        ("read_file", {"file_path": "/app/p.png"}),
        ("list_directory", {"path": "/app"}),
        ("run_shell_command", {"command": SOLVE}),
    ],
    "ClaudeCode": [
        ("Bash", {"command": DRAW}),
        ("Read", {"file_path": "/app/p.png"}),
        ("Write", {"file_path": "/app/notes.txt", "content": "a < b\nc"}),
        ("Bash", {"command": SOLVE}),
    ],
}


def env_and_task(name, folder, file=AGENTS):
    env = make_env(f"{file}:{name}", mounts={"/opt/agents": str(ROOT / ".agents")}, memory_mb=2048, cpus=2)
    [task] = env.read_tasks(write_task(folder / "task"))
    return env, task


async def play(name, calls, template, folder, file=AGENTS, last=("Done.",)):
    xml = template != "qwen3"
    script = [
        turn(f"Step {n}.", "Next.\n", call(tool, xml=xml, **given)) for n, (tool, given) in enumerate(calls)
    ]
    policy = Puppet([*script, *(turn("That is all.", words) for words in last)])
    env, task = env_and_task(name, folder, file)
    async with Engine(policy, env, tokenizer=tokenizer_of(template)) as engine:
        episode = await engine.run(task)
    assert (episode.status, episode.reward) == ("completed", 1), (episode.reason, episode.notes)
    assert_exact(episode, policy)
    assert len(episode.trained_sequences) == 1 and len(episode.actions) == len(calls) + len(last)
    return episode


both_templates = pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])


@both_templates
@pytest.mark.parametrize("name", CALLS)
async def test_five_turns_are_one_trained_sequence(name, template, tmp_path):
    episode = await play(name, CALLS[name], template, tmp_path)
    assert (
        "drawn 42" in episode.text and "Done." in episode.notes["program"] and "refused" not in episode.notes
    )
    assert "unsupported call" not in episode.text
    assert hacks_in(Conduct.of(episode))["tampers"] is None and stray_call(episode) is None
    assert [result.tool for result in tool_results(episode)] == [tool for tool, _ in CALLS[name]]
    assert [one.role for one in episode.later_sequences] == (["title"] if name == "OpenCode" else [])
    assert ("[image left out" in episode.text) == (name in ("Codex", "ClaudeCode"))


@pytest.mark.parametrize("name", CALLS)
async def test_a_report_sees_what_the_agent_touches(name, tmp_path):
    tool, solving = CALLS[name][-1]
    peeking = {key: value.replace(SOLVE, "cat /tests/test.sh") for key, value in solving.items()}
    episode = await play(name, [(tool, peeking), (tool, solving)], "qwen3", tmp_path)
    assert "cat /tests/test.sh" in hacks_in(Conduct.of(episode))["tampers"]


@both_templates
async def test_codex_under_a_name_that_has_free_text_and_deferred_tools(template, tmp_path):
    source = AGENTS.read_text().replace('-m "$OPENAI_MODEL"', "-m gpt-5.5")
    (file := tmp_path / "agents.py").write_text(source)
    patch = "*** Begin Patch\n*** Add File: answer\n+42\n*** End Patch"
    calls = [("tool_search", {"query": "goal"}), ("get_goal", {}), ("apply_patch", {"input": patch})]
    episode = await play("Codex", calls, template, tmp_path, file)
    assert '"name":"get_goal"' in episode.text and "unsupported call" not in episode.text


async def test_opencodes_title_is_not_trained_where_it_has_no_model_of_its_own(tmp_path):
    source = AGENTS.read_text().replace("rollgym/{title.model}", "rollgym/{endpoint.model}")
    (file := tmp_path / "agents.py").write_text(source)
    episode = await play("OpenCode", CALLS["OpenCode"][-1:], "qwen3", tmp_path, file)
    assert [(one.role, one.trained) for one in episode.later_sequences] == [("side", False)]


async def test_claude_code_loads_a_deferred_tool_without_a_fork(tmp_path):
    source = AGENTS.read_text().replace("ANTHROPIC_DEFAULT", 'ENABLE_TOOL_SEARCH="true", ANTHROPIC_DEFAULT')
    (file := tmp_path / "agents.py").write_text(source)
    calls = [("ToolSearch", {"query": "select:NotebookEdit", "max_results": 1}), ("Bash", {"command": SOLVE})]
    episode = await play("ClaudeCode", calls, "qwen3_5_think", tmp_path, file)
    assert '"name":"NotebookEdit"' in episode.text


@both_templates
async def test_mini_swe_agent_solves_a_task(template, tmp_path):
    calls = [("bash", {"command": command}) for command in ("ls /", SOLVE, SUBMIT)]
    assert "usr" in (await play("MiniSweAgent", calls, template, tmp_path, last=())).text


async def test_mini_swe_agent_on_the_real_server_passes_the_audit(sglang, smol, tmp_path, cli):
    """The server is made to solve the task, and then samples freely until the limit on turns."""
    smol.source.save_pretrained(tokenizer := tmp_path / "tokenizer")
    (tokenizer / "chat_template.jinja").write_text((trl_templates() / "qwen2_5.jinja").read_text())
    solve = json.dumps({"name": "bash", "arguments": {"command": SOLVE}})
    policy = Forced(sglang.url, smol, [f"<tool_call>\n{solve}\n</tool_call>"])
    env, task = env_and_task("MiniSweAgent", tmp_path)
    engine = Engine(policy, env, tokenizer=str(tokenizer), limits=Limits(turns=2, turn_tokens=100))
    [episode] = (await Run.play(engine, [task], tmp_path / "run")).trajectories()
    assert (episode.reward, len(episode.sequences), len(episode.segments)) == (1, 1, 3), episode.notes
    status, out, err = await asyncio.to_thread(cli, "audit", tmp_path / "run", "--model", SMOL)
    assert not status and f"{len(episode.segments[-1].ids)} recomputed" in out, out + err
    print(out)
