from dataclasses import replace

import numpy as np
import pytest

from stainops.slides.masks.white import white_level
from stainops.synthetic import CENTRES, render, tissue

SECTION = tissue(400, 400, seed=1, mpp=2)
FIELD = tissue(400, 400, seed=1, glass=False)


def scan(concentrations, white=(238, 240, 236)):
    return render(concentrations, replace(CENTRES["centre-a"], white=white))


@pytest.mark.parametrize(
    "white", [(238, 240, 236), (255, 255, 255), (225, 224, 235), (240, 228, 205), (240, 226, 238), (190,) * 3]
)
def test_open_glass_is_measured_whatever_its_tint(white):
    assert white_level(scan(SECTION, white)) == pytest.approx(white, abs=1)


@pytest.mark.parametrize("white", [(243, 226, 182), (199, 215, 243), (150, 148, 152)])
def test_glass_under_a_yellow_blue_or_dim_lamp_is_measured(white):
    assert white_level(scan(SECTION, white)) == pytest.approx(white, abs=1)


@pytest.mark.parametrize("padding", [255, 0])
def test_padding_is_not_glass(padding):
    padded = np.pad(scan(SECTION), ((0, 500), (300, 0), (0, 0)), constant_values=padding)
    assert white_level(padded) == pytest.approx((238, 240, 236), abs=1)


@pytest.mark.parametrize("palest", [0.06, 0.12])
def test_pale_tissue_is_not_glass(palest):
    assert white_level(scan(np.maximum(FIELD, [0, palest]))).tolist() == [255, 255, 255]


@pytest.mark.parametrize("side", [8, 16, 80])
def test_one_lumen_is_enough(side):
    field = np.maximum(FIELD, [0, 0.08])
    field[101 : 101 + side, 51 : 51 + side] = 0
    assert white_level(scan(field)) == pytest.approx((238, 240, 236), abs=2)
