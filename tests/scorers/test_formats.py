import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollgym import InputError, Message, Rendered, Scorer, ScorerFormat, Task, Transcript, make_env
from rollgym.policies.tokenizer import Tokenizer
from rollgym.rollout.trajectory import Trajectory
from rollgym.rollout.transcripts import transcript_of
from rollgym.scorers.encoding import TranscriptEncoder
from rollgym.scorers.formats import FORMATS, to_format
from tests.support import shared, vocabularies
from tests.support.replay import Abort, play

STEPS = ["Two and two.", "So \\boxed{4}"]
TASK = Task(id="1", prompt="What is 2+2?", answer="4")


@pytest.fixture(scope="module")
def source():
    tokenizer = vocabularies.qwen()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<extra_0>"]})
    return tokenizer


@pytest.fixture(scope="module")
def encoders(source):
    tokenizer = Tokenizer(source)
    return {name: TranscriptEncoder(tokenizer, layout, 4096) for name, layout in FORMATS.items()}


def rendered(encoder, transcript):
    return "".join(span.text for span in encoder.spans(transcript))


def test_math_shepherd_is_laid_out_as_its_training_data(encoders):
    lines = shared("data/math/math_shepherd_sample.jsonl").read_text().splitlines()
    for text in (json.loads(line)["input"] for line in lines):
        question, _, rest = text.partition(" Step 1:")
        transcript = Transcript.of(question, f"Step 1:{rest}".replace(" ки", ""), "\n")
        assert rendered(encoders["math-shepherd"], transcript) == text
    assert len(lines) == 7


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("openr", "Q? Two and two. \n\n\n\n\n So \\boxed{4} \n\n\n\n\n"),
        (
            "qwen-prm",
            "Q?<|im_end|>\n<|im_start|>assistant\nTwo and two.<extra_0>So \\boxed{4}<extra_0><|im_end|>\n",
        ),
        ("chat", "user\nQ?<|im_end|>\n<|im_start|>assistant\nTwo and two.\n\nSo \\boxed{4}<|im_end|>\n"),
    ],
)
def test_a_format_gives_its_text_and_the_ids_that_its_tokenizer_would(encoders, source, name, ending):
    transcript = Transcript.of("Q?", "\n\n".join(STEPS))
    text = rendered(encoders[name], transcript)
    [found], overlong = encoders[name].encode(transcript)
    assert text.endswith(ending) and not overlong
    assert found.ids == source.encode(text, add_special_tokens=False)


@pytest.mark.parametrize("name", ["math-shepherd", "openr", "qwen-prm"])
@given(
    st.lists(
        st.lists(st.sampled_from(["a", " ки", "<extra_0>", " \n\n\n\n\n", "<|im_end|>", "{response}", "."])),
        min_size=1,
        max_size=5,
    )
)
def test_there_is_one_position_for_each_step_whatever_the_steps_hold(encoders, source, name, pieces):
    steps = tuple(f"x{''.join(step)}" for step in pieces)
    [found], _ = encoders[name].encode(Transcript("<extra_0> ки {response}", (), steps))
    tag = FORMATS[name].step_tag
    assert len(found.positions) == len(steps)
    for step, at in zip(steps, found.positions, strict=True):
        assert source.decode(found.ids[: at + 1]).endswith(step + tag)
    assert found.ids.count(source.convert_tokens_to_ids("<extra_0>")) == len(steps) * (name == "qwen-prm")


async def test_the_policys_template_and_separator_do_not_reach_the_scorer(encoders, smol, qwen):
    opening = Tokenizer.load("bytes").source
    opening.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[you]<think>\n"
    inputs = []
    for tokenizer, start, separator in [
        (smol, "<think>", "\n\n"),
        (qwen, "<think>\n", "\n"),
        (Tokenizer(opening), "", " || "),
    ]:
        episode, _ = await play(
            tokenizer, f"{start}Hm.</think>{separator.join(STEPS)}", env="math", task=TASK
        )
        transcript = transcript_of(Trajectory.from_json(episode.to_json()), separator)
        inputs.append([(rendered(e, transcript), e.encode(transcript)) for e in encoders.values()])
        assert (transcript.question, transcript.steps) == ("What is 2+2?", ("Hm.", *STEPS))
    assert inputs[0] == inputs[1] == inputs[2]


