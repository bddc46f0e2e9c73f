"""The compiled kernel, against the formulas in float64 and against the same map on NumPy and torch."""

from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.settings import Match
from stainops.stains import kernel
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import RUIFROK, unit, with_residual


def random_profile(rng, **fields):
    stains = unit(RUIFROK + rng.uniform(-0.05, 0.05, (3, 2)))
    return StainProfile(
        matrix=with_residual(stains),
        white=rng.uniform(200, 255, 3),
        p99=rng.uniform(0.5, 2, 3),
        structures=stains @ rng.uniform([[0.3, 0], [0, 0.1]], [[1, 0.05], [0.2, 0.5]]),
        tones=stains @ rng.uniform(0.01, 1, (2, 6)),
        lab=rng.uniform([[50, 10, -20], [8, 4, 4]], [[80, 30, 0], [16, 8, 8]]),
        **fields,
    )


def random_case(seed, **fields):
    """Two profiles, pixels of any colour, and their concentrations."""
    rng = np.random.default_rng(seed)
    profile, reference = random_profile(rng, **fields), random_profile(rng)
    rgb = rng.integers(0, 256, (rng.integers(1, 40), rng.integers(4, 70), 3), np.uint8)
    rgb[0, :4] = [0, 0, 0], [255, 255, 255], [0, 255, 0], [12, 13, 12]
    amounts = np.maximum(-np.log10(np.maximum(rgb, 1) / profile.white), 0) @ np.linalg.inv(profile.matrix).T
    return profile, reference, rgb, amounts


@given(st.integers(0), st.sampled_from(["scan", "given"]))
def test_p99_separates_and_normalises_any_pixel_as_the_papers_say(seed, method):
    profile, reference, rgb, amounts = random_case(seed, method=method)
    if method == "scan":
        amounts[..., :2] = amounts[..., :2].clip(0)
    density = (amounts * reference.p99 / profile.p99)[..., :2] @ reference.matrix[:, :2].T
    colours = ColourMap(profile, reference, "p99")
    np.testing.assert_allclose(colours.separate(rgb), amounts, atol=1e-4)
    np.testing.assert_allclose(colours.normalize(rgb), np.minimum(255 * 10**-density, 255), atol=0.55)


@pytest.mark.parametrize("match", get_args(Match))
@given(seed=st.integers(0), padded=st.booleans())
def test_compiled_code_and_numpy_agree_and_glass_is_white(match, seed, padded):
    profile, reference, rgb, _ = random_case(seed, padded=padded)
    colours, planes = ColourMap(profile, reference, match), np.moveaxis(rgb, -1, 0)
    normalized, amounts = (np.moveaxis(way(rgb), -1, 0) for way in (colours.normalize, colours.separate))
    np.testing.assert_allclose(colours.normalize_planes(planes), normalized, atol=1)
    np.testing.assert_allclose(colours.paint(amounts), normalized, atol=1)
    assert (normalized[:, 0, 1] == 255).all()
    assert (normalized[:, 0, 0] == 255).all() == padded == (not amounts[:, 0, 0].any())
    assert amounts[:, 0, 3].any()


@pytest.mark.parametrize("match", get_args(Match))
def test_torch_gives_the_same_on_any_device_with_a_jitter_for_each_image(match):
    torch = pytest.importorskip("torch")
    profile, reference, rgb, _ = random_case(0, padded=True)
    colours, raw = ColourMap(profile, reference, match), np.stack([np.moveaxis(rgb, -1, 0)] * 2)
    jitters = np.array([np.eye(2), [[1.2, 0.1], [0, 0.8]]])
    normalized = colours.normalize_planes(torch.tensor(raw))
    np.testing.assert_allclose(normalized, colours.normalize_planes(raw), atol=1)
    one_by_one = [colours.jitter_normalized(*pair) for pair in zip(normalized.numpy(), jitters, strict=True)]
    np.testing.assert_allclose(colours.jitter_normalized(normalized, jitters), one_by_one, atol=1)
    assert colours.jitter_raw(colours.normalize_planes(torch.tensor(raw, device="meta")), jitters).is_meta


@given(st.integers(0))
def test_stored_concentrations_keep_their_tolerance(seed):
    profile, reference, rgb, amounts = random_case(seed)
    stored = np.empty((3, *rgb.shape[:2]), np.float16)
    ColourMap(profile, reference).fill(rgb, 0, stored, np.empty((0, *rgb.shape[:2]), np.uint8))
    error = abs(np.moveaxis(stored, 0, -1) - amounts)
    assert (error <= np.maximum(0.002, 0.001 * abs(amounts))).all()


def test_float16_bits_are_numpys_over_the_whole_grid():
    values = np.arange(-2048, 2049, dtype=np.float32) / kernel.GRID
    bits = np.array([kernel.float16_bits(value) for value in values], np.uint16)
    assert (bits.view(np.float16) == values).all()
    assert [kernel.float16_value(item) for item in bits] == values.tolist()
