"""One contract, run over a folder and the three clouds' buckets."""

import hashlib

import numpy as np
import pytest

from stainops.errors import DamagedError, MissingError, SetupError, StorageError
from stainops.storage import Location, local_staging_path, move_file, move_tree

PART = 5 << 20  # the smallest that S3 takes


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("stainops.storage.s3.client.PART_SIZE", PART)
    monkeypatch.setattr("stainops.storage.s3.client.COPY_SIZE", PART)


def files_in(root):
    return {entry.location.path_under(root): entry.location.read() for entry in root.entries()}


def test_awkward_names_are_taken_literally(root):
    names = ["a b/é#1%20.svs", "x?.svs", "xy.svs", "*.svs", "[xy]y.svs", "a::b.svs", "a b/é#2.svs"]
    for name in names:
        (root / name).write(name.encode())
    (root / "*.svs").delete()
    names.remove("*.svs")
    found = {entry.location.path_under(root): entry.location.read() for entry in root.entries()}
    assert found == {name: name.encode() for name in names}


def test_ranges_come_back_in_the_order_asked(root):
    rng = np.random.default_rng(0)
    content = rng.bytes(400_000)
    (root / "file").write(content[:1000], content[1000:])
    ranges = [(int(start), int(start + rng.integers(1, 3000))) for start in rng.integers(0, 400_000, 40)]
    assert (root / "file").read_ranges(ranges) == [content[start:stop] for start, stop in ranges]


def test_only_the_first_create_wins(root):
    assert (root / "lock").create(b"first")
    assert not (root / "lock").create(b"second")
    assert (root / "lock").read() == b"first"


def test_a_listing_and_a_look_up_agree_on_the_version_and_see_a_change(root):
    (root / "a/file").write(b"one")
    [listed] = root.entries()
    assert listed == (root / "a/file").entry()
    (root / "a/file").write(b"other")
    assert (root / "a/file").entry().version != listed.version
    assert (root / "a").entry() is None


def test_deleting_a_tree_spares_its_namesakes(root):
    for name in ["a/1", "a/b/2", "ab/3"]:
        (root / name).write(b"x")
    (root / "a").delete_tree()
    assert [entry.location.path_under(root) for entry in root.entries()] == ["ab/3"]


def test_what_is_missing_says_so(root):
    assert (root / "nothing").read_if_present() is None
    assert list((root / "nothing").entries()) == []
    with pytest.raises(MissingError, match="nothing: it does not exist"):
        (root / "nothing").read()


@pytest.mark.parametrize("key", ["../x", "a/../../x", "/etc/x", "a//b", "."])
def test_no_key_leads_out_of_its_root(root, key):
    with pytest.raises(StorageError, match="not a plain path"):
        root / key


def test_slices_are_cut_short_by_the_end(root):
    (file := root / "file").write(b"0123", b"", bytearray(b"456789"))
    assert [file.read_range(*span) for span in [(0, 2), (8, 20), (10, 12), (3, 3)]] == [
        b"01",
        b"89",
        b"",
        b"",
    ]
    assert [file.read_tail(size) for size in (3, 20, 0)] == [b"789", b"0123456789", b""]


@pytest.mark.parametrize("size", [0, 7, PART, 2 * PART + 1])
def test_a_stream_is_written_whole(root, small_parts, size):
    content = np.random.default_rng(0).bytes(size)
    (root / "file").write_stream(content[start : start + 999_999] for start in range(0, size, 999_999))
    assert (root / "file").read() == content


def test_a_stream_that_fails_changes_nothing(root, small_parts, request):
    def chunks():
        yield bytes(PART + 1)
        raise DamagedError("a part is lost")

    (root / "file").write(b"old")
    with pytest.raises(DamagedError):
        (root / "file").write_stream(chunks())
    assert files_in(root) == {"file": b"old"}
    if root.protocol == "s3":
        client = request.getfixturevalue("s3").client()
        assert not client.list_multipart_uploads(Bucket=root.parent.path, Prefix=f"{root.name}/file").get(
            "Uploads"
        )


def test_a_staged_file_appears_only_at_the_end(root):
    with local_staging_path(root / "a/file") as path:
        path.write_bytes(b"content")
        assert (root / "a/file").entry() is None
    assert files_in(root) == {"a/file": b"content"}


@pytest.mark.parametrize("size", [5, PART + 1])
def test_a_move_replaces_its_target_and_can_be_repeated(root, small_parts, size):
    (root / "a é+%20.svs").write(content := np.random.default_rng(0).bytes(size))
    (root / "b/c").write(b"old")
    for _ in range(2):
        move_file(root / "a é+%20.svs", root / "b/c")
    move_file(root / "b/c", root / "b/c")
    assert files_in(root) == {"b/c": content}
    with pytest.raises(MissingError):
        move_file(root / "nothing", root / "nowhere")


@pytest.mark.parametrize("moved", [[], ["1"], ["1", "c/2"]])
def test_a_tree_that_is_partly_moved_can_be_moved_again(root, moved):
    for key in ["a/1", "a/c/2", "ab/3"]:
        (root / key).write(key.encode())
    for key in moved:
        move_file(root / "a" / key, root / "x/y" / key)
    for _ in range(2):
        move_tree(root / "a", root / "x/y")
    assert files_in(root) == {"x/y/1": b"a/1", "x/y/c/2": b"a/c/2", "ab/3": b"ab/3"}


def test_a_checksum_is_of_the_content(root):
    (root / "file").write(b"content")
    expected = f"md5:{hashlib.md5(b'content').hexdigest()}"
    assert [entry.checksum() for entry in [*root.entries(), (root / "file").entry()]] == [expected] * 2


def test_a_shallow_listing_leaves_out_subfolders(root):
    for key in ["a/1", "a/b/2"]:
        (root / key).write(b"x")
    assert [entry.location.name for entry in (root / "a").entries(deep=False)] == ["1"]


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a", "https://example.org/a.svs?token=hunter2"])
def test_credentials_in_a_url_are_refused_unrepeated(url):
    with pytest.raises(SetupError, match="credentials") as refusal:
        Location.parse(url)
    assert "hunter2" not in str(refusal.value)
