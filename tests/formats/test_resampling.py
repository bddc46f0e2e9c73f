import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stainops.formats import resampling
from stainops.formats.resampling import read_scaled, scaled_size, snap_to_level
from stainops.formats.slide import ArraySlide, Box, Level, Slide
from tests.support.slide_files import difference, picture, shrink

NOISE = np.random.default_rng(0).integers(0, 256, (83, 121, 3), np.uint8)
downsamples = st.floats(0.3, 150) | st.integers(1, 9)
filters = st.sampled_from(["area", "lanczos"])
boxes = st.builds(Box, st.integers(-9, 90), st.integers(-9, 60), st.integers(1, 70), st.integers(1, 70))


class Pyramid(Slide):
    def __init__(self, images):
        self.images = [ArraySlide(image) for image in images.values()]
        self.levels = tuple(Level(image.shape[1], image.shape[0], scale) for scale, image in images.items())

    def read_boxes(self, level, boxes):
        return self.images[level].read_boxes(0, boxes)


def scaled(slide, downsample, filter="area"):
    return next(read_scaled(slide, downsample, [Box(0, 0, *scaled_size(slide, downsample))], filter))


def area_weights(count, step, length):
    """Return the (count, length) share of each source pixel in each scaled one, from the definition."""
    starts, pixels = np.arange(count)[:, None] * step, np.arange(length)
    overlap = (np.minimum(starts + step, pixels + 1) - np.maximum(starts, pixels)).clip(0)
    return overlap / overlap.sum(axis=1, keepdims=True)


@given(st.floats(1, 150))
def test_a_pixel_is_the_mean_of_its_area(downsample):
    result = scaled(ArraySlide(NOISE), downsample)
    down, across = (area_weights(result.shape[axis], downsample, NOISE.shape[axis]) for axis in (0, 1))
    assert np.abs(result - np.einsum("yi,ijc,xj->yxc", down, NOISE, across, optimize=True)).max() < 0.6


@pytest.mark.parametrize("factor", [1, 2, 3, 4, 6, 10])
def test_whole_factors_are_exact(factor):
    expected = shrink(NOISE, factor)
    result = scaled(ArraySlide(NOISE), factor)
    assert np.array_equal(result[: expected.shape[0], : expected.shape[1]], expected)


@given(downsamples, st.lists(boxes, max_size=4), filters)
def test_a_pixel_does_not_depend_on_its_box(downsample, boxes, filter):
    slide = ArraySlide(NOISE)
    expected = ArraySlide(scaled(slide, downsample, filter)).read_boxes(0, boxes)
    for ours, cut in zip(read_scaled(slide, downsample, boxes, filter), expected, strict=True):
        assert np.array_equal(ours, cut)


@pytest.mark.parametrize("filter", ["area", "lanczos"])
@pytest.mark.parametrize("downsample", [0.8, 1.3, 2, 7.7, 50])
def test_a_pixel_does_not_depend_on_how_the_work_is_split(monkeypatch, downsample, filter):
    expected = scaled(ArraySlide(NOISE), downsample, filter)
    monkeypatch.setattr(resampling, "_PANEL_WIDTH", 30)
    monkeypatch.setattr(resampling, "_BAND_PIXELS", 100)
    assert np.array_equal(scaled(ArraySlide(NOISE), downsample, filter), expected)


@given(downsamples, filters)
def test_no_white_bleeds_in_at_the_edges(downsample, filter):
    dark = np.full((83, 123, 3), 40, np.uint8)
    assert (scaled(Pyramid({1: dark, 4: shrink(dark, 4)}), downsample, filter) == 40).all()


@pytest.mark.parametrize(
    ("downsample", "checksum"),
    [(0.7, 3187509434), (1.002, 3245877913), (1.984, 2383765777), (3.3, 3678194439)],
)
def test_area_gives_the_very_pixels_of_the_first_release(downsample, checksum):
    """Slides that the first release wrote are repaired with this filter."""
    pattern = (np.arange(NOISE.size) ** 2 % 251).astype(np.uint8).reshape(NOISE.shape)
    assert zlib.crc32(scaled(ArraySlide(pattern), downsample)) == checksum


@given(st.floats(0.3, 8))
def test_lanczos_agrees_with_pillow(downsample):
    soft = NOISE // 2 + 64  # Pillow clips between its two passes
    result = scaled(ArraySlide(soft), downsample, "lanczos")[:-1, :-1]
    height, width, _ = result.shape
    corner = width * downsample, height * downsample
    expected = np.array(Image.fromarray(soft).resize((width, height), Image.LANCZOS, (0, 0, *corner)))
    assert difference(result[2:-2, 2:-2], expected[2:-2, 2:-2]) <= 1


def test_lanczos_keeps_detail_evenly_where_area_blurs_in_bands():
    wave = 128 + 90 * np.sin(np.arange(2000) * np.pi / 2 + 1)  # four pixels long
    stripes = ArraySlide(np.broadcast_to(wave.astype(np.uint8)[:, None], (8, 2000, 3)))

    def contrasts(filter):
        return scaled(stripes, 1.005, filter)[4, 20:1980, 0].reshape(-1, 20).std(axis=1) / wave.std()

    assert contrasts("lanczos") == pytest.approx(1, abs=0.03)
    assert contrasts("area").min() < 0.75


@pytest.mark.parametrize(("wanted", "used"), [(0.5 / 0.499, 1), (0.985, 1), (1.03, 1.03), (2, 2), (3.95, 4)])
def test_a_scale_within_two_percent_of_a_level_is_that_level(wanted, used):
    assert snap_to_level(Pyramid({1: NOISE, 4: shrink(NOISE, 4)}), wanted) == used


def test_enlarging_interpolates():
    ramp = np.broadcast_to(np.arange(0, 240, 40, dtype=np.uint8)[:, None], (4, 6, 3))
    assert scaled(ArraySlide(ramp), 0.5)[3, :, 0].tolist() == [0, *range(10, 200, 20), 200]


@pytest.mark.parametrize(("downsample", "level"), [(0.5, 1), (3.9, 1), (3.999, 4), (4, 4), (15, 4), (40, 16)])
def test_the_coarsest_level_that_is_fine_enough_is_used(downsample, level):
    slide = Pyramid({scale: np.full((64 // scale, 64 // scale, 3), scale, np.uint8) for scale in (1, 4, 16)})
    assert (scaled(slide, downsample) == level).all()


def test_a_level_at_no_whole_factor_lines_up():
    rgb = picture()
    slide = Pyramid({1: rgb, 2.5: scaled(ArraySlide(rgb), 2.5)})
    assert difference(scaled(slide, 10), shrink(rgb, 10)) <= 1


@pytest.mark.parametrize("downsample", [16, 9000])
def test_memory_stays_bounded_without_a_pyramid(downsample):
    slide = ArraySlide(np.broadcast_to(np.uint8(250), (3000, 36_000, 3)))  # 320 MB, were it read at once
    slide.read_boxes = lambda _, boxes: (np.full((box.height, box.width, 3), 250, np.uint8) for box in boxes)
    scaled(ArraySlide(NOISE), 2)  # compiles
    tracemalloc.start()
    try:
        assert (scaled(slide, downsample) == 250).all()
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
