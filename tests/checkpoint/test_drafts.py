"""What a save does to the folder around its file."""

import os
import stat

import pytest

import layerseq as ls

HEX = "0123456789abcdef"


def test_a_save_leaves_its_neighbours_and_no_litter(tmp_path):
    names = [".layerseq-venv", ".layerseq-abcd1234", ".layerseq-draft-mine", f".layerseq-draft-{HEX * 2}.bak"]
    names += ["file.shards-old", f"file.shards-{HEX}.bak", f"other.shards-{HEX}"]
    for name in names:
        (tmp_path / name).mkdir()
        (tmp_path / name / "draft").write_text("mine")
    ls.save(tmp_path / "file", 1)
    assert set(os.listdir(tmp_path)) == {"file", *names}
    assert all((tmp_path / name / "draft").read_text() == "mine" for name in names)


def test_a_lock_file_that_a_killed_save_left_alone_is_removed(tmp_path):
    (tmp_path / f".layerseq-draft-{HEX * 2}.lock").touch()
    ls.save(tmp_path / "file", 1)
    assert os.listdir(tmp_path) == ["file"]


def test_the_file_is_flushed_before_it_replaces_the_old_one_and_the_folder_after(tmp_path, monkeypatch):
    path, flushed = tmp_path / "file", []
    ls.save(path, "old")
    monkeypatch.setattr(os, "fsync", lambda file: flushed.append((os.fstat(file).st_ino, ls.load(path))))
    ls.save(path, "new")
    assert flushed == [(path.stat().st_ino, "old"), (tmp_path.stat().st_ino, "new")]


@pytest.mark.parametrize("fails", [stat.S_ISREG, stat.S_ISDIR], ids=["file", "folder"])
def test_only_a_file_that_cannot_be_flushed_fails_the_save(fails, tmp_path, monkeypatch):
    def fsync(file):
        if fails(os.fstat(file).st_mode):
            raise OSError("cannot flush")

    ls.save(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", fsync)
    if fails is stat.S_ISDIR:
        ls.save(tmp_path / "file", "new")
        assert ls.load(tmp_path / "file") == "new"
    else:
        with pytest.raises(ls.StorageError, match="untouched"):
            ls.save(tmp_path / "file", "new")
        assert ls.load(tmp_path / "file") == "old"
    assert os.listdir(tmp_path) == ["file"]
