import numpy as np
import pytest
import tifffile
import tiffslide
from scipy import ndimage

from stainops.errors import DamagedError, SetupError
from stainops.storage import Location
from stainops.synthetic import write_slide
from stainops.training.export import export_slide
from tests.support.archives import field
from tests.support.commands import stainops
from tests.support.datasets import build_dataset
from tests.training.cohort import LARGE, plain


@pytest.fixture(scope="module")
def exported(built, tmp_path_factory):
    stainops("export", built(), LARGE, path := tmp_path_factory.mktemp("export") / "large.ome.tif")
    return path


def assert_alike(rgb, planes):
    """To within JPEG's error, which a swap of channels or a shift by one pixel exceeds."""
    expected = planes.transpose(1, 2, 0).astype(np.float32)
    tissue = expected.min(axis=2) < 220
    error = np.asarray(rgb)[..., :3] - expected
    assert np.abs(error[ndimage.binary_erosion(tissue, iterations=2)].mean(axis=0)).max() < 3
    assert np.abs(error[tissue]).mean() < 0.6 * np.abs(np.roll(expected, 1, axis=1) - expected)[tissue].mean()
    assert np.asarray(rgb)[~tissue].mean() > 250


def test_tiffslide_finds_the_size_scale_and_colours_of_every_level(built, exported):
    slide = tiffslide.TiffSlide(exported)
    assert (slide.dimensions, slide.level_count) == ((4701, 1103), 5)
    assert slide.properties["tiffslide.mpp-x"] == pytest.approx(0.5)
    for level, size in enumerate(slide.level_dimensions):
        assert_alike(slide.read_region((0, 0), level, size), plain(built(), LARGE, level=level))


def test_openslide_agrees(built, exported):
    slide = pytest.importorskip("openslide").OpenSlide(exported)
    assert float(slide.properties["openslide.mpp-x"]) == pytest.approx(0.5)
    assert_alike(slide.read_region((0, 0), 0, slide.dimensions), plain(built(), LARGE))


def test_it_is_a_jpeg_ome_tiff_with_its_scale(exported):
    with tifffile.TiffFile(exported) as tiff:
        pixels = tifffile.xml2dict(tiff.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (pixels["SizeX"], pixels["SizeC"], pixels["PhysicalSizeX"]) == (4701, 3, pytest.approx(0.5))
        assert (tiff.pages[0].compression.name, len(tiff.pages[0].subifds)) == ("JPEG", 4)


def test_it_needs_no_stored_pixels_and_can_go_to_s3(built, exported, bucket, tmp_path):
    export_slide(built("none"), LARGE, url := f"{bucket}/out/large.ome.tif")
    (copy := tmp_path / "copy.tif").write_bytes(Location.parse(url).read())
    assert np.array_equal(tifffile.imread(copy), tifffile.imread(exported))


def test_an_unknown_scale_is_not_made_up(tmp_path):
    write_slide(tmp_path / "a.tiff", field(), mpp=None)
    build_dataset(tmp_path / "a.tiff", tmp_path / "dest", method="macenko")
    export_slide(tmp_path / "dest", "a.tiff", out := tmp_path / "a.ome.tif")
    with tiffslide.TiffSlide(out) as exported:
        assert exported.properties["tiffslide.mpp-x"] is None
    assert "PhysicalSize" not in tifffile.tiffcomment(out)


def test_no_file_is_replaced_and_a_failure_leaves_none(dest, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "mine.tif").write_text("mine")
    with pytest.raises(SetupError, match="exists"):
        export_slide(dest, LARGE, folder / "mine.tif")
    (dest / f"slides/{LARGE}.zarr/normalized/0/c/0/0/1").unlink()
    with pytest.raises(DamagedError):
        export_slide(dest, LARGE, folder / "new.ome.tif")
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"mine.tif": "mine"}
