import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.archive.names import (
    escape_path,
    match_finished,
    match_glob,
    match_with_former_ids,
    path_fault,
    resolve_names,
)
from tests.support.listings import TIFF, Archive


@pytest.mark.parametrize(
    "key", ["../up.svs", "a/../../up.svs", "./a.svs", "a//b.svs", "/a.svs", "..\\up.svs"]
)
def test_keys_that_are_no_plain_path_fail_by_name(lax_bucket, moto, key):
    moto.client().put_object(Bucket=lax_bucket.removeprefix("s3://"), Key=f"slides/{key}", Body=TIFF)
    [slide] = Archive(f"{lax_bucket}/slides").slides()
    assert slide.id == key.replace("\\", "\\x5c")
    assert "rename it" in slide.fault


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        (b"caf\xe9.svs", "UTF-8"),
        (b"two\nlines.svs", "control character"),
        (b"a\\b.svs", "backslash"),
        ("é".encode() * 124 + b".svs", "too long"),
        (b"/".join([b"x" * 200] * 4) + b".svs", "longer than 768"),
        (b"a.svs.ZARR/b.svs", ".zarr"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_names_that_no_output_can_take_fail_by_name(local, name, fault):
    local.put([os.fsdecode(name)])
    [slide] = local.slides()
    assert fault in slide.fault
    assert slide.id.isprintable()
    assert slide.url.encode().startswith(local.root.url.encode())


@given(st.lists(st.sampled_from(["/", ".", "..", "a", "\\", "\\x0a", "\n", ".zarr", "\udce9"])).map("".join))
def test_a_key_without_a_fault_stays_inside_dest(key):
    assert escape_path(key).isprintable()
    if path_fault(key) is None:
        assert escape_path(key) == key
        assert os.path.normpath(f"/dest/{key}.zarr") == f"/dest/{key}.zarr"


def test_a_name_that_is_spelt_out_is_no_glob():
    ids = ["a/s[1].svs", "a/s1.svs", "b/s2.svs"]
    assert match_glob(ids, "a/s[1].svs") == match_glob(ids, "s[1].svs", or_file_name=True) == {"a/s[1].svs"}
    assert (
        match_glob(ids, "*/s[12].svs")
        == match_glob(ids, "s[12].svs", or_file_name=True)
        == {"a/s1.svs", "b/s2.svs"}
    )
    assert match_glob(ids, "s[12].svs") == set()


def row(slide_id, *former_ids, has_output=True):
    return SimpleNamespace(slide_id=slide_id, former_ids=former_ids, has_output=has_output)


def test_a_name_means_its_present_owner_or_else_its_former_ones():
    rows = [row("a/new.svs", "a/old.svs", "taken.svs"), row("b.svs", "a/old.svs"), row("taken.svs")]
    assert match_with_former_ids(rows, "taken*") == rows[2:]
    assert match_with_former_ids(rows, "old.*") == rows[:2]
    assert resolve_names(["taken.svs", "a/old.svs", " new ", "old"], rows, str.strip) == {
        "taken.svs": ["taken.svs"],
        "a/old.svs": ["a/new.svs", "b.svs"],
        " new ": ["a/new.svs"],
        "old": [],
    }


def test_only_present_ids_with_output_match_as_finished():
    rows = [row("b.svs", "old.svs"), row("a.svs"), row("c.svs", has_output=False)]
    assert match_finished(rows, "*") == ["a.svs", "b.svs"]
    assert match_finished(rows, "old.svs") == []
