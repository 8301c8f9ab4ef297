import json

import pytest

from rollgym.runs.json_lines import Damaged, mend_last_line, read_json_lines

WHOLE = b'{"a": 1}\n\n{"b": "\xc3\xa9"}\n'


@pytest.mark.parametrize("length", range(len(WHOLE) + 1))
def test_wherever_a_file_is_cut_mending_keeps_what_the_reader_saw(tmp_path, length):
    path = tmp_path / "lines.jsonl"
    path.write_bytes(WHOLE[:length])
    seen = [line.value for line in read_json_lines(path, json.loads) if line.value]
    assert len(seen) == WHOLE[:length].count(b"}")
    with path.open("a+b") as file:
        mend_last_line(file, json.loads)
        file.write(b'"next"\n')
    assert [line.value for line in read_json_lines(path, json.loads)] == [*seen, "next"]


def test_damage_before_the_end_is_refused_unless_writers_go_on_after_it(tmp_path):
    path = tmp_path / "lines.jsonl"
    path.write_bytes(b'1\n\n{"a\n2')
    with pytest.raises(Damaged, match="line 3"):
        list(read_json_lines(path, json.loads))
    assert list(read_json_lines(path, json.loads, torn_anywhere=True)) == [(1, 0, 1), (3, 3, None), (4, 7, 2)]
