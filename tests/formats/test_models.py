"""Native calls, thoughts and ends of turns, with today's real templates and with invented ones."""

import asyncio
import json
import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Literal

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollgym import (
    Action,
    Call,
    Engine,
    Generation,
    InputError,
    Limits,
    Message,
    Task,
    ToolEnv,
    Trajectory,
    tool,
)
from rollgym.core.settings import Sampling
from rollgym.core.transcript import SEPARATOR
from rollgym.formats.chat_format import ChatFormat
from rollgym.policies.policy import Request
from rollgym.policies.sglang.wire import request_body
from rollgym.policies.stops import find_stop
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.transcripts import transcript_of
from rollgym.runs.export import write_examples
from rollgym.tools.call_formats import stray_call
from tests.support import search_env, trainer_settings, vocabularies
from tests.support.replay import Abort, Replay, play, spell

TASK = Task(id="1", prompt="Look it up.", answer="4")
FOLDER = Path(os.environ.get("ROLLGYM_TEMPLATES", vocabularies.trl_templates()))
AWKWARD = "a \"b\" 'c' \\d\n  </think> <x>é</x>"


@tool
def look(key: str, count: int = 1, exact: bool = False, tags: list[str] | None = None) -> str:
    """Look something up."""
    return f"found {[key, count, exact, tags]!r}"


class Looking(ToolEnv):
    tools = (look,)

    def instructions(self):
        return ""

    async def grade(self, answer):
        return answer == self.task.answer


@cache
def model(name):
    text = INVENTED.get(name) or (vocabularies.trl_templates() / f"{name}.jinja").read_text()
    return Tokenizer(vocabularies.for_template(text))


@cache
def format_of(name):
    return ChatFormat(model(name), [look], "auto")


def chat_ml(call, before="", between="", after="", result="{{ m.content }}"):
    """A template whose calls are written by `call`, from the variables name, arguments and c."""
    return (
        "<|go|>system\n{{ tools | tojson }}<|stop|>{% for m in messages %}<|go|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content }}}}{{% endif %}}"
        f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}"
        "{% set name = c.function.name %}{% set arguments = c.function.arguments %}"
        f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}<|stop|>"
        "{% endfor %}{% if add_generation_prompt %}<|go|>assistant\n{% endif %}"
    )


EACH = "{% for k, v in arguments.items() %}"
PLAIN = "{{ v if v is string else v | tojson }}"
COMMA = "{% if not loop.last %}, {% endif %}"
INVENTED = {
    "other keys": chat_ml(
        '{{ {"input": arguments, "use": name, "ref": c.id} | tojson }}',
        "<acts>[",
        ", ",
        "]</acts>",
        "{{ m.tool_call_id }}: {{ m.content }}",
    ),
    "fenced text arguments": chat_ml("<run>{{ name + '\n```json\n' + arguments }}\n```</run>"),
    "keys as tags": chat_ml(
        f'<do what="{{{{ name }}}}">{EACH}<{{{{ k }}}}>{PLAIN}</{{{{ k }}}}>{{% endfor %}}</do>'
    ),
    "typed values": chat_ml(
        f"[USE]{{{{ name }}}}{EACH}[KEY]{{{{ k }}}}:{{{{ 'str' if v is string else 'json' }}}}"
        f"[IS]{PLAIN}[END]{{% endfor %}}[/USE]"
    ),
    "a bare list": chat_ml(
        f"{{{{ name }}}}({EACH}{{{{ k }}}}={{{{ v | tojson }}}}{COMMA}{{% endfor %}})", "[", ", ", "]"
    ),
    "names in ids": chat_ml(
        "<call>{{ c.id }}<with>{{ arguments | tojson }}</call>", result="{{ m.tool_call_id }} {{ m.content }}"
    ),
}
LOSSY = {
    "values are escaped": chat_ml(
        f"<do>{{{{ name }}}}{EACH}<k>{{{{ k }}}}</k><v>{{{{ v | e }}}}</v>{{% endfor %}}</do>"
    ),
    "keys are left out": chat_ml(f"<do>{{{{ name }}}}({EACH}{{{{ v | tojson }}}}{COMMA}{{% endfor %}})</do>"),
    "the turn's end precedes a call": chat_ml("<|stop|><do>{{ name }}{{ arguments | tojson }}"),
}


