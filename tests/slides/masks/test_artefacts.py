import numpy as np
import pytest
from PIL import Image

from stainops.slides.masks.artefacts import find_artefacts
from stainops.slides.masks.white import white_level
from stainops.synthetic import CENTRES, render, tissue
from tests.support.marks import PENS, dyed, painted, stroke

MPP = 2
STAINING = CENTRES["centre-a"]
SECTION = tissue(400, 400, seed=1, mpp=MPP)
COVER = stroke(SECTION.shape)
CLEAR = stroke(SECTION.shape, share=0.1) < 0.5


def artefact_mask(rgb, white, mpp):
    return find_artefacts(rgb, white, mpp).everything


def ink_mask(rgb, white, mpp):
    return find_artefacts(rgb, white, mpp).ink


def read(path):
    return np.array(Image.open(path).convert("RGB"))


@pytest.mark.parametrize("pen", PENS)
@pytest.mark.parametrize(("draw", "opacity"), [(painted, 1), (painted, 0.5), (dyed, 0.7), (dyed, 0.3)])
@pytest.mark.parametrize("centre", ["centre-a", "centre-d"])
def test_pen_is_masked_to_its_edges_on_glass_and_tissue(pen, draw, opacity, centre):
    rgb = draw(render(SECTION, CENTRES[centre]), opacity * COVER, PENS[pen])
    masked = artefact_mask(rgb, CENTRES[centre].white, MPP)
    assert masked[COVER > 0.05].mean() > 0.99
    assert masked[CLEAR].mean() < 0.01
    if opacity == 1:
        assert ink_mask(rgb, CENTRES[centre].white, MPP)[COVER > 0.05].all()


@pytest.mark.parametrize("centre", CENTRES)
@pytest.mark.parametrize("strength", [(1, 1), (1.6, 0.4), (0.5, 1.8)])
@pytest.mark.parametrize("tumour", [False, True])
def test_dark_nuclei_and_strong_eosin_are_kept(centre, strength, tumour):
    rgb = render(tissue(300, 300, seed=2, mpp=1, tumour=tumour) * strength, CENTRES[centre])
    assert artefact_mask(rgb, CENTRES[centre].white, 1).mean() < 0.005


def test_a_fold_is_masked_and_a_lymphoid_band_is_not():
    field = np.maximum(SECTION, [0.1, 0.25])
    folded = artefact_mask(render(field * (1 + 2 * COVER[..., None]), STAINING), STAINING.white, MPP)
    assert folded[COVER > 0.5].mean() > 0.95
    assert folded[CLEAR].mean() < 0.01

    lymphocytes = (COVER > 0.5) & (np.random.default_rng(0).random((200, 200)) < 0.7).repeat(2, 0).repeat(
        2, 1
    )
    field[lymphocytes] = 1.2, 0.05
    assert artefact_mask(render(field, STAINING), STAINING.white, MPP).mean() < 0.005


def test_the_glass_around_very_red_tissue_is_no_blue_wash():
    disc = np.hypot(*np.indices((400, 400)) - 200) < 195
    rgb = render(np.maximum(SECTION, [0.05, 0.5]) * disc[..., None], CENTRES["centre-b"])
    assert artefact_mask(rgb, CENTRES["centre-b"].white, MPP).mean() < 0.01


def test_dust_is_masked_but_is_not_ink():
    rgb = render(SECTION, STAINING)
    rgb[200:206, 200:206] = 50, 48, 45
    found = find_artefacts(rgb, STAINING.white, MPP)
    assert found.everything[200:206, 200:206].all()
    assert not found.ink.any()


def test_real_blood_is_masked_but_is_not_ink(data):
    rgb = read(data / "artefacts/blood_composite.png")
    masked = artefact_mask(rgb, white_level(rgb), None)
    assert masked[:, 505:].mean() > 0.98
    assert masked[:, :480].mean() < 0.01
    assert not ink_mask(rgb, white_level(rgb), None).any()


def test_real_crops_keep_their_tissue_and_hold_no_ink(data):
    paths = sorted(data.glob("centres/*/*"))
    assert paths
    for path in paths:
        rgb = read(path)
        white = white_level(rgb)
        assert artefact_mask(rgb, white, 0.25).mean() < 0.06, path.name
        assert not ink_mask(rgb, white, 0.25).any(), path.name
