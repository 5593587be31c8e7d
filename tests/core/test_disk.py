import pytest

from agentenv_trl.core.disk import drafting, writing


def test_the_systems_own_error_for_a_full_disk_is_put_in_words(tmp_path):
    with pytest.raises(OSError, match=r"model: the disk is full\. Make room"), writing(tmp_path / "model"):
        raise RuntimeError("I/O error: No space left on device (os error 28)")


def test_another_error_is_not_blamed_on_the_disk_and_leaves_no_draft(tmp_path):
    with pytest.raises(ZeroDivisionError), drafting(tmp_path / "model") as draft:
        (draft / "weights").write_text(str(1 / 0))
    assert not list(tmp_path.iterdir())


def test_a_draft_replaces_its_own_files_and_no_others(tmp_path):
    (tmp_path / "ref").mkdir()
    for name in ("summary", "weights", "ref/weights"):
        (tmp_path / name).write_text("old")
    with drafting(tmp_path) as draft:
        (draft / "ref").mkdir()
        for name in ("weights", "ref/weights"):
            (draft / name).write_text("new")
    files = {each.relative_to(tmp_path).as_posix(): each.read_text() for each in tmp_path.rglob("*") if each.is_file()}
    assert files == {"summary": "old", "weights": "new", "ref/weights": "new"}
