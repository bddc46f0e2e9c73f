"""The cohort that the tests of tiles and training share, and ways to read its dataset without stainops."""

import shutil

import numpy as np
import pandas as pd
import pytest
import zarr

from stainops import write_tiles
from stainops.synthetic import write_slide
from tests.support.archives import field, islands, put_slide
from tests.support.datasets import build_dataset

LARGE = "centre-a/large.tiff"
SMALL = {
    "centre-a/a1.tiff": ("p1", "normal"),
    "centre-a/a2.tiff": ("p1", "tumour"),
    "centre-b/b1.tiff": ("p2", "normal"),
    "centre-b/b2.tiff": ("p3", "tumour"),
    "centre-c/c1.tiff": ("p4", "normal"),
    "centre-c/c2.tiff": ("p5", "tumour"),
    "centre-c/c3.tiff": ("p2", "normal"),
}


def read_index(dest):
    return pd.read_parquet(dest / "tiles.parquet")


def read_level(dest, slide_id, output="normalized", level=0):
    """Return a whole (c, y, x) level of a slide, as zarr reads it."""
    return zarr.open_array(dest / f"slides/{slide_id}.zarr/{output}/{level}", mode="r")[:]


def tile_at(planes, x, y, side):
    return planes[:, y : y + side, x : x + side]


def max_difference(first, second):
    """Return the greatest absolute difference between two arrays of the same shape."""
    assert first.shape == second.shape
    return np.abs(np.asarray(first, np.float32) - np.asarray(second, np.float32)).max()


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """An archive of seven small slides from three centres, and a large one of two blocks and an odd size."""
    folder = tmp_path_factory.mktemp("archive")
    write_slide(folder / LARGE, islands(4701, 1103, [(0, 0), (3900, 400), (4301, 803)]))
    lines = ["slide,patient,label,Grade,age,months,died", f"{LARGE},p0,tumour,2,70.5,3,1"]
    for number, (slide_id, (patient, label)) in enumerate(SMALL.items()):
        put_slide(folder / slide_id, slide_id.partition("/")[0], seed=3 + number)
        n = int(patient[1])
        lines.append(f"{slide_id},{patient},{label},{1 + n % 2},{50 + n if n < 5 else ''},{10 * n},{n % 2}")
    (folder / "cohort.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="session")
def built(archive, tmp_path_factory):
    """A function that returns the archive's dataset with the given `outputs`, indexed in 64 px tiles.

    Each dataset is built once and shared, so tests must not change it.
    """
    made = {}

    def build(outputs="concentrations,normalized"):
        if outputs not in made:
            made[outputs] = dest = tmp_path_factory.mktemp("dataset")
            build_dataset(
                archive,
                dest,
                outputs=outputs,
                table=archive / "cohort.csv",
                keep_columns="*",
                method="macenko",
            )
            write_tiles(dest, size=64)
        return made[outputs]

    return build


@pytest.fixture
def dest(built, tmp_path):
    """A copy of the dataset with both outputs, which a test may change."""
    return shutil.copytree(built(), tmp_path / "dest")


@pytest.fixture
def source(tmp_path):
    """An archive of two slides whose patients are unknown, which a test may change."""
    for name, seed in (("case1_a", 0), ("case1_b", 1)):
        write_slide(tmp_path / f"source/centre-a/{name}.tiff", field(seed=seed))
    return tmp_path / "source"