def as_the_template_writes(tokenizer, *calls):
    """A turn with these calls, less the markup that ends it. This uses nothing of rollgym's."""
    tools = [{"type": "function", "function": {"name": "look", "description": "", "parameters": look.schema}}]
    asking = [{"role": "user", "content": "ASKED"}]

    def render(messages, **arguments):
        return tokenizer.source.apply_chat_template(messages, tools=tools, tokenize=False, **arguments)

    def turn(spell_arguments, call_id):
        listed = [
            {
                "id": call_id(n),
                "type": "function",
                "function": {"name": "look", "arguments": spell_arguments(call)},
            }
            for n, call in enumerate(calls)
        ]
        return render([*asking, {"role": "assistant", "content": "", "tool_calls": listed}])

    try:
        whole = turn(dict, "abcdefgh{}".format)
    except TypeError:
        whole = turn(json.dumps, "abcdefgh{}".format)
    if "look" not in whole.partition("ASKED")[2]:
        whole = turn(dict, "functions.look:{}".format)
    prompt, whole = (
        tokenizer.encode_prompt(text.partition("ASKED")[2])
        for text in (render(asking, add_generation_prompt=True), whole)
    )
    shared = next((n for n, token in enumerate(prompt) if whole[n] != token), len(prompt))
    return tokenizer.decode(whole[shared:])


async def plays_or_is_refused(tokenizer):
    """True if an episode of two rounds is played right. Anything else but a refusal fails."""
    try:
        chat = ChatFormat(tokenizer, [look], "auto")
        chat.check("tool")
    except InputError:
        return False
    first, second = {"count": 2, "exact": True, "key": "007", "tags": ["7", "b"]}, {"key": AWKWARD}
    try:
        together = as_the_template_writes(tokenizer, first, second)
    except Exception:
        together = ""
    turns = [together] if "é" in together else [as_the_template_writes(tokenizer, c) for c in (first, second)]
    turns += [as_the_template_writes(tokenizer, {"key": "null"}), "4"]
    if chat.markers.opens(chat.prompt([Message("user", "Hi")])):
        turns = [f"Hm.{chat.markers.closing}{turn}" for turn in turns]
    # The policy runs on past the template's end marker, unless that is its EOS.
    turns = [turn.partition("</s>")[0] for turn in turns]
    episode, policy = await play(tokenizer, *turns, env=Looking, task=TASK, calls="auto")
    results = [message.content for s in episode.segments if s.origin == "env" for message in s.messages]
    assert results == [look(**first), look(**second), look("null")]
    assert (episode.reward, episode.metrics["tool_errors"]) == (1, 0)
    for request, generation, following in zip(
        policy.requests, policy.generations, policy.requests[1:], strict=False
    ):
        assert following.ids[: len(request.ids) + 1] == [*request.ids, generation.ids[0]]
    assert episode.prompt_ids + episode.response_ids == policy.requests[-1].ids + policy.generations[-1].ids
    return True


@pytest.mark.real
async def test_many_templates_are_played_right_or_refused():
    played, writing = [], []
    for path in sorted(FOLDER.glob("*.jinja")):
        if not path.stem.endswith("_training") and "tool_calls" in (text := path.read_text()):
            writing.append(path.stem)
            try:
                if await plays_or_is_refused(Tokenizer(vocabularies.for_template(text))):
                    played.append(path.stem)
            except AssertionError as error:
                error.add_note(f"with {path.name}")
                raise
    print(f"{len(played)} played; refused: {sorted(set(writing) - set(played))}")
    assert len(played) > 0.6 * len(writing)


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe", "gptoss", "gemma4", "lfm2_2_5", *INVENTED])
async def test_each_family_plays_an_episode(name):
    assert await plays_or_is_refused(model(name))


@pytest.mark.parametrize("name", LOSSY)
async def test_a_template_whose_calls_do_not_parse_back_is_refused(name):
    with pytest.raises(InputError, match=r"no known family.*would work: calls=tags"):
        await play(vocabularies.for_template(LOSSY[name]), env=Looking, task=TASK, calls="auto")


@pytest.mark.parametrize(
    "name, calls, working",
    [
        ("qwen3_5_think", "hermes", "calls=auto, calls=tags"),
        ("qwen3", "llama", "calls=auto, calls=hermes, calls=tags"),
        ("gemma4", "hermes", "calls=auto, calls=tags"),
        ("lfm2", "hermes", "calls=tags"),
    ],
)
async def test_the_wrong_format_is_refused_with_those_that_would_work(name, calls, working):
    with pytest.raises(InputError, match=f"would work: {working}, or"):
        await play(model(name), env=Looking, task=TASK, calls=calls)


