import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy import ndimage
from skimage.measure import block_reduce

from stainops.slides.masks.morphology import block_max, block_mean, dilate, enlarge, erode, smooth

planes = arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=24))


@given(planes, st.integers(0, 9))
def test_windows_agree_with_scipy(plane, radius):
    assert np.array_equal(
        dilate(plane, radius), ndimage.maximum_filter(plane, 2 * radius + 1, mode="nearest")
    )
    assert np.array_equal(erode(plane, radius), ndimage.minimum_filter(plane, 2 * radius + 1, mode="nearest"))
    assert np.allclose(smooth(plane / 1), ndimage.uniform_filter(plane / 1, 3, mode="nearest"))


@given(planes, st.integers(1, 7))
def test_blocks_cover_every_pixel(plane, side):
    blocks = block_max(plane, side)
    assert np.array_equal(blocks, block_reduce(plane, side, np.max))
    assert (enlarge(blocks, side, plane.shape) >= plane).all()


@pytest.mark.parametrize("side", [2, 3, 4, 5, 8, 33])
def test_block_means_are_pillows(side):
    rng = np.random.default_rng(side)
    for shape in ((1, 1), (7, 50), (64, 37)):
        rgb = rng.integers(0, 256, (*shape, 3), np.uint8)
        for image in (rgb, rgb[..., 1], rgb[..., 1] / np.float32(7)):
            expected = np.asarray(Image.fromarray(image).reduce(side))
            np.testing.assert_allclose(block_mean(image, side), expected, rtol=1e-5)
