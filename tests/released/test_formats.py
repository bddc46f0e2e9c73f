"""A dataset of every released format version, exactly as that release wrote it, must open whole."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import zarr

import stainops
from stainops.pipeline.repair import verify
from stainops.store.dataset import Dataset
from tests.support.archives import put_slide, table
from tests.support.datasets import run_here

DONE = ["a/small.tiff", "b/long.tiff"]


@pytest.fixture(params=[1])
def frozen(request, tmp_path):
    name = f"format-{request.param}"
    with zipfile.ZipFile(Path(__file__).with_name(f"{name}.zip")) as archive:
        archive.extractall(tmp_path / name)
    return tmp_path / name


def test_every_pixel_and_tile_is_read(frozen):
    findings = verify(Dataset.open(frozen / "out"))
    assert {finding.slide_id: finding.damage for finding in findings} == {name: [] for name in DONE}
    plain = {name: zarr.open_group(frozen / f"out/slides/{name}.zarr", mode="r") for name in DONE}
    for name, group in plain.items():
        slide = stainops.open_slide(frozen / "out", name)
        for image in ("concentrations", "normalized"):
            assert len(getattr(slide, image)) == len(group[image])
            for number, level in enumerate(getattr(slide, image)):
                np.testing.assert_array_equal(level[:], group[f"{image}/{number}"][:])

    tiles = stainops.TileDataset(frozen / "out")
    assert tiles.classes == ["normal", "tumour"]
    for number, (image, _) in enumerate(tiles):
        at = tiles.tile(number)
        stored = plain[at.slide_id]["normalized/0"][:, at.y : at.y + 64, at.x : at.x + 64]
        np.testing.assert_array_equal(image, stored)


def test_a_run_adds_to_it_and_redoes_nothing(frozen, s3, bucket):
    put_slide(frozen / "in/b/new.tiff")
    s3.client().create_bucket(Bucket=frozen.name)
    s3.upload(frozen, url := f"s3://{frozen.name}")
    summary = run_here(f"{url}/in", f"{url}/out")
    assert {row.slide_id: row.status for row in summary.ended} == {
        "b/empty.svs": "failed",
        "b/new.tiff": "done",
    }
    rows = table(f"{url}/out")
    assert (rows["a/small.tiff"]["patient"], rows["a/blank.tiff"]["status"]) == ("007", "rejected")
