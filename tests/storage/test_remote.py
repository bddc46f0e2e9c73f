"""Google's and Azure's storage and web servers, beyond the contract."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest

from stainops.errors import StorageError
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from tests.support.archives import contents, put_slide
from tests.support.datasets import run_here


@pytest.fixture
def rangeless_site(tmp_path):
    """The URL of `tmp_path` on Python's own web server, which ignores Range."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_slide_on_a_server_that_ignores_range_fails_with_that_cause(rangeless_site, tmp_path):
    put_slide(tmp_path / "a.tiff")
    assert not run_here(f"{rangeless_site}/a.tiff", tmp_path / "out").succeeded
    [row] = Index(Dataset.open(tmp_path / "out")).sorted_rows()
    assert "ignores the Range header" in row.reason
    assert "damaged" not in row.reason


def test_a_whole_file_is_never_mistaken_for_a_part(rangeless_site, tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    file = Location.parse(f"{rangeless_site}/file")
    assert (file.read(), file.read_range(0, 3), file.read_tail(99)) == (b"content", b"con", b"content")
    for read in (lambda: file.read_range(2, 4), lambda: file.read_range(2, 99), lambda: file.read_tail(3)):
        with pytest.raises(StorageError, match="ignores the Range header"):
            read()


def test_a_large_file_is_not_downloaded_for_its_first_bytes(rangeless_site, tmp_path):
    with (tmp_path / "large").open("wb") as sparse:
        sparse.truncate(1 << 30)
    with pytest.raises(StorageError, match="ignores the Range header"):
        Location.parse(f"{rangeless_site}/large").read_range(0, 8)


def test_a_server_that_honours_range_gives_the_parts(s3, bucket):
    Location.parse(f"{bucket}/file").write(b"content")
    s3.make_public(name := bucket.removeprefix("s3://"))
    file = Location.parse(f"{s3.endpoint}/{name}/file")
    parts = [file.read_range(0, 3), file.read_range(2, 99), file.read_range(50, 99), file.read_tail(2)]
    assert parts == [b"con", b"ntent", b"", b"nt"]


@pytest.mark.slow
def test_google_is_reached_through_the_stable_class_of_gcsfs(google):
    assert type(Location.parse(google).backend._fs).__module__ == "gcsfs.core"


@pytest.mark.slow
@pytest.mark.parametrize("cloud", ["google", "azure"])
def test_a_run_gives_what_it_gives_on_a_disk_and_an_upload_again_redoes_nothing(cloud, request, tmp_path):
    url = f"{request.getfixturevalue(cloud)}/run"
    slide = put_slide(tmp_path / "in/a/é #1.tiff").read_bytes()
    (copy := Location.parse(url) / "in/a/é #1.tiff").write(slide)
    run_here(tmp_path / "in", tmp_path / "out")
    assert run_here(f"{url}/in", f"{url}/out").succeeded
    assert contents(f"{url}/out") == contents(tmp_path / "out")
    copy.write(slide)
    assert not run_here(f"{url}/in", f"{url}/out").ended


@pytest.mark.slow
def test_new_metadata_leaves_the_listed_checksum(azure):
    (file := Location.parse(f"{azure}/tagged/a.svs")).write(b"content")
    [before] = file.parent.entries()
    fsspec.filesystem("az", skip_instance_cache=True).setxattrs(file.path, reviewed="yes")
    [after] = file.parent.entries()
    assert after.version != before.version
    assert after.listed_checksum == before.listed_checksum == "md5:9a0364b9e99bb480dd25e1f0284c8555"


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["abfs", "abfss"])
def test_a_url_may_name_the_account(azure, protocol):
    folder = Location.parse(f"{protocol}://slides@stainops.dfs.core.windows.net/{protocol}")
    (folder / "a.svs").write(b"content")
    assert [entry.location for entry in folder.entries()] == [folder / "a.svs"]
    assert Location.parse(f"{azure}/{protocol}/a.svs").read() == b"content"


@pytest.mark.slow
def test_the_account_in_the_url_is_the_one_that_is_used(monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING", raising=False)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "a2V5")  # so that no credential is looked for
    leeds, york = (
        Location.parse(f"abfs://slides@{name}.dfs.core.windows.net/a") for name in ("leeds", "york")
    )
    assert (leeds.endpoint, york.endpoint) == ("leeds", "york")  # which makes no request
    assert not leeds.shares_store_with(york)
