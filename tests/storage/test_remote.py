"""Google's and Azure's storage, beyond the contract."""

import fsspec
import pytest

from stainops.storage import Location
from tests.support.archives import contents, put_slide
from tests.support.datasets import run_here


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
