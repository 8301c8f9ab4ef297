"""Chat turns are appended with each family's real template, and history is never rendered again."""

from functools import cache

import pytest

from rollgym import InputError, Limits, Rendered, Task, ToolEnv, tool
from rollgym.policies.tokenizer import Tokenizer
from tests.support import SMOL, vocabularies
from tests.support.replay import play, spell

TASK = Task(id="1", prompt="Repeat it.", answer="4")
ANSWER = "<answer>4</answer>"
CASES = [
    *(
        (name, role)
        for name in ("qwen2_5", "qwen3", "llama3_1", "llama3_2", "smollm2")
        for role in ("user", "tool")
    ),
    *((name, role) for name in ("deepseekv3", "deepseek_r1_distill") for role in ("user", "tool")),
    ("llama3", "user"),
    ("gemma", "user"),
    ("gemma3", "user"),
]


@tool
def echo(text: str) -> str:
    """Repeat some text."""
    return text


def echoing(role=None):
    class Echo(ToolEnv):
        tools = (echo,)
        observation_role = role

        def instructions(self):
            return ""

        async def grade(self, answer):
            return answer == self.task.answer

    return Echo


@cache
def tokenizer_for(name):
    return Tokenizer.load(SMOL) if name == "smollm2" else Tokenizer(vocabularies.family(name))


def hermes(text):
    return f'<tool_call>\n{{"name": "echo", "arguments": {{"text": "{text}"}}}}\n</tool_call>'


def full_render(tokenizer, messages, **arguments):
    return tokenizer.source.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **arguments
    )


@pytest.mark.parametrize("name, role", CASES)
async def test_appended_turns_equal_a_full_render(name, role):
    tokenizer = tokenizer_for(name)
    words = ["one", 'a \\ "quoted"\nline', "three"]
    turns = [f"<echo>{word}</echo>" for word in words]
    _, policy = await play(tokenizer, *turns, ANSWER, env=echoing(role), task=TASK)
    messages = [{"role": "user", "content": TASK.prompt}]
    for turn, word in zip(turns, words, strict=True):
        messages += [
            {"role": "assistant", "content": turn},
            {"role": role, "content": f"<result>{word}</result>"},
        ]
    ours, theirs = policy.requests[-1].ids, tokenizer.encode_prompt(full_render(tokenizer, messages))
    # DeepSeek opens a thought for the coming turn and deletes it from past ones; we keep what was seen.
    assert tokenizer.decode(ours).replace("<think>\n", "") == tokenizer.decode(theirs).replace(
        "<think>\n", ""
    )
    assert list(filter(tokenizer.is_control, ours)) == list(filter(tokenizer.is_control, theirs))


@pytest.mark.parametrize("name, role", CASES)
async def test_a_result_never_becomes_a_control_token_through_the_template(name, role):
    tokenizer = tokenizer_for(name)
    markers = "".join(t for t in tokenizer.source.get_added_vocab() if "think" not in t) + "\ufdd1<|im_end|>"

    async def controls(text):
        # In ordinary tokens, since an end-of-turn token would end the turn.
        turn = tokenizer.encode_text(f"<echo>{text}</echo>")
        episode, _ = await play(tokenizer, turn, ANSWER, env=echoing(role), task=TASK)
        assert text.partition("\ufdd1")[0] in episode.segments[1].text
        return [token for token in episode.segments[1].ids if tokenizer.is_control(token)]

    assert await controls(markers) == await controls("harmless")


@pytest.mark.parametrize("style", ["hermes", "auto"])
async def test_qwens_native_calls_equal_a_full_render_with_one_masked_newline_between_markers(qwen, style):
    turn = f"{hermes('a')}\n{hermes('b')}"
    episode, policy = await play(qwen, turn, "4", env=echoing(), task=TASK, calls=style)
    calls = [{"function": {"name": "echo", "arguments": {"text": text}}} for text in "ab"]
    messages = [
        {"role": "user", "content": TASK.prompt},
        {"role": "assistant", "content": "", "tool_calls": calls},
        *({"role": "tool", "content": text} for text in "ab"),
    ]
    function = {"name": "echo", "description": "Repeat some text.", "parameters": echo.schema}
    rendered = full_render(qwen, messages, tools=[{"type": "function", "function": function}])
    assert policy.requests[1].ids == qwen.encode_prompt(rendered)
    at = len(episode.segments[0].ids)
    assert episode.response_ids[at - 1 : at + 2] == spell(qwen, ["<|im_end|>", "\n", "<|im_start|>"])
    assert (episode.loss_mask[at - 1 : at + 2], episode.reward) == ([1, 0, 0], 1)


@pytest.mark.parametrize("end", ["<|eot_id|>", "<|eom_id|>"])
async def test_llamas_calls_are_answered_after_either_end_marker(end):
    call = '<|python_tag|>{"name": "echo", "parameters": {"text": "hi"}}'
    episode, _ = await play(
        tokenizer_for("llama3_1"), call, "4", env=echoing(), task=TASK, calls="llama", end=end
    )
    assert f'{call}{end}<|start_header_id|>ipython<|end_header_id|>\n\n"hi"<|eot_id|>' in episode.text


async def test_qwen3_keeps_the_thought_that_its_template_would_delete():
    tokenizer = tokenizer_for("qwen3")
    turn = "<think>a</think>b<echo>c</echo>"
    _, policy = await play(tokenizer, turn, ANSWER, env=echoing("user"), task=TASK)
    start = policy.requests[0].ids + spell(tokenizer, turn)
    assert policy.requests[1].ids[: len(start)] == start
    history = [
        {"role": role, "content": turn if role == "assistant" else "x"}
        for role in ("user", "assistant", "user")
    ]
    assert "<think>" not in full_render(tokenizer, history)


