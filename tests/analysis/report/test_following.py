import json

import pytest

from rollgym.analysis.report import following, reading
from rollgym.analysis.report.reading import RunReader
from rollgym.errors import InputError
from tests.support import write_rows
from tests.support.runs import episode, write_run


def add(folder, text):
    with (folder / "trajectories.jsonl").open("a") as file:
        file.write(text)


def line(*arguments):
    return f"{episode(*arguments).to_json()}\n"


def outcomes(run):
    return [(one.task_id, one.reward) for one in run.episodes]


def test_only_new_lines_are_summarised_and_a_torn_one_waits(tmp_path, monkeypatch):
    reader, read = RunReader(write_run(tmp_path, [episode(1, 1), episode(2, 0)])), []
    first, summary_of = reader.read(), reading.summary_of
    monkeypatch.setattr(
        reading, "summary_of", lambda one, *rest: read.append(one.task_id) or summary_of(one, *rest)
    )
    add(tmp_path, line(3, 1) + line(4, 1)[:50])
    assert outcomes(reader.read())[2:] == [("3", 1)]
    add(tmp_path, line(4, 1)[50:])
    assert reader.read().episodes[0] is first.episodes[0] and read == ["3", "4"]


def test_a_replay_a_rewritten_file_and_damage_are_noticed(tmp_path):
    reader = RunReader(write_run(tmp_path, [episode(1, None), episode(2, 0)]))
    reader.read()
    add(tmp_path, line(1, 1))
    assert outcomes(reader.read()) == [("2", 0), ("1", 1)]
    write_run(tmp_path, [episode(7, 1), episode(8, 1), episode(9, 1), episode(10, 1)])
    assert outcomes(reader.read()) == [(str(task), 1) for task in range(7, 11)]
    add(tmp_path, "junk\n")
    with pytest.raises(InputError, match="line 5"):
        reader.read()


def test_only_a_dump_that_changed_is_read_again(tmp_path):
    row = {"input": "q", "output": "a", "score": 1}
    write_rows(tmp_path / "1.jsonl", [row])
    reader = RunReader(tmp_path)
    [first] = reader.read().episodes
    write_rows(tmp_path / "2.jsonl", [row])
    old, new = reader.read().episodes
    assert old is first and new.step == 2


def test_a_watch_waits_for_episodes_and_ends_with_the_run(cli, tmp_path, monkeypatch):
    write_run(tmp_path, [])
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": {"n": 1, "task_count": 2}}))
    lines, pages = [line(1, 1), "", line("second", 0)], []

    def sleep(seconds):
        pages.append((tmp_path / "report.html").exists())
        add(tmp_path, lines.pop(0))

    monkeypatch.setattr(following.time, "sleep", sleep)
    status, out, err = cli("report", tmp_path, "--watch", "--json", "--table", tmp_path / "table.md")
    assert status == 0 and json.loads(out)["runs"][0]["finished"] and pages == [False, True, True]
    assert err.count("waiting") == 1 and err.count(": 1 episodes") == 1
    assert (
        "second" in (tmp_path / "report.html").read_text() and "0.500" in (tmp_path / "table.md").read_text()
    )


def test_ctrl_c_ends_a_watch_with_its_last_report(cli, tmp_path, monkeypatch):
    def interrupt(seconds):
        raise KeyboardInterrupt

    monkeypatch.setattr(following.time, "sleep", interrupt)
    status, out, _ = cli("report", write_run(tmp_path, [episode(1, 1)]), "--watch")
    assert status == 0 and "pass@1" in out
    assert cli("report", tmp_path / "missing", "--watch")[0] == 2 and not (tmp_path / "missing").exists()


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_watch_outlasts_only_passing_damage(cli, tmp_path, monkeypatch, is_mended):
    add(write_run(tmp_path, [episode(1, 1)]), "junk\n")
    (tmp_path / "run.json").write_text(json.dumps({"format": 1, "settings": {"n": 1, "task_count": 1}}))
    mend = (tmp_path / "trajectories.jsonl").write_text
    monkeypatch.setattr(following.time, "sleep", lambda seconds: is_mended and mend(line(1, 1)))
    status, _, err = cli("report", tmp_path, "--watch")
    assert (status, "line 2" in err) == ((0, False) if is_mended else (2, True))
