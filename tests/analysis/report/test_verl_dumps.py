from tests.support import write_rows
from tests.support.runs import load_run


def test_v1s_dump_gives_each_episode_once_and_a_failure_to_its_own_task(tmp_path):
    rows = [
        ("a_0_0", "", "", 0),
        ("a_1_0", "first", "right", 1),
        ("b_0_0", "second", "searching", 1),
        ("b_0_1", "a summary", "<answer>right</answer>", 1),
        ("b_1_0", "", "", 0),
        ("b_2_0", "second", "", 0),
        ("c_0_0", "", "", 0),
        ("pad12_0_0", "", "", 0),
    ]
    names = ("uid", "input", "output", "score")
    write_rows(tmp_path / "1.jsonl", [dict(zip(names, row, strict=True)) for row in rows])
    episodes = load_run(tmp_path).episodes
    tasks = list(dict.fromkeys(episode.task_id for episode in episodes))
    assert [(tasks.index(each.task_id), each.status, each.reward, each.answer) for each in episodes] == [
        (0, "failed", None, None),
        (0, "completed", 1, None),
        (1, "completed", 1, "right"),
        (1, "failed", None, None),
        (1, "completed", 0, None),
        (2, "failed", None, None),
    ]
    assert not any(episode.metrics for episode in episodes)
