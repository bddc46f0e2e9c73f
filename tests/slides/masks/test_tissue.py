"""What gets written, on overviews of whole slides."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from imagecodecs import jpeg8_decode, jpeg8_encode
from PIL import Image

from stainops.slides.masks.morphology import block_mean, dilate
from stainops.slides.masks.tissue import content_mask, tissue_mask
from stainops.slides.masks.white import white_level
from stainops.stains.density import optical_density

SIDE = 512
EOSIN = np.array([0.18, 0.88, 0.44])
Y, X = np.mgrid[:SIDE, :SIDE][..., None] / SIDE
GLASSES = {
    "plain": ((243, 243, 243), 0.5),
    "saturated": ((255, 255, 255), 0),
    "tinted": ((236, 228, 214), 0.5),
    "noisy": ((243, 243, 243), 3),
    "unevenly lit": (245 - 25 * ((X - 0.4) ** 2 + (Y - 0.5) ** 2), 0.5),
    "vignetted tiles": (243 - 8 * ((X * 13 % 1 - 0.5) ** 2 + (Y * 13 % 1 - 0.5) ** 2), 0.5),
}


def content(eosin, glass="plain", mpp=16):
    light, noise = GLASSES[glass]
    rgb = light * 10 ** -(eosin[..., None] * EOSIN) + np.random.default_rng(0).normal(
        0, noise, (SIDE, SIDE, 3)
    )
    rgb = np.rint(rgb).clip(0, 255).astype(np.uint8)
    rgb = rgb if glass == "noisy" else jpeg8_decode(jpeg8_encode(rgb, level=85))
    return content_mask(rgb, white_level(rgb), mpp)


@pytest.mark.parametrize("glass", GLASSES)
@pytest.mark.parametrize("amount", [0.4, 0.03], ids=["stained", "faint"])
def test_tissue_is_written_and_glass_is_not(glass, amount):
    section = np.zeros((SIDE, SIDE), bool)
    section[100:200, 250:400] = True
    written = content(amount * section, glass)
    assert written[dilate(section, 1)].all()
    assert written[~dilate(section, 12)].mean() < 0.005


@given(st.sampled_from(list(GLASSES)), st.sampled_from([8, 16, 32]), st.integers(0, 200), st.integers(0, 200))
def test_a_50_micron_fragment_is_written_wherever_it_falls(glass, mpp, left, top):
    fragment = np.zeros((256, 256), np.float32)
    fragment[top : top + 50, left : left + 50] = 0.2
    eosin = block_mean(fragment, mpp)
    eosin = np.pad(eosin, (0, SIDE - len(eosin)))
    assert content(eosin, glass, mpp)[eosin > 0].all()


@pytest.mark.parametrize("mpp", [4, 16, 32])
@pytest.mark.parametrize("cell", [60, 150])
def test_the_inside_of_fat_is_written(mpp, cell):
    wall = np.arange(12 * cell + 1) % cell < 1
    fat = block_mean(np.float32(0.3) * (wall[:, None] | wall), mpp)
    inside = np.s_[20 : 20 + len(fat), 20 : 20 + len(fat)]
    eosin = np.zeros((SIDE, SIDE))
    eosin[inside] = fat
    # At 32 µm, this fat is 3 levels darker than glass at most, and JPEG takes its rim.
    assert content(eosin, mpp=mpp)[inside].mean() >= (1 if mpp < 32 else 0.9)


def test_pale_tissue_with_little_glass_is_not_taken_for_noisy_glass():
    eosin = np.random.default_rng(1).uniform(0.02, 0.06, (SIDE, SIDE))
    eosin[:, :40] = 0
    assert content(eosin)[:, 40:].all()


@pytest.mark.parametrize(
    ("name", "fat"),
    [("coverslip_edge", np.s_[0.45:0.8, 0.83:0.95]), ("pen_green", np.s_[0.68:0.8, 0.24:0.35])],
)
def test_real_fat_is_written_on_a_coarse_overview(data, name, fat):
    """`fat` is in shares of the height and width."""
    rgb = np.array(Image.open(data / f"artefacts/{name}_histoqc.png").convert("RGB"))
    written = content_mask(rgb, white_level(rgb), 24)
    rows, columns = (slice(int(s.start * n), int(s.stop * n)) for s, n in zip(fat, rgb.shape, strict=False))
    assert written[rows, columns].all()
    assert written.mean() < 0.85


def test_glass_beside_padding_is_skipped():
    rgb = np.full((SIDE, SIDE, 3), (240, 236, 239), np.uint8)
    rgb[:201, :301] = 255
    assert not content_mask(rgb, white_level(rgb), 16).any()


@given(st.tuples(*[st.integers(160, 255)] * 3))
def test_tissue_is_what_has_density_in_any_channel(white):
    rgb = np.random.default_rng(0).integers(130, 256, (40, 40, 3), np.uint8)
    assert np.array_equal(tissue_mask(rgb, white), optical_density(rgb, white).max(axis=-1) > 0.06)
