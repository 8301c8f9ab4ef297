import pytest

from rollgym.data.paths import atomic_write


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


def test_the_only_writer_takes_over_the_draft_that_a_kill_left(tmp_path):
    (tmp_path / ".out.new").write_bytes(b"left behind")
    with atomic_write(tmp_path / "out", locked=True) as file:
        file.write(b"new")
        assert not (tmp_path / "out").exists()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"out": b"new"}
