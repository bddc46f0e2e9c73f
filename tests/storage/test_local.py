import errno
import os
import resource
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.errors import StorageError
from stainops.storage import Location, move_tree
from stainops.storage.local import atomic_path


@given(st.lists(st.sampled_from([0, 1, 4095, 4096, 4097, 2**22 - 1, 2**22, 2**23 + 5]), max_size=4))
def test_a_file_is_its_parts_end_to_end(tmp_path_factory, sizes):
    path = tmp_path_factory.getbasetemp() / "parts"
    parts = list(map(np.random.default_rng(0).bytes, sizes))
    Location.parse(path).write(*parts)
    assert path.read_bytes() == b"".join(parts)


def test_a_write_that_is_cut_short_leaves_the_old_content(tmp_path):
    place, limits = Location.parse(tmp_path / "a"), resource.getrlimit(resource.RLIMIT_FSIZE)
    place.write(b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(StorageError, match="No space left"):
            place.write(bytes(2**21 + 1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def refusing(code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    return refuse


def test_only_the_first_create_wins_without_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", refusing(errno.EPERM))  # as exFAT does
    lock = Location.parse(tmp_path / "lock")
    assert [lock.create(b"first"), lock.create(b"second")] == [True, False]
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"first"]


def test_a_file_is_synced_before_it_has_its_name_and_its_folders_after(tmp_path, monkeypatch):
    file, synced = tmp_path / "new/a", []

    def note(handle):
        synced.append(
            (os.fstat(handle if isinstance(handle, int) else handle.fileno()).st_ino, file.exists())
        )

    monkeypatch.setattr(os, "fsync", note)
    Location.parse(file).write(b"x")
    order = [(tmp_path, False), (file, False), (file.parent, True)]
    assert synced == [(path.stat().st_ino, named) for path, named in order]


def test_a_tree_moves_to_another_volume(tmp_path, monkeypatch):
    def rename(path, target, rename=Path.replace):
        return rename(path, target) if path.parent == Path(target).parent else refusing(errno.EXDEV)()

    root = Location.parse(tmp_path)
    (root / "a/from/b/c").write(b"x")
    monkeypatch.setattr(Path, "replace", rename)
    move_tree(root / "a/from", root / "to")
    assert [(entry.location.path_under(root), entry.location.read()) for entry in root.entries()] == [
        ("to/b/c", b"x")
    ]


def test_a_stream_clears_what_a_killed_writer_of_the_same_file_left(tmp_path):
    writers = [atomic_path(tmp_path / name) for name in ("a.tif", "b.tif")]
    ours, theirs = (writer.__enter__() for writer in writers)
    ours.touch()
    theirs.touch()
    Location.parse(tmp_path / "a.tif").write_stream([b"x"])
    assert set(tmp_path.iterdir()) == {tmp_path / "a.tif", theirs}


def test_free_space_is_known_before_the_folder_is_made(tmp_path):
    volume = os.statvfs(tmp_path)
    assert Location.parse(tmp_path / "a/b").free_bytes() == pytest.approx(
        volume.f_bavail * volume.f_frsize, rel=0.1
    )
    assert Location.parse("s3://a/b").free_bytes() is None
