"""The kernel against the formula in float64."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stainops.stains import kernel
from stainops.stains.transform import Transform


def random_case(seed, non_negative):
    rng = np.random.default_rng(seed)
    matrices = [
        np.array([[0.6, 0.2, 0.4], [0.7, 0.9, -0.4], [0.3, 0.4, 0.8]]) + rng.normal(0, 0.04, (3, 3))
        for _ in "ab"
    ]
    gain = rng.uniform(0.25, 4, 3)
    white = rng.uniform(200, 255, 3)
    transform = Transform(white, np.linalg.inv(matrices[0]), matrices[1] * gain, gain, 3, non_negative)
    rgb = rng.integers(0, 256, (rng.integers(1, 40), rng.integers(3, 70), 3), np.uint8)
    rgb[0, :3] = [0, 0, 0], [255, 255, 255], [0, 255, 0]

    concentrations = np.maximum(-np.log10(np.maximum(rgb, 1) / white), 0) @ transform.unmix.T
    if non_negative:
        concentrations[..., :2] = concentrations[..., :2].clip(0)
    return transform, rgb, concentrations, np.minimum(255 * 10 ** -(concentrations @ transform.remix.T), 255)


@given(st.integers(0), st.booleans())
def test_any_pixel_is_separated_and_normalised_as_the_formula_says(seed, non_negative):
    transform, rgb, concentrations, normalized = random_case(seed, non_negative)
    np.testing.assert_allclose(kernel.separate(rgb, transform), concentrations, atol=1e-4)
    np.testing.assert_allclose(kernel.normalize(rgb, transform), normalized, atol=0.55)


@given(st.integers(0))
def test_stored_concentrations_keep_their_tolerance(seed):
    transform, rgb, concentrations, _ = random_case(seed, False)
    stored = np.empty((3, *rgb.shape[:2]), np.float16)
    kernel.Kernel.of(transform).fill(rgb, 0, stored, np.empty((0, *rgb.shape[:2]), np.uint8))
    error = abs(np.moveaxis(stored, 0, -1) - concentrations)
    assert (error <= np.maximum(0.002, 0.001 * abs(concentrations))).all()


def test_float16_bits_are_numpys_over_the_whole_grid():
    values = np.arange(-2048, 2049, dtype=np.float32) / kernel.GRID
    bits = np.array([kernel.float16_bits(value) for value in values], np.uint16)
    assert (bits.view(np.float16) == values).all()
    assert [kernel.float16_value(item) for item in bits] == values.tolist()
