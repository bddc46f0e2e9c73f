import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from skimage.measure import block_reduce

from stainops.slides.masks.morphology import block_max, dilate, enlarge, erode, smooth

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
