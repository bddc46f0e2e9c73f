"""What SOURCE may be."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from stainops.errors import SetupError, StorageError
from stainops.storage import concurrently
from tests.support.listings import TIFF, Archive, dicom
from tests.support.s3 import MINIO


@pytest.mark.parametrize("name", ["a b.svs", "scan", ".hidden.tif", "misnamed.txt"])
def test_a_single_slide_is_known_by_its_name(archive, name):
    archive.put([f"site/{name}", f"site/{name}.2.svs"])
    assert archive.ids(source=f"site/{name}") == [name]


def test_a_single_slide_on_a_web_server(tmp_path):
    (tmp_path / "a b.svs").write_bytes(TIFF)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        try:
            [slide] = Archive(f"{site}/a%20b.svs").slides()
            assert (slide.id, slide.files[0].location.read()) == ("a b.svs", TIFF)
            with pytest.raises(SetupError, match="does not exist"):
                Archive(f"{site}/b.svs").slides()
            with pytest.raises(SetupError, match="is not a slide"):
                Archive(site).slides()
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("nowhere", "does not exist"),
        ("notes", "no slides among its 1 file"),
        ("notes/a.txt", "is not a slide"),
    ],
)
def test_a_source_without_slides_is_refused(archive, source, message):
    archive.put({"notes/a.txt": b"text"})
    with pytest.raises(SetupError, match=message):
        archive.slides(source)


def test_a_wrong_bucket_is_refused(bucket):
    with pytest.raises(SetupError, match="does not exist"):
        Archive(f"{bucket}-typo/slides").slides()


def test_a_whole_bucket_of_several_pages_with_folder_markers(bucket, s3):
    names = [f"site/{number:04}.svs" for number in range(1010)]
    put = partial(s3.client().put_object, Bucket=bucket.removeprefix("s3://"))
    concurrently(lambda key: put(Key=key), ["site/", "empty.svs/", "site_$folder$", *names])
    assert Archive(bucket).ids() == Archive(f"{bucket}/").ids() == names


@pytest.mark.skipif(not MINIO, reason="moto enforces no policy on anonymous listings")
def test_a_bucket_that_opens_only_one_prefix_or_key(bucket, s3, monkeypatch):
    name = bucket.removeprefix("s3://")
    Archive(bucket).put({"open/a.svs": TIFF, "closed/b.dcm": dicom(1, 100)})
    anyone = {"Effect": "Allow", "Principal": "*"}
    readable = [f"arn:aws:s3:::{name}/open/*", f"arn:aws:s3:::{name}/closed/b.dcm"]
    only_open = {"StringLike": {"s3:prefix": "open/*"}}
    statements = [
        anyone | {"Action": "s3:GetObject", "Resource": readable},
        anyone | {"Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{name}", "Condition": only_open},
    ]
    s3.client().put_bucket_policy(
        Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": statements})
    )
    monkeypatch.setenv("STAINOPS_SOURCE_ANONYMOUS", "1")
    assert Archive(f"{bucket}/open").ids() == ["a.svs"]
    assert Archive(f"{bucket}/closed/b.dcm").ids() == ["b.dcm"]
    with pytest.raises(StorageError, match="permission denied"):
        Archive(f"{bucket}/closed").slides()
