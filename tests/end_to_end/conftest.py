import pytest

from tests.support.archives import contents, put_long_slide, put_slide
from tests.support.datasets import run_here


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A folder of slides, and what a run without a cluster or a fault makes of it."""
    folder = tmp_path_factory.mktemp("undisturbed")
    put_long_slide(folder / "in/long.tiff", 9)
    put_slide(folder / "in/small.tiff", "centre-b")
    run_here(folder / "in", folder / "out")
    return folder / "in", contents(folder / "out")


@pytest.fixture
def places(undisturbed, s3, bucket):
    """SOURCE and DEST in a bucket."""
    s3.upload(undisturbed[0], f"{bucket}/in")
    return f"{bucket}/in", f"{bucket}/out"
