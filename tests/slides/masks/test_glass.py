"""What lies on the glass is not tissue, and even tissue is not glass."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from imagecodecs import jpeg8_decode, jpeg8_encode
from scipy import ndimage

from stainops.formats.slide import ArraySlide
from stainops.slides.masks.morphology import block_share, dilate, erode
from stainops.slides.survey import survey
from stainops.synthetic import CENTRES, render, tissue
from tests.support.real_slides import real_slides

SIDE, MPP = 300, 8
Y, X = np.indices((SIDE, SIDE))
FIELD = np.maximum(tissue(SIDE, SIDE, seed=1, mpp=2, glass=False), [0.02, 0.12])
DISC = np.hypot(Y - 150, X - 130) < 70
EOSIN = np.array([0, 1], np.float32)


def surveyed(concentrations, density=0, mpp=MPP):
    """`density` is that of whatever else lies on the slide, in red, green and blue."""
    rgb = np.rint(render(concentrations, CENTRES["centre-a"]) * 10.0**-density).astype(np.uint8)
    return survey(ArraySlide(jpeg8_decode(jpeg8_encode(rgb, level=90)), mpp))


def assert_section_is(seen, truth):
    assert seen.section[erode(truth, 2)].mean() > 0.99
    assert np.count_nonzero(seen.section & ~dilate(truth, 4)) < 0.01 * truth.sum()


@settings(max_examples=12, derandomize=True)
@given(st.floats(0.02, 0.09), st.integers(50, 90), st.integers(60, 240), st.sampled_from([0.4, 1.5]))
def test_a_halo_of_eosin_is_not_tissue(amount, width, row, strength):
    halo = amount * np.exp(-((np.hypot(Y - row, X - 210) / width) ** 2))
    seen = surveyed(strength * FIELD * DISC[..., None] + halo[..., None] * EOSIN)
    assert_section_is(seen, DISC)
    assert not seen.tissue[~dilate(DISC, 4)].any()


@pytest.mark.parametrize("amount", [0.03, 0.08, 0.6], ids=["faint", "colloid", "clot"])
@pytest.mark.parametrize("area", [DISC, X < 200], ids=["island", "to the border"])
def test_even_tissue_is_told_from_a_tint_by_its_edge(amount, area):
    assert_section_is(surveyed(amount * area[..., None] * EOSIN), area)


@pytest.mark.parametrize("mpp", [0.5, MPP, None])
@pytest.mark.parametrize("field", [FIELD, np.full_like(FIELD, 0.3) * EOSIN], ids=["cells", "even"])
def test_tissue_from_edge_to_edge_is_all_section(field, mpp):
    assert surveyed(field, mpp=mpp).section.mean() > 0.99


def test_a_printed_frame_is_not_tissue_but_fragments_of_its_size_are():
    dots = np.hypot(Y % 18 - 9, X % 18 - 9) < 6
    frame = dots & ((Y < 54) | (X >= 234) & (X < 288))
    fragments = dots & (Y >= 270) & (Y < 288) & (X < 216) & (X // 18 % 3 == 0)
    seen = surveyed(FIELD * (DISC | fragments)[..., None], frame[..., None] * np.array([0.13, 0.15, 0.11]))
    assert_section_is(seen, DISC | fragments)
    assert seen.section[erode(fragments, 2)].all()
    assert not seen.tissue[frame].any()


def test_a_small_dull_piece_is_tissue_if_the_slide_has_no_other():
    piece = np.hypot(Y - 150, X - 150) < 10
    core = np.hypot(Y - 150, X - 150) < 5
    seen = surveyed(0.2 * core[..., None] * EOSIN, piece[..., None] * np.array([0.13, 0.15, 0.11]))
    assert seen.section[erode(piece, 2)].all()


@pytest.mark.parametrize(("gap", "left"), [(8, 0.3), (12, 0.02)])
def test_the_glass_between_biopsy_cores_is_neither_fat_nor_faint_tissue(gap, left):
    """JPEG carries the stain across part of the narrower gap."""
    cores = ((Y + X // 8) % (40 + gap) < 40) & (abs(X - 150) < 110) & (abs(Y - 150) < 110)
    seen = surveyed(np.maximum(FIELD, 0.3) * cores[..., None])
    between = ~dilate(cores, 2) & (abs(X - 150) < 100) & (abs(Y - 150) < 100)
    assert seen.section[cores].mean() > 0.99
    assert seen.section[between].mean() < left
    assert not seen.fat.any()


def test_a_faint_coverslip_edge_is_not_tissue_even_where_it_crosses_some():
    line = abs(Y - 82) < 2
    seen = surveyed(FIELD * DISC[..., None], 0.06 * line[..., None])
    assert seen.coverslip[line & ~dilate(DISC, 3)].mean() > 0.95
    assert not seen.section[line & ~dilate(DISC, 3)].any()
    assert seen.section[erode(DISC, 2) & (Y > 100)].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["frozen_halo.jpg", "frozen_tinted_glass.jpg", "visium.png", "visium_dim.png"]
)
def test_real_tints_and_frames_give_no_empty_tiles(data, name):
    """These sections are dark and in one piece, so a plain threshold finds them without our masks."""
    seen = survey(real_slides(data, f"unusual/{name}")[name])
    green = seen.overview[..., 1]
    parts, _ = ndimage.label(ndimage.uniform_filter(green, 9) < 0.78 * np.percentile(green, 90))
    truth = ndimage.binary_fill_holes(parts == np.bincount(parts[parts > 0]).argmax())
    tiles, share = block_share(seen.section, 16) >= 0.5, block_share(truth, 16)
    assert (share[tiles] < 0.05).mean() < 0.02
    assert tiles[share > 0.9].all()


@pytest.mark.slow
def test_a_real_coverslip_edge_is_not_section(data):
    (seen,) = map(survey, real_slides(data, "whole/he_spleen_2um.tif").values())
    edge = np.s_[10:18]
    assert seen.coverslip[edge].mean() > 0.8
    assert seen.section[edge].mean() < 0.02
