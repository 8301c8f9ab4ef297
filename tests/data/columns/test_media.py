import pytest

from rollgym import InputError, Math, Task, ToolEnv, make_env

PICTURED = {"question": "<image> How many?", "image": "figs.png", "answer": "3"}


@pytest.mark.parametrize(
    "row",
    [
        {"Picture": "images/figs.png"},
        {"images": '["a.jpg"]'},
        {"image_1": "figs"},
        {"decoded_image": {"bytes": b"\x89PNG", "path": None}},
        {"scan": [{"bytes": None, "path": "a"}]},
        {"audio_path": "a.wav"},
        {"video": "https://figs.test:80/v"},
        {"figure": "f1.svg"},
        {"question": "<image>\nHow many?"},
        {"question": "How many in <image 1>?"},
        {"question": "How many? ![](https://figs.test/a.jpg)"},
        {"choices": ["<img_1>", "<img_2>"], "answer": "A"},
        {"prompt": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}]},
        {"prompt": [{"role": "user", "content": "How many?", "images": ["a.png"]}]},
    ],
    ids=str,
)
def test_a_row_with_media_is_refused(read, row):
    with pytest.raises(InputError, match=r"row 1: .*media.*[Rr]emove"):
        read(**{"answer": "3"} | row)


@pytest.mark.parametrize(
    "row",
    [
        {"Picture": "NONE", "image": None, "images": [], "image_2": "", "audio": "[]", "has_image": 0},
        {"image": {"bytes": None, "path": None}, "video": float("nan")},
        {"image": "python:3.12-slim", "figure": "a triangle", "image_caption": "Figs."},
        {"question": "What does the <video> tag do?"},
        {"question": "Is 3![x](y) even?"},
    ],
    ids=str,
)
def test_a_row_without_any_is_played(read, row):
    assert read(answer="3", **row).id == "0"


def test_a_column_can_be_set_aside(read):
    assert read({"notes": "Picture"}, Picture="a.png", answer="3").extra == {"notes": "a.png"}


def test_an_environment_that_reads_the_column_goes_on_and_one_that_ignores_it_does_not():
    class Naming(Math):
        def instructions(self):
            return self.task.extra["image"]

    class Listing(Math):
        @classmethod
        def own_columns(cls):
            return ["Image"]

    class Ignoring(ToolEnv):
        @classmethod
        def task_from_row(cls, row, index):
            return Task(id=index, prompt=row["question"])

        async def grade(self, answer):
            return 0

    for env in (Naming, Listing):
        assert [task.extra for task in make_env(env).read_tasks([PICTURED])] == [{"image": "figs.png"}]
    with pytest.raises(InputError, match="own_columns"):
        list(make_env(Ignoring).read_tasks([PICTURED]))


def test_a_contest_statement_may_mark_its_illustrations():
    row = {"problem": "Add. <image>", "tests": {"inputs": ["1 2"], "outputs": ["3"]}}
    assert [task.prompt for task in make_env("code").read_tasks([row])] == ["Add. <image>"]