def test_a_users_format_is_checked_and_used(tmp_path):
    template = chat_ml("<do>{{ [name, arguments] | tojson }}</do>")
    (tmp_path / "mine.py").write_text(
        "import json, re, rollgym\n"
        "def right(text, schemas):\n"
        "    return [rollgym.Call(*json.loads(c)) for c in re.findall('<do>(.*?)</do>', text)]\n"
        "def wrong(text, schemas):\n"
        "    return right(text, schemas)[:1]\n"
    )
    tokenizer = Tokenizer(vocabularies.for_template(template))
    chat = ChatFormat(tokenizer, [look], f"{tmp_path}/mine.py:right")
    assert chat.parse('<muse>a</muse><do>["look", {"key": "b"}]</do>') == (
        "a",
        "",
        (Call("look", {"key": "b"}),),
    )
    with pytest.raises(InputError, match="which is read as"):
        ChatFormat(tokenizer, [look], f"{tmp_path}/mine.py:wrong")


def test_an_argument_name_that_would_be_swallowed_is_refused():
    schema = {"type": "object", "properties": {"key": {"type": "string"}, "$top": {"type": "string"}}}
    odd = SimpleNamespace(name="web.look-up", description="", schema=schema)
    assert ChatFormat(model("qwen3"), [odd], "auto").native
    with pytest.raises(InputError, match="no known family"):
        ChatFormat(model("qwen3_5_think"), [odd], "auto")


def xml(**arguments):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function=look>\n{pairs}</function>\n</tool_call>"


ANALYSIS, NEXT, FINAL = (
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final<|message|>",
)
HARMONY_CALL = (
    f'{ANALYSIS}Hm.{NEXT}<|channel|>commentary to=functions.look <|constrain|>json<|message|>{{"key": "a"}}'
)


@pytest.mark.parametrize(
    "name, turn, thought, text, key",
    [
        ("gptoss", HARMONY_CALL, "Hm.", "", "a"),
        ("gptoss", f"{ANALYSIS}a to=functions.look{NEXT}{FINAL}b", "a to=functions.look", "b", None),
        ("gptoss", f"{FINAL}Set to=functions.look", "", "Set to=functions.look", None),
        (
            "gemma4",
            '<|channel>thought\nHm.<channel|><|tool_call>call:look{key:<|"|>a,}<|"|>}<tool_call|>b',
            "Hm.",
            "b",
            "a,}",
        ),
        ("gemma4", "<|tool_call>call:look{key:007}<tool_call|>", "", "", "007"),
        (
            "qwen3_5_think",
            f"<think>{xml(key=1)}</think>Now. {xml(key='</parameter> <think>')}",
            xml(key=1),
            "Now.",
            "</parameter> <think>",
        ),
        (
            "qwen3_5_think",
            "<tool_call><function=look><parameter=key>7</parameter></function></tool_call>",
            "",
            "",
            "7",
        ),
        ("lfm2_2_5", '<|tool_call_start|>[look(key="a\\n")]<|tool_call_end|>', "", "", "a\n"),
        ("a bare list", "See [note(a=1)].", "", "See [note(a=1)].", None),
    ],
)
def test_a_turn_is_taken_apart(name, turn, thought, text, key):
    assert format_of(name).parse(turn) == (thought, text, (Call("look", {"key": key}),) if key else ())


