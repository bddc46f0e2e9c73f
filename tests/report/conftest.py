import shutil

import pytest

from stainops.store.dataset import Dataset
from tests.support.archives import put_slide
from tests.support.browser import browser, show
from tests.support.datasets import build_dataset

__all__ = ["browser", "show"]


@pytest.fixture(scope="session")
def two_centres(tmp_path_factory):
    """A dataset of two fields of the same tissue, one dark red and one pale. Not to be changed."""
    folder = tmp_path_factory.mktemp("report")
    for centre in ("centre-b", "centre-d"):
        put_slide(folder / f"in/{centre}/slide.tiff", centre)
    return build_dataset(folder / "in", folder / "out")


@pytest.fixture
def scratch_dataset(two_centres, tmp_path):
    """A copy of that dataset."""
    return Dataset.open(shutil.copytree(two_centres.root.path, tmp_path / "copy"))
