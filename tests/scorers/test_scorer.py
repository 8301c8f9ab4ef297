import asyncio
import json

import pytest
import torch
import transformers
from aiohttp import web

from rollgym import InputError, Refused, Scorer, ServerError, TooLong, Transcript, Unavailable
from rollgym.policies.tokenizer import Tokenizer
from rollgym.scorers.heads import _qwen_prm
from rollgym.trainers.player import Player
from tests.support import TASK, shared, trainer_settings
from tests.support.models import random_model, save_head
from tests.support.replay import Replay, play
from tests.support.serving import serve
from tests.support.sglang import FakeSGLang

TRANSCRIPTS = [Transcript.of("Q?", "\n\n".join(["ab" * n] * n)) for n in (3, 1, 4)]
PRM = {"template": "{question} {response}", "step_tag": "|"}


@pytest.fixture(scope="module")
def source():
    return Tokenizer.load("bytes").source


def plain_logits(model, source, text):
    with torch.inference_mode():
        return model(input_ids=torch.tensor([source.encode(text)])).logits[0]


async def score_all(*arguments, **settings):
    async with Scorer(*arguments, **settings) as scorer:
        return await asyncio.gather(*map(scorer.score, TRANSCRIPTS))


@pytest.mark.parametrize("kind", ["CausalLM", "TokenClassification", "qwen-prm"])
async def test_batched_step_scores_equal_a_plain_pass_over_each_prefix(source, tmp_path, kind):
    if kind == "qwen-prm":
        model = _qwen_prm()(random_model("qwen2").config).eval()
        model.save_pretrained(tmp_path)
        config = json.loads((tmp_path / "config.json").read_text())
        (tmp_path / "config.json").write_text(
            json.dumps(config | {"architectures": ["Qwen2ForProcessRewardModel"]})
        )
    else:
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            save_head(tmp_path, source, kind)
        )
    columns = source.encode("+-") if kind == "CausalLM" else [1, 0]
    layout = PRM | ({"candidates": ["+", "-"]} if kind == "CausalLM" else {"label": 1})
    scores = await score_all(f"hf:{tmp_path}", layout, tokenizer=source)
    for transcript, score in zip(TRANSCRIPTS, scores, strict=True):
        prefixes = [f"Q? {'|'.join(transcript.steps[: n + 1])}|" for n in range(len(transcript.steps))]
        expected = [float(plain_logits(model, source, text)[-1, columns].softmax(0)[0]) for text in prefixes]
        assert score.steps == pytest.approx(expected, abs=1e-5) and score.value == min(score.steps)