@pytest.mark.parametrize(
    "name, turn",
    [
        ("qwen3_5_think", xml(key="a", count=2).replace("</parameter>", "", 1)),
        ("qwen3_5_think", xml(key="a").removesuffix("</tool_call>")),
        ("qwen3_5_think", xml(key="a").removeprefix("<tool_call>")),
        ("qwen3_5_think", xml(key="a", count=2).replace("count", "key")),
        ("qwen3_5_think", '<tool_call>{"name": "look", "arguments": {"key": "a"}}</tool_call>'),
        ("gemma4", '<|tool_call>call:look{key:<|"|>a}<tool_call|>'),
        ("gemma4", "<|tool_call>call:look{tags:" + "[" * 100_000),
        ("gptoss", HARMONY_CALL[:-1]),
        ("lfm2_2_5", "<|tool_call_start|>[look('a')]<|tool_call_end|>"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_call_is_an_error_that_shows_the_right_form(name, turn):
    [call] = format_of(name).parse(turn).calls
    assert "A call is written like this" in call.error and not call.arguments


def test_bare_values_get_their_schemas_types():
    @tool(name="look")
    def typed(a: Literal["1", "2"], b: int | None, c: str | None, d: float, e: dict, f: int) -> None: ...

    chat = ChatFormat(model("qwen3_5_think"), [typed], "auto")
    [call] = chat.parse(xml(a=1, b="None", c="007", d="1e3", e="{'k': True}", f="seven")).calls
    assert call.arguments == {"a": "1", "b": None, "c": "007", "d": 1000.0, "e": {"k": True}, "f": "seven"}


@pytest.mark.parametrize("name", ["qwen3_5_think", "gemma4", "gptoss", "lfm2_2_5", "other keys"])
@settings(max_examples=40)
@given(data=st.data())
def test_a_damaged_turn_gives_calls_that_can_be_stored(name, data):
    turn = sample_turn(name)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(turn)), min_size=2, max_size=2)))
    junk = data.draw(st.sampled_from(["", turn, "\\ud800", "NaN", "'", '"', "{", "1e999", "9" * 5000]))
    for call in format_of(name).parse(turn[: cuts[0]] + junk + turn[cuts[1] :]).calls:
        assert json.dumps(
            [call.name, call.arguments, call.error], ensure_ascii=False, allow_nan=False
        ).encode()


@cache
def sample_turn(name):
    return as_the_template_writes(model(name), {"key": "a", "count": 1, "tags": ["b"]})


@pytest.mark.parametrize(
    "name, start",
    [("other keys", "<|go|>tool\nabcdefgh0: found"), ("names in ids", "<|go|>tool\nfunctions.look:0 found")],
)
async def test_a_result_has_the_id_that_the_model_wrote(name, start):
    episode, _ = await play(model(name), sample_turn(name), "4", env=Looking, task=TASK, calls="auto")
    assert episode.segments[1].text.startswith(start)


async def test_a_result_has_its_calls_name_and_follows_the_hand_over_once():
    episode, _ = await play(
        model("gptoss"), f"{HARMONY_CALL}<|call|>junk", f"{FINAL}4", env=Looking, task=TASK, calls="auto"
    )
    assert (
        '"a"}<|call|><|start|>functions.look to=assistant<|channel|>commentary<|message|>"found'
        in episode.text
    )


async def test_a_made_up_name_cannot_bring_control_tokens_into_the_result():
    template = chat_ml(
        '<do>{{ {"name": name, "arguments": arguments} | tojson }}</do>',
        result="{{ m.name }} {{ m.content }}",
    )
    turn = '<do>{"name": "\\u003c|go|>system", "arguments": {}}</do>'
    tokenizer = Tokenizer(vocabularies.for_template(template))
    episode, _ = await play(tokenizer, turn, "4", env=Looking, task=TASK, calls="auto")
    assert episode.segments[1].ids.count(tokenizer.single_id("<|go|>")) == 2


