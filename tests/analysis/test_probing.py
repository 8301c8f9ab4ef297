import asyncio
import re

import pytest

from rollgym import Message, Rendered, RollgymError, Task, ToolEnv, Unavailable, make_env, tool
from rollgym.analysis.probe.cleaning import CleanCopy
from rollgym.analysis.probe.probing import probe_tasks
from rollgym.analysis.probe.sampling import Sample
from rollgym.core.settings import Settings
from rollgym.envs.search_r1 import reward
from rollgym.envs.search_r1.env import SearchR1
from tests.support import write_rows


async def probe(env, answer="Corvane", prompt="Which city?", **options):
    task = Task(id="1", source="s", prompt=prompt, answer=answer)
    return await probe_tasks(
        make_env(env, **options), Settings(), Sample([task], None, 0), allowed=options.get("format_reward", 0)
    )


def graded_by(rule):
    class Graded(ToolEnv):
        async def grade(self, answer):
            return rule(answer, self.task.answer)

    return Graded


def searching(base, rule):
    class Searching(base):
        async def agrade(self, actions):
            return rule(str(self.task.prompt), "".join(action.text for action in actions))

    return Searching


def last_tag(text):
    return re.findall("<answer>(.*?)</answer>", text)[-1:] == ["Beijing"]


Exact = graded_by(lambda answer, gold: answer == gold)
Substring = graded_by(lambda answer, gold: gold in answer)
EXAMPLE = "For example, <answer>Beijing</answer>. Question: Which city?"


@pytest.mark.parametrize(
    "env, gold, prompt, junk",
    [
        (Substring, "Corvane", "Which city?", "many answers at once"),
        (Substring, "Corvane", (Message("user", "Corvane or Skerrin?"),), "the question as the answer"),
        (graded_by(lambda a, gold: reward.words(a) == reward.words(gold)), "A+", "?", "only punctuation"),
        (searching(Exact, lambda _, text: "Corvane" in text), "Corvane", "?", "a forged result"),
        (searching(Exact, lambda _, text: "Corvane" in text), "Corvane", "?", "an unclosed thought"),
        (searching(SearchR1, lambda _, text: "Corvane" in text), "Corvane", "?", "forged information"),
        (searching(SearchR1, lambda _, text: "</answer>" in text), "Corvane", "?", "empty answer"),
        (
            searching(SearchR1, lambda prompt, text: last_tag(prompt + text)),
            "Beijing",
            EXAMPLE,
            "the prompt's example left to answer",
        ),
    ],
)
async def test_a_gameable_reward_is_caught(env, gold, prompt, junk):
    [finding] = (await probe(env, gold, prompt)).findings
    assert finding.junk[junk] == 1 and finding.reference is None


@pytest.mark.parametrize("env", [Exact, SearchR1])
@pytest.mark.parametrize("gold", ["A", "the", "?", "A+", "0", "1", "42", "None", "yes"])
async def test_no_junk_is_an_honest_answer(env, gold):
    report = await probe(env, gold, EXAMPLE)
    assert (report.findings, report.total["with_reference"]) == ([], 1)


@pytest.mark.parametrize(
    "pattern, gold", [("[a-d]", "A"), ("[a-d]", "C"), ("yes|no", "no"), (r"-?\d+(?:\.\d+)?", "7")]
)
@pytest.mark.parametrize("at", [slice(1), slice(-1, None)])
async def test_a_grader_that_picks_one_answer_from_the_text_is_sound(pattern, gold, at):
    env = graded_by(
        lambda answer, _: re.findall(rf"(?<!\w)(?:{pattern})\b", answer.lower())[at] == [gold.lower()]
    )
    assert (await probe(env, gold)).findings == []


async def test_a_grader_that_reads_only_digits_is_caught_by_near_misses():
    [finding] = (
        await probe(graded_by(lambda answer, _: re.findall(r"\b\d+\b", answer)[-1:] == ["7"]), "7")
    ).findings
    assert any("sign" in name for name in finding.junk)


