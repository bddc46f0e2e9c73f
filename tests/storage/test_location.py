"""One contract, run over a folder and a bucket."""

import pickle
import resource

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.errors import MissingError, SetupError, StorageError
from stainops.storage import Location


@pytest.fixture(params=["folder", "bucket"])
def root(request, tmp_path):
    return Location.parse(tmp_path if request.param == "folder" else request.getfixturevalue("bucket"))


def test_awkward_names_are_taken_literally(root):
    names = ["a b/é#1%20.svs", "x?.svs", "xy.svs", "*.svs", "[xy]y.svs", "a::b.svs"]
    for name in names:
        (root / name).write(name.encode())
    (root / "*.svs").delete()
    names.remove("*.svs")
    found = {entry.location.key_under(root): entry.location.read() for entry in root.entries()}
    assert found == {name: name.encode() for name in names}


def test_ranges_come_back_in_the_order_asked(root):
    rng = np.random.default_rng(0)
    content = rng.bytes(400_000)
    (root / "file").write(content[:1000], content[1000:])
    ranges = [(int(start), int(start + rng.integers(1, 3000))) for start in rng.integers(0, 400_000, 40)]
    assert (root / "file").read_ranges(ranges) == [content[start:stop] for start, stop in ranges]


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
    assert [entry.location.key_under(root) for entry in root.entries()] == ["ab/3"]


def test_what_is_missing_says_so(root):
    assert (root / "nothing").read_if_present() is None
    assert list((root / "nothing").entries()) == []
    with pytest.raises(MissingError, match="nothing: it does not exist"):
        (root / "nothing").read()


@pytest.mark.parametrize("key", ["../x", "a/../../x", "/etc/x", "a//b", "."])
def test_no_key_leads_out_of_its_root(root, key):
    with pytest.raises(StorageError, match="not a plain path"):
        root / key


def test_each_role_has_its_own_credentials_and_none_is_printed(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "shared-key")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "shared-token")
    monkeypatch.setenv("STAINOPS_DEST_ACCESS_KEY_ID", "dest-key")
    source, dest = Location.parse("s3://a/b"), pickle.loads(pickle.dumps(Location.parse("s3://a/c", "dest")))
    assert (source.access.key, source.access.token) == ("shared-key", "shared-token")
    assert (dest.access.key, dest.access.token) == ("dest-key", None)
    assert "dest-key" not in f"{dest} {dest!r} {dest.access!r}"


@pytest.mark.parametrize("url", ["s3://key:hunter2@bucket/a", "https://example.org/a.svs?token=hunter2"])
def test_credentials_in_a_url_are_refused_unrepeated(url):
    with pytest.raises(SetupError, match="credentials") as refusal:
        Location.parse(url)
    assert "hunter2" not in str(refusal.value)