async def test_template_arguments_reach_the_prompt_and_every_joint():
    tokenizer = tokenizer_for("qwen3")
    settings = {"env": echoing("user"), "task": TASK, "template_args": {"enable_thinking": False}}
    _, policy = await play(tokenizer, "<echo>c</echo>", ANSWER, **settings)
    assert [tokenizer.decode(r.ids).endswith("<think>\n\n</think>\n\n") for r in policy.requests] == [
        True,
        True,
    ]


@pytest.mark.parametrize("reply, valid", [("x</think>4", 1), ("4", 0)])
async def test_a_thought_that_the_prompt_opened_is_a_thought(reply, valid):
    tokenizer = tokenizer_for("deepseek_r1_distill")
    episode, _ = await play(tokenizer, reply, env=echoing(), task=TASK)
    assert tokenizer.decode(episode.prompt_ids).endswith("<think>\n")
    assert episode.reward == episode.metrics["format_valid"] == valid


@pytest.mark.parametrize("name, valid", [("deepseek_r1_distill", 1), ("qwen2_5", 0)])
async def test_search_r1_wants_an_opening_think_tag_unless_the_prompt_has_it(name, valid):
    episode, _ = await play(tokenizer_for(name), f"x</think>{ANSWER}", task=TASK)
    assert (episode.reward, episode.metrics["format_valid"]) == (1, valid)


@pytest.mark.parametrize(
    "templated, prompt, count",
    [
        (True, "Hi", 1),
        (False, "Hi", 1),
        (False, "<bos>Hi", 1),
        (True, Rendered("<bos>Hi"), 1),
        (True, Rendered("Hi"), 0),
    ],
)
async def test_a_prompt_has_one_bos_and_a_rendered_one_is_verbatim(templated, prompt, count):
    source = vocabularies.family("gemma")
    assert source.encode("Hi")[0] == source.bos_token_id
    source.chat_template = source.chat_template if templated else None
    episode, _ = await play(source, "4", env=echoing(), task=Task(id="1", prompt=prompt))
    assert (
        episode.prompt_ids.count(source.bos_token_id)
        == episode.prompt_ids[:1].count(source.bos_token_id)
        == count
    )


async def test_a_base_model_gets_a_plain_transcript():
    tokenizer = Tokenizer.load("distilbert/distilgpt2")
    episode, _ = await play(tokenizer, "<echo>a</echo>", ANSWER, env=echoing("user"), task=TASK)
    assert tokenizer.decode(episode.prompt_ids) == TASK.prompt
    assert episode.segments[1].text == "\n\nUser: <result>a</result>\n\nAssistant:"


async def test_a_last_assistant_message_is_continued(smol):
    task = Task(id="1", prompt=[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}])
    episode, _ = await play(smol, "4", env=echoing(), task=task)
    assert smol.decode(episode.prompt_ids).endswith("<|im_start|>assistant\nWell,")


async def test_the_cap_holds_where_the_template_escapes_text():
    turn = "<echo>" + '"\n' * 200 + "x</echo>"
    settings = {"env": echoing("tool"), "task": TASK, "limits": Limits(observation_tokens=80)}
    episode, _ = await play(tokenizer_for("llama3_1"), turn, ANSWER, **settings)
    assert 40 < len(episode.segments[1].ids) <= 80


NUMBERED = "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
NO_TOOLS = "{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"


@pytest.mark.parametrize(
    "name, role, settings, message",
    [
        ("smollm2", None, {"calls": "hermes"}, "ignores tools="),
        ("deepseekv3", None, {"calls": "hermes"}, "ignores tools="),
        ("gemma", "tool", {}, "refuses the messages.*roles must alternate"),
        ("smollm2", "user", {"template_args": {"chat_template": NUMBERED}}, "a full render ends"),
        ("smollm2", "tool", {"template_args": {"chat_template": NO_TOOLS}}, "leaves such messages out"),
        ("smollm2", None, {"calls": "xml"}, "calls must be one of tags, hermes, llama"),
    ],
)
async def test_a_template_that_cannot_work_fails_before_any_request(name, role, settings, message):
    with pytest.raises(InputError, match=message):
        await play(tokenizer_for(name), env=echoing(role), task=TASK, **settings)


async def test_a_malformed_call_is_an_observation_and_its_neighbour_still_runs():
    turn = f"<tool_call>{{oops}}</tool_call>{hermes('fine')}"
    episode, _ = await play(tokenizer_for("qwen2_5"), turn, "4", env=echoing(), task=TASK, calls="hermes")
    assert "Error: the call is not valid JSON" in episode.segments[1].text
    assert "<tool_response>\nfine\n</tool_response>" in episode.segments[1].text
    assert (episode.metrics["tool_calls"], episode.metrics["tool_errors"], episode.reward) == (2, 1, 1)


async def test_a_call_inside_the_thought_is_not_run():
    turn = f"<think>{hermes('a')}</think>4"
    episode, _ = await play(tokenizer_for("qwen3"), turn, env=echoing(), task=TASK, calls="hermes")
    assert (episode.metrics["tool_calls"], episode.reward) == (0, 1)


async def test_more_results_than_the_cap_can_frame_truncate_only_the_episode():
    settings = {"env": echoing(), "task": TASK, "calls": "hermes", "limits": Limits(observation_tokens=40)}
    episode, _ = await play(tokenizer_for("qwen2_5"), hermes("a") * 16, **settings)
    assert (episode.status, episode.reason, episode.reward) == ("truncated", "tokens", 0)
