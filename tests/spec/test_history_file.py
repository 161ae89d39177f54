"""The history of a run that is edited again and again."""

import contextlib
import os
import shutil
from pathlib import Path

import fsspec
import pytest
import yaml

from gradsurgery._spec import history_file
from tests.support.revisions import Editor, revision

pytestmark = pytest.mark.filterwarnings("error::gradsurgery.SurgeryWarning")
HISTORY = Path("gradsurgery/history.yaml")


def whole(count):
    return yaml.dump({"version": 1, "revisions": [revision(step) for step in range(count)]}, sort_keys=False)


def edited(count, folder="."):
    editor = Editor(folder)
    for _ in range(count - 1):
        editor.edit()
    return editor


def test_a_late_edit_writes_no_more_than_an_early_one(monkeypatch):
    editor, fsync, sizes, written = edited(3), os.fsync, {}, []

    def counting(descriptor):
        status = os.fstat(descriptor)
        written.append(status.st_size - sizes.get(status.st_ino, 0))
        sizes[status.st_ino] = status.st_size
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", counting)
    monkeypatch.setattr(history_file, "write_history", None)
    monkeypatch.setattr(shutil, "copy", None)
    for count in range(4, 60):
        editor.edit()
        assert HISTORY.read_text() == whole(count)
    assert max(written[2:]) <= 2 * len(whole(1))
    editor.log.close()
    assert os.listdir(HISTORY.parent) == ["history.yaml"]


def test_at_no_moment_does_the_file_hold_part_of_an_edit(monkeypatch):
    editor, seen = edited(3), []
    for name in ("fsync", "link", "replace"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *args, call=call: (seen.append(HISTORY.read_text()), call(*args)))
    editor.edit()
    assert seen == [whole(3), whole(3), whole(3), whole(4)]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
@pytest.mark.parametrize("call", ["fsync", "link", "replace"])
def test_an_edit_that_fails_to_be_written_comes_with_the_next(call, error, monkeypatch):
    def fail_once(*_):
        monkeypatch.setattr(os, call, original)
        raise error

    editor, original = edited(3), getattr(os, call)
    monkeypatch.setattr(os, call, fail_once)
    with contextlib.suppress(KeyboardInterrupt):
        editor.edit()
    assert HISTORY.read_text() == whole(4 if error is OSError else 3)
    editor.step = 4
    editor.edit()
    editor.edit()
    assert HISTORY.read_text() == whole(6)


@pytest.mark.parametrize("pattern", ["history.yaml", ".*.spare"])
@pytest.mark.parametrize("meddle", [Path.unlink, lambda path: path.write_text("x"), lambda path: os.link(path, "kept")])
def test_files_that_someone_else_touched_are_written_anew(meddle, pattern):
    editor = edited(3)
    meddle(next(HISTORY.parent.glob(pattern)))
    for count in (4, 5, 6):
        editor.edit()
        assert HISTORY.read_text() == whole(count)
    assert not Path("kept").exists() or Path("kept").read_text() in (whole(2), whole(3))


def test_a_revision_that_never_saw_a_step_is_taken_back():
    editor = edited(4)
    editor.step = 2
    editor.edit()
    assert HISTORY.read_text() == whole(3)
    editor.edit()
    assert HISTORY.read_text() == whole(4)


def test_another_runs_history_is_kept_and_a_resumed_one_goes_on():
    edited(3).log.close()
    Editor(".", earlier=3).log.close()
    edited(2).log.close()
    files = {path.name: path.read_text() for path in HISTORY.parent.iterdir()}
    assert files == {"history.yaml": whole(2), "history.1.yaml": whole(4)}


def test_a_remote_store(tmp_path):
    edited(4, f"memory://{tmp_path.name}")
    assert fsspec.filesystem("memory").cat_file(f"{tmp_path.name}/{HISTORY}").decode() == whole(4)
