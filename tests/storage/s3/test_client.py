"""S3 as the clouds really behave, played by a proxy in front of a real server."""

import hashlib

import pytest
import tenacity

from stainops.errors import StorageError
from stainops.storage import Location, retry
from stainops.storage.retry import ATTEMPTS
from stainops.storage.s3.connection import connect

PART = 5 << 20


@pytest.fixture
def file(bucket, proxy, monkeypatch):
    """An object. Requests for it are tried again without the waits."""
    monkeypatch.setattr(retry, "wait_random_exponential", lambda **_: tenacity.wait_none())
    (file := Location.parse(f"{bucket}/a.svs")).write(b"content")
    proxy.requests.clear()
    return file


@pytest.mark.parametrize(
    "answer",
    [(503, "SlowDown"), (400, "ThrottlingException"), (400, "KMS.ThrottlingException"), (429, "Busy")],
)
def test_throttling_is_waited_out(file, proxy, answer):
    for call in (file.read, file.entry, lambda: file.create(b"content"), lambda: list(file.parent.entries())):
        proxy.requests.clear()
        proxy.refuse = lambda *_: answer if len(proxy.requests) < 2 * ATTEMPTS + 2 else None
        assert call()


def test_throttling_and_outages_end_in_time(file, proxy, monkeypatch):
    proxy.refuse = lambda *_: (500, "InternalError")
    with pytest.raises(StorageError, match="InternalError"):
        file.read()
    assert len(proxy.requests) == ATTEMPTS
    monkeypatch.setattr(retry, "TIME_LIMIT", 0)
    proxy.refuse = lambda *_: (503, "SlowDown")
    with pytest.raises(StorageError, match=r"keeps throttling.*fewer workers"):
        file.read()


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "InvalidObjectState", "archived.*restore"),
        (400, "ExpiredToken", "has expired; log in again"),
        (403, "RequestTimeTooSkewed", "clock.*NTP"),
        (403, "AccessDenied", "permission denied.*STAINOPS_SOURCE_REQUESTER_PAYS=1"),
        (403, "RequesterPaysBucket", "the bucket is requester pays"),
        (400, "KMS.DisabledException", "KMS key"),
        (403, "SignatureDoesNotMatch", "secret key is wrong"),
    ],
)
def test_a_refusal_names_its_cause_and_cure_even_to_a_head(file, proxy, status, code, message):
    proxy.refuse = lambda *_: (status, code)
    for call in (file.read, file.entry):
        with pytest.raises(StorageError, match=message):
            call()
    assert [request.method for request in proxy.requests].count("GET") == 2  # so neither was tried again


def test_a_request_that_went_without_credentials_says_so(file, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(StorageError, match=r"anonymous request, as no credentials were found.*AWS_PROFILE"):
        Location.parse(file.url).read()


def sent_headers(location, call):
    sent, events = [], connect(location.access).client.meta.events
    events.register("before-send", note := lambda request, **_: sent.append(request.headers))
    try:
        call()
    finally:
        events.unregister("before-send", note)
    return sent[-1]


def test_the_requester_can_agree_to_pay(bucket, monkeypatch):
    monkeypatch.setenv("STAINOPS_SOURCE_REQUESTER_PAYS", "1")
    file = Location.parse(f"{bucket}/a")
    for call in (lambda: file.write(b"x"), file.read, file.entry, lambda: list(file.parent.entries())):
        assert sent_headers(file, call)["x-amz-request-payer"] == b"requester"


def test_a_write_is_guarded_by_a_checksum_or_else_by_its_signature(file, monkeypatch):
    assert sent_headers(file, lambda: file.write(b"1234", b"56789"))["x-amz-checksum-crc32"] == b"y/Q5Jg=="
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    plain = Location.parse(file.url, "dest")
    headers = sent_headers(plain, lambda: plain.write(b"1234", b"56789"))
    assert "x-amz-checksum-crc32" not in headers
    assert headers["x-amz-content-sha256"].decode() == hashlib.sha256(b"123456789").hexdigest()


def test_an_upload_in_parts_outlasts_lost_answers(file, proxy, monkeypatch):
    def lose_each_first_answer(method, path):
        proxy.fault_rate = (method, path) not in seen
        seen.add((method, path))

    monkeypatch.setattr("stainops.storage.s3.client.PART_SIZE", PART)
    seen, proxy.before, proxy.random.choice = set(), lose_each_first_answer, lambda _: "reset"
    file.write_stream([bytes(PART), b"end"])
    assert len(proxy.faults) == 4 + any(request.method == "HEAD" for request in proxy.requests)
    assert file.read() == bytes(PART) + b"end"


def test_an_etag_counts_as_a_checksum_only_where_it_is_one(moto, lax_bucket, monkeypatch):
    client, place = moto.client(), {"Bucket": lax_bucket.removeprefix("s3://"), "Key": "parts"}
    upload = {"UploadId": client.create_multipart_upload(**place)["UploadId"], **place}
    etag = client.upload_part(PartNumber=1, Body=b"content", **upload)["ETag"]
    client.complete_multipart_upload(MultipartUpload={"Parts": [{"PartNumber": 1, "ETag": etag}]}, **upload)
    monkeypatch.setenv("STAINOPS_SOURCE_KMS_KEY_ID", "alias/slides")
    root = Location.parse(lax_bucket)
    (root / "secret").write(b"123456789")
    parts, secret = (entry.checksum() for entry in root.entries())
    assert parts == f"parts-1:{hashlib.md5(hashlib.md5(b'content').digest()).hexdigest()}"
    assert secret in ("crc32:cbf43926", None)


def test_a_store_that_ignores_range_is_not_believed(lax_bucket, lax_proxy):
    (file := Location.parse(f"{lax_bucket}/a.svs")).write(b"content")
    lax_proxy.dropped_headers.add("range")
    assert (file.read_range(0, 3), file.read_tail(99)) == (b"con", b"content")
    for read in (lambda: file.read_range(2, 99), lambda: file.read_tail(3)):
        with pytest.raises(StorageError, match="ignores the Range header"):
            read()
