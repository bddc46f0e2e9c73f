import uuid

import pytest

from stainops.storage import Location
from tests.support import emulators


@pytest.fixture(scope="session")
def google():
    with emulators.google() as url:
        yield url


@pytest.fixture(scope="session")
def azure(tmp_path_factory):
    with emulators.azure(tmp_path_factory.mktemp("azurite")) as url:
        yield url


@pytest.fixture(
    params=[
        "tmp_path",
        "bucket",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("google", "azure")),
    ]
)
def root(request):
    """An empty place in each kind of storage."""
    return Location.parse(request.getfixturevalue(request.param)) / uuid.uuid4().hex
