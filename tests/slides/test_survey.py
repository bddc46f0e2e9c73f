import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stainops.formats.slide import ArraySlide, Level, Slide
from stainops.slides.survey import survey
from stainops.synthetic import CENTRES, render, tissue

STAINING = CENTRES["centre-a"]


class HugeSlide(Slide):
    """100,000 px square: a section on 2% of it, and a 50 µm fragment. Drawn as it is read."""

    def __init__(self, mpp):
        self.levels = tuple(Level(100_000 // step, 100_000 // step, step) for step in (1, 4, 16, 64, 256))
        self.mpp = mpp
        self.squares = ((20_000, 14_142), (77_777, round(50 / mpp)))  # the corner's x and y, and the side
        self.pixels_read = 0

    def read_boxes(self, level, boxes):
        step = self.levels[level].downsample
        for x, y, width, height in boxes:
            self.pixels_read += width * height
            edges = [np.arange(start, start + size + 1) for start, size in ((y, height), (x, width))]
            cover = sum(
                np.outer(*(np.diff(axis.clip(corner / step, (corner + side) / step)) for axis in edges))
                for corner, side in self.squares
            )
            yield np.rint(242 - cover[..., None] * [30, 90, 50]).astype(np.uint8)


@pytest.mark.parametrize(("mpp", "most_pixels"), [(0.25, 4e6), (0.5, 4e6), (0.65, 4e7)])
def test_a_huge_slide_is_surveyed_coarsely_and_loses_no_fragment(mpp, most_pixels):
    slide = HugeSlide(mpp)
    seen = survey(slide)
    assert slide.pixels_read < most_pixels
    assert seen.mpp == mpp * seen.downsample <= 33
    assert 0.02 < seen.content.mean() < 0.022
    for corner, side in slide.squares:
        span = slice(int(corner / seen.downsample), int((corner + side) / seen.downsample) + 1)
        assert seen.content[span, span].all()


def test_an_image_that_is_all_tissue_is_all_masked_as_tissue():
    field = np.maximum(tissue(1001, 999, seed=1, glass=False), [0.02, 0.12])
    seen = survey(ArraySlide(render(field, STAINING)))
    assert seen.white.tolist() == [255, 255, 255]
    assert seen.tissue.all()
    assert seen.content.all()


def test_tissue_in_the_corners_does_not_invert_the_mask():
    field = np.maximum(tissue(400, 400, seed=1, mpp=4, glass=False), [0.02, 0.12])
    field[100:300] = field[:, 100:300] = 0
    seen = survey(ArraySlide(render(field, STAINING), 4))
    assert np.array_equal(seen.tissue, field.any(axis=-1))
    assert not seen.content[150:250].any()
    assert seen.white == pytest.approx(STAINING.white, abs=1)


@given(
    arrays(np.uint8, st.tuples(st.integers(1, 70), st.integers(1, 70), st.just(3))),
    st.sampled_from([None, 0.1, 0.5, 30]),
)
def test_any_image_gets_consistent_masks(rgb, mpp):
    seen = survey(ArraySlide(rgb, mpp))
    assert {mask.shape for mask in (seen.tissue, seen.ink, seen.artefacts, seen.content)} == {rgb.shape[:2]}
    assert not (seen.tissue & (seen.artefacts | ~seen.content)).any()
    assert not ((seen.ink | seen.folds | seen.coverslip) & ~seen.artefacts).any()
    assert not ((seen.tissue | seen.fat | seen.folds) & ~seen.section).any()
    assert not (seen.section & (seen.ink | ~seen.content)).any()
    assert (seen.white >= 120).all()
