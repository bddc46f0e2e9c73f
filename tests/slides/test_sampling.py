"""Which pixels a fit sees."""

import numpy as np
import pytest

from stainops.formats.slide import ArraySlide
from stainops.slides import sampling
from stainops.slides.opening import open_slide
from stainops.slides.survey import survey
from stainops.storage import Location
from stainops.synthetic import write_slide
from tests.support.archives import field, islands


def crops_of(slide, seed=0):
    seen = survey(slide)
    return sampling.sample_crops(slide, seen, seen.tissue, seed)


@pytest.mark.parametrize(
    ("mpp", "side", "factor"),
    [
        (0.12, 9000, 8),
        (0.25, 9000, 8),
        (0.526, 9000, 4),
        (1.05, 9000, 2),
        (4, 9000, 1),
        (None, 9000, 4),
        (0.25, 230, 2),
    ],
)
def test_pixels_are_averaged_to_two_microns_unless_too_few_would_remain(mpp, side, factor):
    assert sampling.reduction_factor(ArraySlide(np.broadcast_to(np.uint8(0), (side, side, 3)), mpp)) == factor


def test_a_small_image_is_taken_whole_and_reduced_by_area():
    image = field(size=(400, 304))
    crops = crops_of(ArraySlide(image, 1))
    assert (np.sort(crops.native.rgb, axis=None) == np.sort(image, axis=None)).all()
    means = crops.native.rgb.reshape(4, 76, 2, 100, 2, 3).mean(axis=(2, 4))
    assert np.abs(crops.reduced.rgb - means).max() <= 0.5


def test_the_budget_is_fixed_and_the_seed_chooses_where_it_is_spent(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_CROPS", 6)
    slide = ArraySlide(np.tile(field(), (4, 4, 1)), 0.5)
    first, again, other = (crops_of(slide, seed).native.rgb for seed in (0, 0, 1))
    assert len(first) == 6
    assert (first == again).all()
    assert (first != other).any()


def test_a_coarse_scan_is_fitted_on_no_more_pixels_than_a_fine_one(monkeypatch):
    monkeypatch.setattr(sampling, "MAX_CROPS", 6)
    image = np.tile(field(size=(256, 256)), (4, 4, 1))
    assert {crops_of(ArraySlide(image, mpp)).reduced.rgb.shape for mpp in (0.5, 1, 2)} == {(6, 64, 64, 3)}


def test_crops_keep_to_the_grid_of_aperios_tiles(tmp_path):
    rgb = islands(4400, 480, [(3800, 100)])
    write_slide(tmp_path / "slide.tiff", rgb, tile=240, compression="zlib")
    crops = crops_of(open_slide([Location.parse(tmp_path / "slide.tiff").entry()])).native.rgb
    tiles = {rgb[y : y + 240, x : x + 240].tobytes() for y in (0, 240) for x in range(3600, 4320, 240)}
    assert {crop.tobytes() for crop in crops} == tiles


def test_the_largest_region_is_one_piece():
    seen = survey(ArraySlide(islands(1600, 700, [(20, 20), (700, 20), (1100, 20), (1100, 320)]), 0.5))
    _, columns = np.nonzero(sampling.largest_region(seen))
    assert (columns.min() * seen.downsample, columns.max() * seen.downsample) == pytest.approx(
        (700, 1500), abs=8
    )
