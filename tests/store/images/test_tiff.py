"""`--outputs tiff`, as other people's readers see it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tifffile
import tiffslide
import zarr
from PIL import Image

import stainops
from stainops.curation.verify import verify
from stainops.errors import StorageError
from stainops.pipeline.apply import SlideWork, finish_slide
from stainops.store.dataset import Dataset
from stainops.store.images.tiff import TiffWriter
from stainops.store.images.tiff_header import objective_power
from stainops.synthetic import write_slide
from tests.support.archives import contents, field, islands, put_slide
from tests.support.datasets import build_dataset, run_here
from tests.support.jpeg import assert_within_jpegs_error

WIDTH, HEIGHT, MPP = 8461, 701, 0.2527  # three blocks, six levels
CORNERS = [(0, 0), (3900, 200), (WIDTH - 400, HEIGHT - 300)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiff")
    (folder / "in").mkdir()
    write_slide(folder / "in/a.tiff", islands(WIDTH, HEIGHT, CORNERS), mpp=MPP)
    build_dataset(folder / "in", folder / "out", outputs="normalized,tiff", method="macenko")
    return folder


@pytest.fixture(scope="module")
def tiff(folder):
    return folder / "out/tiff/a.tiff.tif"


@pytest.fixture(scope="module")
def exact(folder):
    image = zarr.open_group(folder / "out/slides/a.tiff.zarr/normalized", mode="r")
    return [image[str(level)][:, : HEIGHT >> level, : WIDTH >> level] for level in range(6)]


@pytest.mark.parametrize("reader", ["openslide", "tiffslide"])
def test_a_slide_reader_finds_the_scale_and_every_level(tiff, exact, reader):
    slide = (
        pytest.importorskip(reader).OpenSlide(tiff) if reader == "openslide" else tiffslide.TiffSlide(tiff)
    )
    assert (slide.dimensions, slide.level_count) == ((WIDTH, HEIGHT), len(exact))
    assert float(slide.properties[f"{reader}.mpp-x"]) == pytest.approx(MPP)
    for level, size in enumerate(slide.level_dimensions):
        assert size == (WIDTH >> level, HEIGHT >> level)
        assert slide.level_downsamples[level] >= 2**level
        assert_within_jpegs_error(slide.read_region((0, 0), level, size), exact[level])


def test_it_is_an_ome_tiff_whose_glass_is_one_tile(tiff, exact):
    with tifffile.TiffFile(tiff) as file:
        ome = tifffile.xml2dict(file.ome_metadata)["OME"]
        pixels, objective = ome["Image"]["Pixels"], ome["Instrument"]["Objective"]
        assert (objective["NominalMagnification"], objective["ID"]) == (
            40,
            ome["Image"]["ObjectiveSettings"]["ID"],
        )
        assert (pixels["SizeX"], pixels["PhysicalSizeX"]) == (WIDTH, pytest.approx(MPP))
        [series] = file.series
        assert [level.shape[:2] for level in series.levels] == [level.shape[1:] for level in exact]
        assert len(set(file.pages[0].dataoffsets)) < len(file.pages[0].dataoffsets) / 3


@pytest.mark.parametrize(
    ("mpp", "power"), [(0.22, 40), (0.46, 20), (0.55, 20), (1, 10), (0.35, 29), (8, 1.25)]
)
def test_the_objective_power_is_the_one_that_the_scale_is_known_by(mpp, power):
    assert objective_power(mpp) == power


def test_a_level_that_loses_its_last_tiles_by_rounding_is_read_and_rewritten(tmp_path):
    openslide = pytest.importorskip("openslide")
    write_slide(source := tmp_path / "a.tiff", islands(1025, 513, [(625, 213)]), mpp=None)
    run_here(source, dest := tmp_path / "out", outputs="tiff", method="macenko")
    (table := tmp_path / "table.csv").write_text("slide,mpp\na.tiff,0.46\n")
    run_here(source, dest, table=str(table))
    slide, ours = openslide.OpenSlide(dest / "tiff/a.tiff.tif"), stainops.open_slide(dest, "a.tiff")
    assert slide.level_dimensions == ((1025, 513), (512, 256), (256, 128))
    assert_within_jpegs_error(slide.read_region((0, 0), 1, (512, 256)), ours.normalized[1][:, :256, :512])
    level = tifffile.imread(dest / "tiff/a.tiff.tif", level=1).transpose(2, 0, 1)
    np.testing.assert_array_equal(ours.tiff[1][:], np.pad(level, [(0, 0), (0, 1), (0, 1)], "edge"))
    np.testing.assert_array_equal(ours.tiff[1][:, -1, -1], level[:, -1, -1])


@pytest.mark.slow
def test_bio_formats_finds_the_scale_and_every_level(tiff, exact, tmp_path):
    if not (jar := os.environ.get("STAINOPS_TEST_BIOFORMATS")) or not shutil.which("java"):
        pytest.skip("needs Java, and bioformats_package.jar in STAINOPS_TEST_BIOFORMATS")
    program = Path(__file__).with_name("ReadLevels.java")
    shown = subprocess.run(["java", "-cp", jar, program, tiff, tmp_path], capture_output=True, text=True)
    assert float(re.search(r"mpp (\S+)", shown.stdout)[1]) == pytest.approx(MPP), shown.stderr
    assert "power 40.0" in shown.stdout
    for level, planes in enumerate(exact):
        assert_within_jpegs_error(Image.open(tmp_path / f"{level}.png"), planes)


def test_alone_and_in_a_bucket_it_has_the_same_bytes_and_readers_still_get_exact_pixels(
    folder, exact, bucket
):
    run_here(folder / "in", bucket, outputs="tiff", method="macenko")
    assert contents(bucket, "tiff") == contents(folder / "out", "tiff")
    assert not contents(bucket, "slides")
    assert not contents(bucket, "ledger/attempts")
    assert not any(finding.damage for finding in verify(Dataset.open(bucket)))
    np.testing.assert_array_equal(stainops.open_slide(bucket, "a.tiff").normalized[1][:, :-1, :-1], exact[1])


def test_an_interrupted_slide_is_resumed_to_the_same_bytes(folder, tmp_path, monkeypatch):
    def finish(writer):
        raise StorageError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(TiffWriter, "finish", finish)
        [row] = run_here(folder / "in", tmp_path, outputs="tiff", method="macenko").ended
    assert (row.status, contents(tmp_path, "tiff")) == ("failed", {})
    first, *_ = sorted(tmp_path.glob("ledger/attempts/*/tiff/*"))
    first.write_bytes(first.read_bytes()[:-1])

    run_here(folder / "in", tmp_path, outputs="tiff", method="macenko")
    assert contents(tmp_path, "tiff") == contents(folder / "out", "tiff")


def test_the_last_task_can_be_run_again_once_the_parts_are_gone(folder, tiff):
    dataset, written = Dataset.open(folder / "out"), tiff.stat().st_mtime_ns
    plan = dataset.finished_plan("a.tiff")
    finish_slide(SlideWork(dataset, plan.record.unchanged_source(), plan))
    assert tiff.stat().st_mtime_ns == written


@pytest.mark.parametrize("damage", ["flipped", "cut", "gone", "another's"])
def test_damage_is_found_and_repaired(folder, tiff, tmp_path, damage):
    dest = shutil.copytree(folder / "out", tmp_path / "out")
    file, content = dest / "tiff/a.tiff.tif", bytearray(tiff.read_bytes())
    if damage == "flipped":
        content[len(content) // 2] ^= 1
        file.write_bytes(content)
    elif damage == "cut":
        file.write_bytes(content[:-1000])
    elif damage == "gone":
        file.unlink()
    else:
        run_here(put_slide(tmp_path / "a.tiff"), tmp_path / "other", outputs="tiff", method="macenko")
        shutil.copy(tmp_path / "other/tiff/a.tiff.tif", file)

    [quickly] = verify(Dataset.open(dest), quick=True)
    assert bool(quickly.damage) == (damage != "flipped")
    [finding] = verify(Dataset.open(dest), repair=True)
    assert ([item.file.path for item in finding.damage], finding.repair_error) == ([str(file)], None)
    assert contents(dest, "tiff") == contents(folder / "out", "tiff")
    assert not contents(dest, "ledger/attempts")


def test_an_unknown_scale_is_not_made_up_and_one_given_later_is_written_in(tmp_path):
    openslide = pytest.importorskip("openslide")
    write_slide(source := tmp_path / "a.tiff", field(), mpp=None)
    run_here(source, dest := tmp_path / "out", outputs="tiff", method="macenko")
    file = dest / "tiff/a.tiff.tif"
    assert "openslide.mpp-x" not in openslide.OpenSlide(file).properties
    assert not re.search("PhysicalSize|Objective", tifffile.tiffcomment(file))
    pixels = tifffile.imread(file)

    (table := tmp_path / "table.csv").write_text("slide,mpp\na.tiff,0.46\n")
    run_here(source, dest, table=str(table), outputs="tiff", method="macenko")
    assert float(openslide.OpenSlide(file).properties["openslide.mpp-x"]) == pytest.approx(0.46)
    np.testing.assert_array_equal(tifffile.imread(file), pixels)
    assert not any(finding.damage for finding in verify(Dataset.open(dest)))
