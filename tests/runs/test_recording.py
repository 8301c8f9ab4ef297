from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

from rollgym.runs.recording import append_record
from tests.support import read_run
from tests.support.replay import play


async def test_many_workers_append_whole_lines_after_a_torn_one(smol, tmp_path):
    record = (await play(smol, "word " * 3000 + "<answer>x</answer>"))[0]
    (tmp_path / "run.json").write_text('{"format": 1}')
    append_record(tmp_path, record)
    with (tmp_path / "trajectories.jsonl").open("ab") as file:
        file.write(b'{"task_id": ' + b" " * 100_000)
    with ProcessPoolExecutor(3, get_context("spawn")) as workers:
        list(workers.map(partial(append_record, tmp_path), [record] * 30))
    assert [episode["response_ids"] for episode in read_run(tmp_path)] == [record.response_ids] * 31
