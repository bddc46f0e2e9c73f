import numpy as np
import pytest
from imagecodecs import jpeg8_decode, jpeg8_encode

from stainops.formats.slide import ArraySlide
from stainops.slides.masks.morphology import block_mean, dilate, erode
from stainops.slides.survey import survey
from stainops.synthetic import CENTRES, render, tissue
from tests.support.real_slides import real_slides

MPP = 8
FIELD = np.maximum(tissue(300, 300, seed=1, mpp=2, glass=False), [0.02, 0.12])
RADIUS = np.hypot(*np.indices((300, 300)) - 150)
DISC = RADIUS < 110


def surveyed(concentrations):
    rgb = render(concentrations, CENTRES["centre-a"])
    return survey(ArraySlide(jpeg8_decode(jpeg8_encode(rgb, level=85)), MPP))


@pytest.mark.parametrize("strength", [1.5, 0.3, 0.1])
def test_the_section_is_the_same_at_any_darkness_and_is_not_fat(strength):
    seen = surveyed(strength * FIELD * DISC[..., None])
    assert (seen.section & seen.content)[erode(DISC, 3)].mean() > 0.99
    assert seen.section[~dilate(DISC, 4)].mean() < 0.005
    assert seen.fat.sum() < 0.15 * DISC.sum()  # The field has a little.


@pytest.mark.parametrize("cell", [60, 110])
def test_fat_is_section_with_a_mask_of_its_own(cell):
    wall = np.arange(300 * MPP) % cell < 2
    fat = block_mean(np.float32(0.3) * (wall[:, None] | wall), MPP)[..., None] * [0.1, 1]
    left = np.arange(300) < 150
    seen = surveyed(np.where(left[:, None], FIELD, fat) * DISC[..., None])
    inside = erode(DISC & ~left, 12)
    assert seen.section[inside].all()
    assert seen.fat[inside].mean() > 0.9
    assert not seen.fat[:, :145].any()


def test_pigment_is_section_and_a_smudge_is_not():
    rgb = render(FIELD * DISC[..., None], CENTRES["centre-a"])
    rgb[:, 150:][DISC[:, 150:]] = 150, 100, 55
    rgb[5:30, 5:30] = 190
    seen = survey(ArraySlide(rgb, MPP))
    assert seen.section[erode(DISC, 2)].all()
    assert not seen.section[:30, :30].any()


def test_a_wide_lumen_is_not_section():
    seen = surveyed(FIELD * (DISC & (RADIUS > 50))[..., None])
    assert not seen.section[RADIUS < 40].any()


def test_real_fat_and_pale_tissue_are_section(data):
    fat, pale = map(survey, real_slides(data, "whole/he_fat*", "whole/he_pale*").values())
    assert fat.section.sum() > 3 * fat.tissue.sum()
    assert fat.fat.sum() > 0.4 * fat.section.sum()
    assert pale.section.sum() > 1.4 * pale.tissue.sum()
    assert pale.fat.sum() < 0.1 * pale.section.sum()
    for seen in (fat, pale):
        assert seen.section.sum() < 0.95 * seen.content.sum()
