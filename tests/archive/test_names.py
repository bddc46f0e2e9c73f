import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.archive.names import fault_of, match_glob, printable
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
    assert printable(key).isprintable()
    if fault_of(key) is None:
        assert printable(key) == key
        assert os.path.normpath(f"/dest/{key}.zarr") == f"/dest/{key}.zarr"


def test_a_name_that_is_spelt_out_is_no_glob():
    ids = ["a/s[1].svs", "a/s1.svs", "b/s2.svs"]
    assert match_glob(ids, "a/s[1].svs") == match_glob(ids, "s[1].svs", or_name=True) == {"a/s[1].svs"}
    assert (
        match_glob(ids, "*/s[12].svs")
        == match_glob(ids, "s[12].svs", or_name=True)
        == {"a/s1.svs", "b/s2.svs"}
    )
    assert match_glob(ids, "s[12].svs") == set()
