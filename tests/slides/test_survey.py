import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from stainops.slides.memory import ArraySlide
from stainops.slides.slide import Level, Slide
from stainops.slides.survey import survey
from stainops.slides.synthetic import CENTRES, render, tissue

STAINING = CENTRES["centre-a"]


class HugeSlide(Slide):
    """100,000 px square at 0.5 µm: a section on 2% of it, and a 50 µm fragment. Drawn as it is read."""

    SQUARES = ((20_000, 14_142), (77_777, 100))  # the corner's x and y, and the side

    def __init__(self):
        self.levels = tuple(Level(100_000 // step, 100_000 // step, step) for step in (1, 4, 16, 64, 256))
        self.mpp = 0.5
        self.pixels_read = 0

    def read_boxes(self, level, boxes):
        step = self.levels[level].downsample
        for x, y, width, height in boxes:
            self.pixels_read += width * height
            edges = [np.arange(start, start + size + 1) for start, size in ((y, height), (x, width))]
            cover = sum(
                np.outer(*(np.diff(axis.clip(corner / step, (corner + side) / step)) for axis in edges))
                for corner, side in self.SQUARES
            )
            yield np.rint(242 - cover[..., None] * [30, 90, 50]).astype(np.uint8)


def test_a_huge_slide_is_surveyed_coarsely_and_loses_no_fragment():
    slide = HugeSlide()
    seen = survey(slide)
    assert slide.pixels_read < 4_000_000
    assert seen.mpp == 0.5 * seen.downsample
    assert 0.02 < seen.content.mean() < 0.022
    for corner, side in slide.SQUARES:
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
    assert not (seen.ink & ~seen.artefacts).any()
    assert (seen.white >= 160).all()
