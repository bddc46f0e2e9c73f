"""The default look: what `tones` adds to `structures`, and the built-in references."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import stainops
from benchmarks.scorecard import read, specks
from stainops.api import slide_files
from stainops.errors import SetupError
from stainops.settings import REFERENCES, Fitting, Method
from stainops.slides.fitting import assess
from stainops.slides.opening import open_slide
from stainops.stains.density import optical_density, transmitted_rgb
from stainops.stains.metrics import colour_distance, lab
from stainops.stains.profile import StainProfile, built_in_reference
from stainops.stains.vectors import unit
from stainops.storage import Location
from stainops.synthetic import CENTRES, render, tissue

AMOUNTS = tissue(400, 300, seed=0, glass=False)
NUCLEI, STROMA = AMOUNTS[..., 0] > 2 * AMOUNTS[..., 1], AMOUNTS[..., 1] > 4 * AMOUNTS[..., 0]
USUAL = CENTRES["centre-a"]
DARK = replace(USUAL, strength=np.array([1.5, 1.8]))


def normalized(image, *reference, **match):
    return stainops.normalize(image, stainops.fit(image, mpp=0.5, accept=True), *reference, **match)


def hue_angle(pixels):
    """The CIELAB hue of the mean colour, in degrees: red is above 0, pink -15, lilac -35 and violet -50."""
    _, a, b = lab(pixels).mean(axis=0)
    return np.degrees(np.arctan2(b, a))


@pytest.mark.parametrize("staining", [DARK, CENTRES["centre-d"]], ids=["dark", "pale"])
def test_nuclei_come_out_dark_violet_and_stroma_pink(staining):
    image = normalized(render(AMOUNTS, staining))
    assert lab(image[NUCLEI])[:, 0].mean() < 45
    assert hue_angle(image[NUCLEI]) < -40 < -25 < hue_angle(image[STROMA])


def test_a_scanners_gamma_is_undone_better_than_by_structures():
    density = optical_density(image := render(AMOUNTS, USUAL), USUAL.white)
    harder = transmitted_rgb(density * density.sum(axis=-1, keepdims=True) ** 0.3)
    tones, structures = (
        colour_distance(*(lab(normalized(scan, match=match)) for scan in (image, harder)))
        for match in ("tones", "structures")
    )
    assert tones < 0.9 * structures


def test_a_channel_that_clips_in_dark_nuclei_makes_no_specks():
    image = render(AMOUNTS, replace(DARK, noise=5))
    assert specks(image, normalized(image), NUCLEI) <= 5
    assert specks(image, normalized(image, match="structures"), NUCLEI) > 20


def test_tissue_that_is_rich_in_eosin_stays_pink():
    image = render(AMOUNTS * [0.5, 1] + [0, 0.7] * AMOUNTS[..., :1], CENTRES["centre-b"])
    assert hue_angle(normalized(image)[STROMA]) > -20
    assert hue_angle(normalized(image, match="structures")[STROMA]) < -25


def test_a_clot_whose_hue_varies_stays_even():
    profile = stainops.fit(render(AMOUNTS, CENTRES["centre-b"]), mpp=0.5)
    clot = np.linspace([[200, 70, 100]], [[195, 75, 65]], 32).round().astype(np.uint8)
    tones, structures = (
        np.ptp(lab(stainops.normalize(clot, profile, match=match))[..., 0])
        for match in ("tones", "structures")
    )
    assert tones < 5 < structures


@given(st.integers(0), st.sampled_from(REFERENCES))
def test_more_stain_is_always_darker_whatever_the_tones(seed, reference):
    rng = np.random.default_rng(seed)
    structures = USUAL.matrix @ rng.uniform([[0.2, 0], [0, 0.1]], [[1, 0.05], [0.2, 0.6]])
    tones = structures @ rng.uniform(0.01, 1.5, (2, 6))
    profile = StainProfile(
        matrix=USUAL.matrix, white=[255] * 3, p99=[1, 1], structures=structures, tones=tones
    )
    ramps = transmitted_rgb(np.linspace(0, unit(structures).T, 9, axis=1))
    totals = optical_density(stainops.normalize(ramps, profile, built_in_reference("sg-l1", reference))).sum(
        axis=-1
    )
    assert (np.diff(totals) > 0).all()


def test_the_references_differ_in_depth_and_not_by_method():
    image = render(AMOUNTS, USUAL)
    profile = stainops.fit(image, mpp=0.5)
    looks = {name: stainops.normalize(image, profile, name) for name in (*REFERENCES, "built-in")}
    assert looks["deep"].mean() + 10 < looks["classic"].mean() < looks["pale"].mean() - 10
    assert (looks["built-in"] == looks["classic"]).all()
    for method in get_args(Method):
        assert (stainops.normalize(image, profile, built_in_reference(method)) == looks["classic"]).all()
    with pytest.raises(SetupError, match="one of classic, deep, pale"):
        stainops.normalize(image, profile, "vivid")


def test_a_reference_without_tones_is_matched_by_structures():
    image = render(AMOUNTS, USUAL)
    older = built_in_reference("sg-l1").model_copy(update={"tones": None})
    assert (normalized(image, older) == normalized(image, match="structures")).all()
    with pytest.raises(SetupError, match="only by structures"):
        normalized(image, older, match="tones")


@pytest.mark.slow
def test_a_real_dark_brain_has_no_specks(data):
    image, nuclei = (read(data / f"unusual/dark_brain{part}.png") for part in ("", "_nuclei"))
    assert specks(image, stainops.normalize(image, stainops.fit(image)), nuclei[..., 0] > 0) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["whole/he_spleen_window.jpg", "slides/TCGA-CR-7395-01A-01-TS1.svs"])
def test_real_congested_and_eosinophilic_tissue_stays_pink(data, name):
    assessment = assess(open_slide(slide_files(Location.parse(data / name))), Fitting())
    pixels = assessment.crops.native.colours(20_000)
    red, green, _ = optical_density(pixels, assessment.profile.white).T
    pinker_half = pixels[red < np.median(red / green.clip(0.01)) * green]
    assert hue_angle(stainops.normalize(pinker_half[None], assessment.profile)[0]) > -22


@pytest.mark.slow
@pytest.mark.parametrize("reference", REFERENCES)
def test_a_real_clot_stays_even(data, reference):
    image = read(data / "pigment/he_blood.jpg")
    before, after = (
        lab(x[::2, ::2]) for x in (image, stainops.normalize(image, stainops.fit(image), reference))
    )
    clot = ndimage.binary_erosion((before[..., 1] > 40) & (before[..., 2] > 12), iterations=2)
    assert after[clot, 0].std() < 1.15 * before[clot, 0].std()
