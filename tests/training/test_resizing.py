"""Resizing a tile, which must give the pixels that datasets have always got from Pillow."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from stainops.training.resizing import resize

PILLOW = {"area": Image.Resampling.BILINEAR, "lanczos": Image.Resampling.LANCZOS}


@given(side=st.integers(1, 300), size=st.integers(1, 256), filter=st.sampled_from(list(PILLOW)))
@example(side=241, size=224, filter="lanczos")
def test_a_resized_tile_is_pillows(side, size, filter):
    planes = np.random.default_rng(side).integers(0, 256, (3, side, side), np.uint8)
    expected = [Image.fromarray(plane).resize((size, size), PILLOW[filter]) for plane in planes]
    assert np.array_equal(resize(planes, size, filter), expected)
