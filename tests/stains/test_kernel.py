"""The kernel against the formula in float64."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from stainops.stains import kernel
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import RUIFROK, unit, with_residual


def random_case(seed, non_negative):
    rng = np.random.default_rng(seed)
    own, target = (
        StainProfile(
            matrix=with_residual(unit(RUIFROK + rng.uniform(-0.05, 0.05, (3, 2)))),
            white=rng.uniform(200, 255, 3),
            p99=rng.uniform(0.5, 2, 3),
            method="scan" if non_negative else "given",
        )
        for _ in "ab"
    )
    rgb = rng.integers(0, 256, (rng.integers(1, 40), rng.integers(3, 70), 3), np.uint8)
    rgb[0, :3] = [0, 0, 0], [255, 255, 255], [0, 255, 0]

    concentrations = np.maximum(-np.log10(np.maximum(rgb, 1) / own.white), 0) @ np.linalg.inv(own.matrix).T
    if non_negative:
        concentrations[..., :2] = concentrations[..., :2].clip(0)
    density = (concentrations * target.p99 / own.p99)[..., :2] @ target.matrix[:, :2].T
    return ColourMap(own, target, "p99"), rgb, concentrations, np.minimum(255 * 10**-density, 255)


@given(st.integers(0), st.booleans())
def test_any_pixel_is_separated_and_normalised_as_the_formula_says(seed, non_negative):
    colours, rgb, concentrations, normalized = random_case(seed, non_negative)
    np.testing.assert_allclose(colours.separate(rgb), concentrations, atol=1e-4)
    np.testing.assert_allclose(colours.normalize(rgb), normalized, atol=0.55)
    planes = colours.normalize_planes(np.moveaxis(rgb, -1, 0))
    np.testing.assert_allclose(np.moveaxis(planes, 0, -1), normalized, atol=0.55)


@given(st.integers(0))
def test_stored_concentrations_keep_their_tolerance(seed):
    colours, rgb, concentrations, _ = random_case(seed, False)
    stored = np.empty((3, *rgb.shape[:2]), np.float16)
    colours.fill(rgb, 0, stored, np.empty((0, *rgb.shape[:2]), np.uint8))
    error = abs(np.moveaxis(stored, 0, -1) - concentrations)
    assert (error <= np.maximum(0.002, 0.001 * abs(concentrations))).all()


def test_float16_bits_are_numpys_over_the_whole_grid():
    values = np.arange(-2048, 2049, dtype=np.float32) / kernel.GRID
    bits = np.array([kernel.float16_bits(value) for value in values], np.uint16)
    assert (bits.view(np.float16) == values).all()
    assert [kernel.float16_value(item) for item in bits] == values.tolist()
