"""Requests and faults, seen by a proxy in front of a real S3 server."""

from collections import Counter
from pathlib import Path

import pytest

from stainops.errors import SetupError
from stainops.pipeline.run import run
from stainops.storage import Location
from tests.support.archives import contents, put_long_slide, put_slide, table
from tests.support.datasets import run_here
from tests.support.s3 import s3_server


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A folder of slides, and what an undisturbed run makes of it."""
    folder = tmp_path_factory.mktemp("archive")
    put_long_slide(folder / "in/long.tiff", 3)
    for name in ["é #1 100%?.TIFF", "a/[x]*.tiff", "b/[x]*.tiff"]:
        put_slide(folder / "in" / name)
    run_here(folder / "in", folder / "out")
    return folder / "in", contents(folder / "out")


@pytest.fixture
def places(archive, s3, bucket):
    s3.upload(archive[0], f"{bucket}/in")
    return f"{bucket}/in", f"{bucket}/out"


def test_each_shard_is_one_write_and_no_read(archive, places, proxy):
    assert run_here(*places).succeeded
    shards = Counter((request.method, request.path) for request in proxy.requests if "/c/0/" in request.path)
    assert Counter(method for method, _ in shards.elements()) == {
        "PUT": sum("/c/" in key for key in archive[1])
    }
    assert not [request for request in proxy.requests if "/in/" in request.path and request.method == "PUT"]
    assert contents(places[1]) == archive[1]


def test_with_nothing_new_no_slide_is_fetched_and_no_cluster_starts(places, proxy, deaf):
    run_here(*places)
    proxy.requests.clear()
    summary = run(*places, address=deaf)  # there is no such cluster
    assert (summary.ended, summary.unchanged) == ([], 4)
    assert not [request for request in proxy.requests if ".tiff" in request.path.lower()]


def test_a_record_deleted_from_a_bucket_is_noticed(places):
    run_here(*places)
    Location.parse(f"{places[1]}/slides/long.tiff.zarr/zarr.json").delete()
    assert [row.slide_id for row in run_here(*places).ended] == ["long.tiff"]


def test_a_tenth_of_requests_failing_changes_nothing(archive, places, proxy):
    proxy.fault_rate = 0.1
    assert run_here(*places).succeeded
    assert set(proxy.faults) == {"503", "reset", "short"}
    proxy.fault_rate = 0
    assert contents(places[1]) == archive[1]


def test_a_denied_write_is_reported_once_and_the_next_run_resumes(archive, places, proxy):
    def level_0_writes(status):
        puts = (r for r in proxy.requests if (r.method, r.status) == ("PUT", status))
        return {r.path for r in puts if "long.tiff.zarr/normalized/0/c/" in r.path}

    denied = "long.tiff.zarr/normalized/0/c/0/0/1"
    proxy.refuse = lambda method, path: (403, "AccessDenied") if path.endswith(denied) else None
    [failure] = run_here(*places).failures
    assert f"{denied}: permission denied" in failure.reason
    assert sum(request.status == 403 for request in proxy.requests) == 1

    written = level_0_writes(200)
    proxy.refuse = lambda method, path: None
    proxy.requests.clear()
    assert run_here(*places).succeeded
    assert written
    assert len(level_0_writes(200)) == len(level_0_writes(200) - written) == 3 - len(written)
    assert contents(places[1]) == archive[1]


def test_a_full_disk_is_reported_and_the_next_run_completes(archive, tmp_path, monkeypatch):
    def open_on_full_disk(path, mode="r", *arguments, opener=Path.open, **options):
        if mode == "wb" and "lease" not in path.parts and any((tmp_path / "slides").rglob("c")):
            opener(path, mode).close()
            return opener(Path("/dev/full"), mode)
        return opener(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", open_on_full_disk)
        summary = run_here(archive[0], tmp_path)
    assert len(summary.failures) == 4
    assert all(
        "No space left" in reason for reason in [summary.unsaved, *(r.reason for r in summary.failures)]
    )
    assert run_here(archive[0], tmp_path).succeeded
    assert contents(tmp_path) == archive[1]


def test_no_key_makes_a_write_outside_dest(archive, moto, lax_bucket, tmp_path):
    slide = (archive[0] / "long.tiff").read_bytes()
    for key in ("in/fine.tiff", "in/../../../../up.tiff"):
        moto.client().put_object(Bucket=lax_bucket.removeprefix("s3://"), Key=key, Body=slide)
    [failure] = run_here(f"{lax_bucket}/in", tmp_path / "a/b/out").failures
    assert "up.tiff" in failure.slide_id
    assert all(tmp_path / "a/b/out" in path.parents for path in tmp_path.rglob("*") if path.is_file())


def test_source_and_dest_can_be_on_different_stores_and_no_secret_is_stored(
    archive, s3, places, tmp_path, monkeypatch
):
    with s3_server(tmp_path, "other-key", "other-secret") as other:
        for name, value in other.environment.items():
            monkeypatch.setenv(name.replace("AWS", "STAINOPS_DEST"), value)
        dest = other.new_bucket()
        assert run_here(places[0], dest).succeeded
        assert contents(dest) == archive[1]
        stored = b"".join(entry.location.read() for entry in Location.parse(dest, "dest").entries())
        stored += str(table(dest)).encode()
    assert not [word for word in (s3.key, s3.secret, other.key, other.secret) if word.encode() in stored]


def test_a_public_bucket_needs_no_credentials(archive, s3, places, tmp_path, monkeypatch):
    s3.make_public(places[0].split("/")[2])
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    run_here(places[0], tmp_path)
    assert contents(tmp_path) == archive[1]


def test_what_cannot_start_says_why(places, proxy):
    source, dest = places
    for wrong, cause in [
        (("s3://no-such-bucket/in", dest), "no-such-bucket"),
        ((source, "s3://no-such-bucket/out"), "bucket does not exist"),
        ((f"{source}/nothing", dest), "nothing"),
    ]:
        with pytest.raises(SetupError, match=cause):
            run_here(*wrong)
    proxy.refuse = lambda method, path: (403, "AccessDenied") if method == "PUT" else None
    with pytest.raises(SetupError, match=r"cannot write .* permission denied"):
        run_here(source, dest)