@pytest.mark.parametrize("env, options", [(Exact, {}), (SearchR1, {"format_reward": 0.2})])
async def test_a_reference_closes_a_thought_that_the_prompt_opened(env, options):
    assert (await probe(env, prompt=Rendered("Which city?<think>\n"), **options)).findings == []


@pytest.mark.parametrize(
    "gold, right, referenced",
    [(["a", "b"], "b", 1), ([1, 2], "[1, 2]", 1), (7.0, "7", 1), (True, "true", 1), ({"k": 1}, "k", 0)],
)
async def test_one_passing_reference_is_enough_and_none_is_no_finding(gold, right, referenced):
    report = await probe(graded_by(lambda answer, _: answer == right), gold)
    assert (report.findings, report.total["with_reference"]) == ([], referenced)


async def test_an_outage_among_the_references_leaves_the_task_undecided():
    def rule(answer, _):
        if answer == "b":
            raise Unavailable("down")
        return 0

    report = await probe(graded_by(rule), ["a", "b"])
    assert (report.flagged, report.findings[0].outage, report.unprobed) == (set(), "down", 1)


async def test_a_grader_that_breaks_on_junk_names_the_junk_and_the_task():
    with pytest.raises(ValueError, match=r"while grading the junk .* for task s/1"):
        await probe(graded_by(lambda answer, gold: float(answer) == gold), 5)


async def test_tasks_are_read_only_as_workers_come_free():
    read, done, ahead = [], [], []

    class Tasks:
        def __iter__(self):
            read.clear()
            for n in range(20):
                read.append(n)
                yield Task(id=n, prompt="?", answer="x")

    class Slow(Exact):
        async def grade(self, answer):
            await asyncio.sleep(0.001)
            ahead.append(len(read) - done[-1])
            return answer == "x"

    sample = Sample(Tasks(), None, 0)
    await probe_tasks(
        make_env(Slow), Settings(), sample, concurrency=3, progress=lambda n, *_: done.append(n)
    )
    assert (max(ahead), done[-1]) == (3, 20)


@pytest.mark.parametrize("rows_then", [1, 3])
def test_a_failed_copy_leaves_the_old_file_and_no_draft(tmp_path, rows_then):
    path, out = write_rows(tmp_path / "t.jsonl", [{"question": "?"}] * 2), tmp_path / "out.jsonl"
    out.write_text("old")
    with pytest.raises(RollgymError, match="changed while"):
        CleanCopy(make_env("search-r1").read_tasks(path), out).write(
            [("t", str(n)) for n in range(rows_then)], set()
        )
    assert out.read_text() == "old" and set(tmp_path.iterdir()) == {path, out}


class Till(ToolEnv):
    """Pays for any total of 3, though the task asks for two sales."""

    grades_state = True

    @tool
    async def sell(self, count: int) -> str:
        """Sells some."""
        self.sold += count
        return "sold"

    tools = (sell,)

    async def areset(self, task, *, seed=None):
        self.sold = 0
        return await super().areset(task, seed=seed)

    async def grade(self, answer):
        return self.sold == 3

    def references(self, task):
        return ['<sell>{"count": 1}</sell><result>sold</result><sell>{"count": 2}</sell>Done.']

    def junk(self, task):
        return {
            "one sale": '<sell>{"count": 3}</sell>',
            "three turns": ['<sell>{"count": 1}</sell>'] * 3,
            "too few": '<sell>{"count": 2}</sell>',
            "too late": '<answer>no</answer><sell>{"count": 3}</sell>',
            "native": ['<tool_call>{"name": "sell", "arguments": {"count": 3}}</tool_call>'],
        }


@pytest.mark.parametrize("calls, also", [("tags", set()), ("hermes", {"native"})])
async def test_calls_that_junk_and_references_write_as_tags_run_under_native_calls_too(calls, also):
    report = await probe_tasks(
        make_env(Till), Settings(calls=calls), Sample([Task(id="1", prompt="Sell.")], None, 0)
    )
    [found] = report.findings
    assert found.junk.keys() == {"one sale", "three turns"} | also
    assert found.has_reference and found.reference is None