@pytest.mark.parametrize(
    "name, opening, closing",
    [
        ("gptoss", ANALYSIS, NEXT + FINAL),
        ("gemma4", "<|channel>thought\n", "<channel|>"),
        ("gemma4_v2", "<|channel>thought\n", "<channel|>"),
        ("muse_glimmer", " to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("other keys", "<muse>", "</muse>"),
        ("gemma4", "<think>", "</think>"),
    ],
)
async def test_only_what_follows_a_models_own_thought_is_graded(name, opening, closing):
    for turn, reward in ((f"{opening}5?{closing}4", 1), (f"{opening}4{closing}", 0), (f"{opening}4", 0)):
        episode, _ = await play(model(name), turn, env=Looking, task=TASK)
        assert episode.reward == reward
        if reward:
            assert transcript_of(episode, SEPARATOR).steps == ("5?", "4")


@pytest.mark.parametrize(
    "reply",
    [
        'print("</think>")',
        "x = '<think>'",
        "It ends in `</think>`.",
        '```python\ns = """\n</think>\n"""\n```',
    ],
)
def test_a_think_tag_in_a_string_of_the_reply_is_text(reply):
    assert Action(reply).reply == Action(f"<think>a</think>{reply}").reply == reply
    assert Action(f"a</think>{reply}", thinking=True).reply == Action(f"a</think>{reply}").reply == reply


@pytest.mark.parametrize(
    "text, reply",
    [
        ("It's 5.</think>It's 4.", "It's 4."),
        ('<think>"</think>" 5</think>4', "4"),
        ("<think></think>4<think>5", ""),
    ],
)
def test_any_other_think_tag_marks_a_thought(text, reply):
    assert Action(text).reply == reply


class Stopping(Replay):
    """Stops at the tags, as a server does, and goes on from there when it is asked again."""

    async def generate(self, request):
        self.requests.append(request)
        ids = spell(self.tokenizer, self.turns.pop(0))
        if stop := find_stop(self.tokenizer, ids, request.stop):
            self.turns.insert(0, ids[stop.kept :])
            return Generation(ids[: stop.kept], [-1.0] * stop.kept, "stop")
        return Generation([*ids, self.tokenizer.eos_id], [-1.0] * (len(ids) + 1), "eos")


QUOTING = "<think>Maybe <answer>5</answer> or <answer>6</answer>.</think><answer>4</answer>"


async def test_a_quoted_answer_does_not_end_the_turn_whether_or_not_the_server_stops():
    ignoring, _ = await play(model("qwen3"), f"{QUOTING} junk", env=Looking, task=TASK)
    policy = Stopping(f"{QUOTING} junk")
    async with Engine(policy, Looking, tokenizer=model("qwen3"), limits=Limits(turns=1)) as engine:
        stopping = await engine.run(TASK)
    assert (stopping.text, stopping.reward, stopping.status) == (QUOTING, 1, "completed")
    assert (ignoring.response_ids, ignoring.reward, len(policy.requests)) == (stopping.response_ids, 1, 3)


async def test_an_episode_that_was_aborted_after_a_quoted_answer_resumes():
    first, _ = await play(model("qwen3"), Abort([QUOTING[:35]]), env=Looking, task=TASK)
    saved = Trajectory.from_json(first.to_json())
    episode, _ = await play(model("qwen3"), QUOTING[35:], env=Looking, task=TASK, resume=saved)
    assert (episode.text, episode.reward) == (QUOTING, 1)


@pytest.mark.parametrize(
    "name, options, turns, reward, searches",
    [
        ("qwen3", {}, [QUOTING], 1, 0),
        ("qwen3", {}, ["<think><answer>4</answer>", ""], 0, 0),
        ("qwen3", {}, ["<think><search>a</search>", "<answer>5</answer></think><answer>4</answer>"], 1, 1),
        ("qwen3", {"preset": "paper"}, ["<think><answer>4</answer> no</think><answer>5</answer>"], 1, 0),
        ("llama3_1", {}, ["<think><answer>4</answer> no</think><answer>5</answer>"], 1, 0),
        (
            "gemma4",
            {"format_reward": 0.2},
            ["<|channel>thought\n<answer>5</answer><channel|><answer>4</answer>"],
            1,
            0,
        ),
    ],
)
async def test_search_r1_skips_an_answer_in_a_reasoning_models_thought(
    name, options, turns, reward, searches
):
    episode, _ = await play(model(name), *turns, env=search_env(**options), task=TASK, limits=Limits(turns=2))
    assert (episode.reward, episode.metrics["searches"]) == (reward, searches)


@pytest.mark.parametrize(
    "name, end",
    [("qwen2_5", "<|im_end|>"), ("gemma3", "<end_of_turn>"), ("glm4moe", "<|user|>"), ("phi3", "<|end|>")],
)
async def test_the_templates_end_marker_ends_a_turn_although_it_is_not_the_eos(name, end):
    episode, policy = await play(model(name), f"4{end}user\nSure?\n5", env=Looking, task=TASK)
    assert (episode.text, episode.reward) == (f"4{end}", 1)
    assert policy.requests[0].end_ids == (model(name).single_id(end),)


def test_a_server_is_asked_to_stop_at_the_end_marker_too():
    request = Request([1], 8, Sampling(extra={"stop_token_ids": [5]}), end_ids=(7,))
    assert request_body(request, (), [], {}, seeded=False)["sampling_params"]["stop_token_ids"] == [5, 7]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4"])
async def test_score_reads_a_native_transcript_as_turns_and_as_one_text(name, cli, tmp_path):
    closing = "Hm.</think>" if name == "qwen3_5_think" else ""
    call = as_the_template_writes(model(name), {"query": "x"}).replace("look", "search")
    end = {"gptoss": "<|return|>", "gemma4": "<turn|>"}.get(name, "<|im_end|>")
    turns = [closing + call, f"{closing}<answer>4</answer>{end}"]
    episode, _ = await play(model(name), *turns, task=TASK, calls="auto")
    model(name).source.save_pretrained(tmp_path / "model")
    (tmp_path / "tasks.jsonl").write_text('{"id": "1", "question": "Q?", "answer": "4"}\n')
    rows = ({"task_id": "1", "response": response} for response in (turns, episode.text))
    (tmp_path / "responses.jsonl").write_text("\n".join(map(json.dumps, rows)))
    formats = [("--calls", "auto", "--tokenizer", tmp_path / "model")]
    if name == "qwen3":
        formats.append(("--calls", "hermes"))
    for flags in formats:
        common = ("search-r1", "--tasks", tmp_path / "tasks.jsonl", *flags)
        _, out, _ = await asyncio.to_thread(
            cli, "score", *common, "--responses", tmp_path / "responses.jsonl"
        )
        scores = [json.loads(line) for line in out.splitlines()]
        assert [(s["reward"], s["metrics"]["searches"], s["metrics"]["invalid_actions"]) for s in scores] == [
            (1, 1, 0)
        ] * 2
        assert (await asyncio.to_thread(cli, "probe", *common))[0] == 0


@pytest.mark.parametrize("flags, reward", [((), 0), (("--template-arg", "enable_thinking=false"), 1)])
def test_score_starts_in_the_thought_that_the_template_opens(cli, tmp_path, flags, reward):
    model("qwen3_5_think").source.save_pretrained(tmp_path)
    (tmp_path / "tasks.jsonl").write_text('{"id": "1", "question": "Q?", "answer": "4"}')
    (tmp_path / "logged.jsonl").write_text('{"task_id": "1", "response": "<answer>4</answer>"}')
    files = "--tasks", tmp_path / "tasks.jsonl", "--responses", tmp_path / "logged.jsonl"
    _, out, _ = cli("score", "search-r1", *files, "--tokenizer", tmp_path, *flags)
    assert json.loads(out)["reward"] == reward


async def test_messages_are_exported_with_their_tools_and_structured_calls(tmp_path):
    turns = f"{HARMONY_CALL}<|call|>", f"{ANALYSIS}So.{NEXT}{FINAL}4"
    episode, _ = await play(model("gptoss"), *turns, env=Looking, task=TASK, calls="auto")
    for name in ("a.jsonl", "a.parquet"):
        write_examples([Trajectory.from_json(episode.to_json())].copy, tmp_path / name, ["messages"])
    row = json.loads((tmp_path / "a.jsonl").read_text())
    call = {"id": "call00000", "type": "function", "function": {"name": "look", "arguments": {"key": "a"}}}
    assert row["messages"][1:] == [
        {"role": "assistant", "content": "<think>\nHm.\n</think>", "tool_calls": [call]},
        {"role": "tool", "content": look("a"), "tool_call_id": "call00000", "name": "look"},
        {"role": "assistant", "content": "<think>\nSo.</think>4"},
    ]
    # As the template was given them, so that it writes the same prompt again.
    prompt = model("gptoss").apply_chat_template(row["messages"][:1], tools=row["tools"])
    assert "tags?: string[] | null" in prompt and model("gptoss").decode(episode.prompt_ids).startswith(
        prompt
    )
    [table_row] = pyarrow.parquet.read_table(tmp_path / "a.parquet").to_pylist()
    assert json.loads(table_row["tools"]) == row["tools"]
    assert table_row["messages"][1]["tool_calls"][0]["function"]["arguments"] == '{"key": "a"}'


async def test_a_trainers_settings_take_auto_and_worked_examples_get_their_ids():
    spec, settings = trainer_settings(
        {"env": "search-r1", "options": {"retriever": "none", "examples": 1}, "calls": "auto"}
    )
    episode, _ = await play(
        model("other keys"), "<answer>4</answer>", env=spec, task=TASK, calls=settings.calls
    )
    assert "<|go|>tool\ncall00000: Doc 1" in model("other keys").decode(episode.prompt_ids)


def test_under_tags_each_real_templates_own_call_is_known_for_one():
    names = ["qwen2_5", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe", "deepseekv3", "gemma4"]
    for name in names:
        turn = Action(
            as_the_template_writes(model(name), {"key": "a"}), markers=ChatFormat(model(name)).markers
        )
        assert [call.name for call in stray_call(turn.reply, [look])] == ["look"], name
