import pytest

from stainops.storage import Location
from tests.support.listings import Archive


@pytest.fixture
def local(tmp_path):
    return Archive(tmp_path / "archive [2024]")


@pytest.fixture(params=["local", "s3"])
def archive(request):
    if request.param == "local":
        return request.getfixturevalue("local")
    return Archive(request.getfixturevalue("bucket") + "/archive [2024]")


@pytest.fixture
def reads(monkeypatch):
    """The names of the files that have been read."""
    names, read_range = set(), Location.read_range
    monkeypatch.setattr(Location, "read_range", lambda at, *span: names.add(at.name) or read_range(at, *span))
    return names