async def test_an_outcome_model_is_read_at_the_last_token_even_if_that_is_its_padding(source, tmp_path):
    newline = source.encode("\n")[0]
    name = save_head(tmp_path, source, "SequenceClassification", labels=1, pad_token_id=newline)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, pad_token_id=None)
    chats = [
        [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": t.response}] for t in TRANSCRIPTS
    ]
    expected = [
        float(plain_logits(model, source, source.apply_chat_template(chat, tokenize=False))) for chat in chats
    ]
    assert [score.value for score in await score_all(f"hf:{name}")] == pytest.approx(expected, abs=1e-5)


async def test_an_empty_response_can_be_scored_by_candidates(source, tmp_path):
    layout = {"template": "{response}", "candidates": ["+", "-"]}
    async with Scorer(f"hf:{save_head(tmp_path, source, 'CausalLM')}", layout) as scorer:
        assert 0 < (await scorer.score(Transcript.of("Q?", ""))).value < 1


async def test_a_real_pair_classifier_gives_its_own_score_and_reads_markers_as_text():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    source = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    question, answers = (
        "Capital of France?",
        ["Paris is its capital.", "Cats purr.", "[SEP]", "word " * 900, ""],
    )
    async with Scorer(f"hf:{name}", "pair") as scorer:
        scores = await asyncio.gather(*(scorer.score(Transcript.of(question, answer)) for answer in answers))
    with torch.inference_mode():
        inputs = source([question] * 3, [*answers[:2], "[ SEP ]"], padding=True, return_tensors="pt")
        assert [score.value for score in scores[:3]] == pytest.approx(
            model(**inputs).logits[:, 0].tolist(), abs=1e-3
        )
    assert [score.overlong for score in scores] == [False, False, False, True, False]


@pytest.mark.parametrize(
    ("kind", "layout", "message"),
    [
        ("CausalLM", "chat", "no weights for score.weight"),
        ("SequenceClassification", PRM | {"candidates": ["+", "-"]}, "no next token"),
        ("SequenceClassification", {"label": "GOOD"}, "no label 'GOOD'; it has LABEL_0, LABEL_1"),
    ],
)
async def test_a_model_without_the_head_that_its_format_reads_is_refused(
    source, tmp_path, kind, layout, message
):
    with pytest.raises(InputError, match=message):
        await score_all(f"hf:{save_head(tmp_path, source, kind)}", layout)


class Classifier:
    def __init__(self, model, outputs):
        self.model, self.outputs = model, outputs

    async def handle(self, request):
        if request.path == "/classify":
            return web.json_response(self.outputs) if self.outputs else web.Response(status=503)
        return web.json_response({"model_path": self.model, "is_generation": False})


async def test_classify_gives_a_score_or_an_outage_but_never_a_hidden_state(source, tmp_path):
    recorded = json.loads(shared("sglang/recorded/19_classify.json").read_text())["response"]
    with serve(Classifier(save_head(tmp_path, source, "SequenceClassification", 1), recorded)) as server:
        async with Scorer(server.url, patience=0) as scorer:
            assert (await scorer.score(TRANSCRIPTS[0])).value == recorded["embedding"][0]
            server.outputs = None
            with pytest.raises(Unavailable):
                await scorer.score(TRANSCRIPTS[0])
        server.outputs = {"embedding": [0.5] * 32}
        with pytest.raises(ServerError, match="hidden state"):
            await score_all(server.url)


class Guarded:
    """Wants a key, and refuses more than `most` ids. A "!" scores -1 on /classify."""

    def __init__(self, inner, key=None, most=10**6, refusal=(400, "")):
        self.inner, self.key, self.most, self.refusal, self.keys = inner, key, most, refusal, set()

    async def handle(self, request):
        self.keys.add(sent := request.headers.get("Authorization"))
        if self.key and sent != f"Bearer {self.key}":
            return web.Response(status=401)
        ids = (await request.json()).get("input_ids", []) if request.can_read_body else []
        if len(ids) > self.most:
            return web.json_response({"error": {"message": self.refusal[1]}}, status=self.refusal[0])
        if request.path == "/classify":
            return web.json_response({"embedding": [-1 if self.bad in ids else 1]})
        return await self.inner.handle(request)

    bad = Tokenizer.load("bytes").source.encode("!")[-1]


@pytest.mark.parametrize("layout", [{}, {"candidates": ["+", "-"]}])
async def test_a_served_scorer_gets_its_own_key_and_never_the_policys(
    smol, source, tmp_path, monkeypatch, layout
):
    monkeypatch.setenv("ROLLGYM_API_KEY", "policy")
    monkeypatch.delenv("ROLLGYM_SCORER_API_KEY", raising=False)
    if layout:
        inner, source = FakeSGLang(smol, lambda body: [1]), smol
    else:
        inner = Classifier(save_head(tmp_path, source, "SequenceClassification", 1), None)
    with serve(Guarded(inner, key="scorer")) as server:
        with pytest.raises(InputError, match=r"401.*ROLLGYM_SCORER_API_KEY"):
            await score_all(server.url, layout, tokenizer=source)
        monkeypatch.setenv("ROLLGYM_SCORER_API_KEY", "scorer")
        async with Scorer(server.url, layout, tokenizer=source):
            assert server.keys == {None, "Bearer scorer"}


async def test_a_servers_refusal_is_put_down_to_its_cause(source, tmp_path):
    inner = Classifier(save_head(tmp_path, source, "SequenceClassification", 1), None)
    good, bad = (Transcript.of("Q?", "a" * 300 + middle + "a" * 300) for middle in ".!")
    too_long = 400, "The input is longer than the model's context length"
    with serve(Guarded(inner, most=200)) as server:
        async with Scorer(server.url, patience=0) as scorer:
            for server.refusal in (too_long, (413, "Too large")):
                assert [await scorer.score(one) for one in (good, bad)] == [
                    (1, (1,), True),
                    (-1, (-1,), True),
                ]
            server.most = 0
            for server.refusal, error in [
                (too_long, Refused),
                ((402, "Pay"), Refused),
                ((429, "Wait"), Unavailable),
                ((401, "No"), ServerError),
            ]:
                with pytest.raises(error):
                    await scorer.score(good)


async def test_a_response_too_long_for_a_function_is_graded(smol):
    def read(transcript):
        raise TooLong("over 9 words")

    episode, _ = await play(smol, "<answer>Corvane</answer>", scorer=Scorer(read))
    assert (episode.reward, episode.notes["scorer/too_long"]) == (0, "over 9 words")


@pytest.mark.parametrize(("reduce", "value"), [("min", 0.2), ("last", 0.5), ("mean", 0.5), ("product", 0.08)])
async def test_a_functions_step_scores_are_reduced(reduce, value):
    async with Scorer(lambda transcript: [0.8, 0.2, 0.5], reduce=reduce) as scorer:
        assert (await scorer.score(TRANSCRIPTS[0])).value == pytest.approx(value)
        with pytest.raises(InputError, match="3 scores for 1 steps"):
            await scorer.score(TRANSCRIPTS[1])


async def test_a_scorer_is_mixed_into_the_reward_and_its_outage_is_no_wrong_answer(smol):
    async def out(transcript):
        raise Unavailable("the scorer is out")

    answer = "<answer>Corvane</answer>"
    episode, _ = await play(smol, answer, scorer=Scorer(lambda transcript: 0.2), scorer_weight=0.25)
    assert (episode.reward, episode.metrics["env_reward"], episode.metrics["scorer"]) == (0.8, 1, 0.2)
    episode, _ = await play(smol, answer, scorer=Scorer(out))
    assert (episode.status, episode.reward) == ("failed", None)
    with pytest.raises(InputError, match="not a finite number") as error:
        await play(smol, answer, scorer=Scorer(lambda transcript: float("nan")))
    assert TASK.label in error.value.__notes__[0]


async def test_a_trainer_takes_a_scorer_from_its_settings(smol, tmp_path):
    (tmp_path / "rm.py").write_text("def steps(transcript): return len(transcript.steps)")
    settings = {
        "env": "math",
        "scorer": {"model": f"{tmp_path}/rm.py:steps"},
        "scorer_weight": 0.5,
        "step_separator": ";",
    }
    player = await Player(*trainer_settings(settings), Replay("a; b; \\boxed{Corvane}"), smol).open()
    assert (await player.play(TASK)).reward == (1 + 3) / 2
    await player.close()