@pytest.mark.parametrize(
    ("opening", "turn", "response", "visible"),
    [
        ("<think>\n", "Hm.</think>Four.", "<think>\nHm.</think>Four.", "Four."),
        ("<think>\n", "Hm.", "<think>\nHm.", ""),
        ("", "<think>Hm.", "<think>\nHm.", ""),
        ("", "Rude.</think>Four.", "Rude.</think>Four.", "Rude.</think>Four."),
    ],
)
async def test_only_what_the_template_or_the_model_opened_is_a_thought(opening, turn, response, visible):
    source = Tokenizer.load("bytes").source
    source.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[you]" + opening
    episode, _ = await play(Tokenizer(source), turn, env="math", task=TASK)
    transcript = transcript_of(Trajectory.from_json(episode.to_json()))
    assert (transcript.response, transcript.visible[0].content) == (response, visible)


async def test_a_transcript_holds_tool_results_and_nothing_after_a_tag(qwen):
    env = make_env("math", python=True)
    first, _ = await play(qwen, ["<python>2+2</python", ">.", "junk"], Abort(["It is"]), env=env, task=TASK)
    episode, _ = await play(qwen, " \\boxed{4}", env=env, task=TASK, resume=first)
    assert transcript_of(episode).response == "<python>2+2</python>\n<result>4</result>\nIt is \\boxed{4}"

    call = '<tool_call>\n{"name": "python", "arguments": {"code": "2+2"}}\n</tool_call>'
    episode, _ = await play(qwen, call, "\\boxed{4}", env=env, task=TASK, calls="hermes")
    assert transcript_of(episode).turns == (
        Message("assistant", call),
        Message("tool", "4"),
        Message("assistant", "\\boxed{4}"),
    )


async def test_a_prompt_that_came_rendered_is_never_shown_to_a_scorer(smol):
    task = Task(id="1", prompt=Rendered("<|im_start|>user\n2+2?"), answer="4")
    with pytest.raises(InputError, match="add a `question` column"):
        await play(smol, "4", env="math", task=task, scorer=Scorer(lambda transcript: 1))


def test_in_a_long_input_every_step_keeps_a_score(qwen):
    steps = tuple(f"step {n}" for n in range(9))
    inputs, overlong = TranscriptEncoder(qwen, FORMATS["openr"], 16).encode(Transcript("Why?", (), steps))
    texts = [qwen.decode(found.ids[: at + 1]) for found in inputs for at in found.positions]
    assert overlong and max(len(found.ids) for found in inputs) == 16
    assert [re.fullmatch(r"Why\?.*(step \d)\s+", text, re.S)[1] for text in texts] == list(steps)
    with pytest.raises(InputError, match="over its limit of 16"):
        TranscriptEncoder(qwen, ScorerFormat(overlong="error"), 16).encode(
            Transcript.of("Why?", "word " * 20)
        )


@pytest.mark.parametrize("layout", [{"template": "{question}={response}."}, {"step_tag": "|"}])
def test_no_place_in_a_long_response_goes_unread_for_its_own_step(layout):
    tokenizer, draws = Tokenizer.load("bytes"), random.Random(0)
    encoder = TranscriptEncoder(tokenizer.source, to_format(layout), 1000)
    for _ in range(300):
        steps = ["a" * draws.randrange(1, 90) for _ in range(draws.randrange(1, 4))]
        wrong, limit = draws.randrange(len(steps)), draws.randrange(8, 80)
        steps[wrong] += "!" + "a" * draws.randrange(90)
        inputs, _ = encoder.encode(Transcript.of("?" * draws.randrange(90), "\n\n".join(steps)), limit)
        assert max(len(found.ids) for found in inputs) <= limit
        assert any(
            "!" in tokenizer.decode(found.ids[: at + 1])
            for found in inputs
            for step, at in enumerate(found.positions, found.first_step)
            if step == wrong or "step_tag" not in layout
        )


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("qwen-prm", "no token for the step tag '<extra_0>'"),
        ({"candidates": ["very good", "bad"]}, "'very good' is not one token"),
    ],
)
def test_a_format_that_is_not_the_tokenizers_is_refused(smol, layout, message):
    with pytest.raises(InputError, match=message):
        TranscriptEncoder(smol, to_format(layout), 100)


def test_a_format_is_a_file_that_users_can_write(tmp_path):
    (path := tmp_path / "prm.yaml").write_text(
        'template: "{question} {response}"\nstep_tag: " ки"\nstep_joiner: "\\n"\ncandidates: [" +", " -"]'
    )
    assert to_format(str(path)) == FORMATS["math-shepherd"]
    for text, message in [("step: x", "unknown field `step`"), ("template: x", "one {response}")]:
        path.write_text(text)
        with pytest.raises(InputError, match=f"prm.yaml.*{message}"):
            to_format(path)
