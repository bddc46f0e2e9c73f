"""Profiles of whole slides: right, steady, and honest about doubts."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile

import stainops
from benchmarks.scorecard import read
from stainops.errors import RejectedError
from stainops.formats.slide import ArraySlide
from stainops.settings import Fitting
from stainops.slides import sampling
from stainops.slides.fitting import assess, before_and_after
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import optical_density
from stainops.stains.metrics import residual_share
from stainops.stains.profile import built_in_reference
from stainops.stains.vectors import RUIFROK, angle, principal_plane
from stainops.synthetic import CENTRES, render, tissue
from tests.support.archives import field
from tests.support.marks import PENS, dyed, painted, stroke

STAINING = CENTRES["centre-a"]
AMOUNTS = tissue(800, 800, seed=3)
IMAGE = render(AMOUNTS, STAINING)
REFERENCE = built_in_reference("sg-l1")


def assessed(rgb, accept=False, **fitting):
    return assess(ArraySlide(np.ascontiguousarray(rgb), 0.5), Fitting(**fitting), accept=accept)


def appearances(assessment):
    return before_and_after(assessment.crops.native, ColourMap(assessment.profile, REFERENCE))


def assert_barely_moved(profile, original):
    assert angle(profile.matrix, original.matrix).max() < 1
    np.testing.assert_allclose(profile.p99, original.p99, rtol=0.03)


@pytest.fixture(scope="module")
def clean():
    return assessed(IMAGE)


def test_the_profile_is_the_truth(clean):
    profile = clean.profile
    assert (clean.flags, profile.converged) == ((), True)
    assert profile.iterations >= 5
    assert angle(profile.matrix, STAINING.matrix).max() < 1.5
    np.testing.assert_allclose(profile.white, STAINING.white, atol=1)
    stained = AMOUNTS[(AMOUNTS @ STAINING.matrix.T).max(axis=-1) > 0.06]
    np.testing.assert_allclose(profile.p99, np.percentile(stained, 99, axis=0), rtol=0.06)


@pytest.mark.parametrize("draw", [painted, dyed])
@pytest.mark.parametrize("pen", PENS)
def test_pen_on_a_twentieth_barely_moves_the_profile(clean, pen, draw):
    assert_barely_moved(assessed(draw(IMAGE, 0.9 * stroke(IMAGE.shape), PENS[pen])).profile, clean.profile)


@pytest.mark.parametrize("level", [0, 255])
def test_padding_barely_moves_the_profile(clean, level):
    padded = np.pad(IMAGE, ((0, 200), (0, 200), (0, 0)), constant_values=level)
    assert_barely_moved(assessed(padded).profile, clean.profile)


def test_another_seed_barely_moves_the_vectors():
    tumour = render(tissue(800, 800, seed=4, tumour=True, glass=False), STAINING)
    slide = np.tile(np.vstack([IMAGE, tumour]), (3, 5, 1))
    first, second = (assessed(slide, seed=seed) for seed in (0, 1))
    assert len(first.crops.native.rgb) == sampling.MAX_CROPS
    assert 0 < angle(first.profile.matrix, second.profile.matrix).max() < 2.5


def test_largest_fits_one_piece_and_joint_all_but_both_take_p99_from_all():
    rgb = np.full((700, 1500, 3), STAINING.white, np.uint8)
    rgb[50:650, 50:750] = field(size=(700, 600))
    other = replace(CENTRES["centre-b"], white=STAINING.white)
    rgb[50:650, 900:1400] = render(tissue(500, 600, seed=1, glass=False), other)
    largest, joint = (assessed(rgb, region=region).profile for region in ("largest", "joint"))
    assert angle(largest.matrix, STAINING.matrix).max() < 2 < angle(joint.matrix, STAINING.matrix).max()
    assert largest.p99[1] > 1.08 * assessed(rgb[:, :800]).profile.p99[1]


def test_tissue_on_under_a_hundredth_is_fitted():
    rgb = np.full((2200, 2200, 3), STAINING.white, np.uint8)
    rgb[900:1100, 1500:1700] = field()[:200, :200]
    assert angle(assessed(rgb).profile.matrix, STAINING.matrix).max() < 2.5


def test_tinted_glass_comes_out_neutral():
    image = render(AMOUNTS, replace(STAINING, white=(238, 240, 236)))
    glass = stainops.normalize(image, assessed(image).profile)[AMOUNTS.sum(axis=-1) == 0].mean(axis=0)
    assert glass.min() > 253.5
    assert np.ptp(glass) < 0.7


@pytest.mark.parametrize("strength", [(0, 1), (0.02, 1), (1, 0.02), (1, 0)])
def test_a_missing_stain_is_flagged_and_not_painted_in(strength):
    amounts = AMOUNTS * strength
    image, missing = render(amounts, STAINING), np.argmin(strength)
    assessment = assessed(image)
    assert "one stain" in assessment.flags
    assert "gain bounded" in ColourMap(assessment.profile, REFERENCE, "p99").flags
    stained = amounts.sum(axis=-1) > 0.1
    hue = optical_density(stainops.normalize(image, assessment.profile))[stained].mean(axis=0)
    assert angle(hue, STAINING.matrix[:, 1 - missing]) < angle(hue, STAINING.matrix[:, missing]) / 2
    after = stainops.normalize(image, assessment.profile, match="p99")
    found = stainops.separate(after, REFERENCE)[stained] / REFERENCE.p99
    assert abs(found[:, missing].mean()) < 0.1
    assert np.percentile(found[:, 1 - missing], 99) == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize(
    "image",
    [
        np.full((300, 300, 3), 255, np.uint8),
        np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (256, 256, 3)),
        render(AMOUNTS, replace(STAINING, matrix=np.array([[0.41, 0.425], [0.79, 0.785], [0.46, 0.452]]))),
    ],
    ids=["white", "grey ramp", "two stains 1° apart"],
)
def test_what_has_no_two_stains_is_rejected_and_not_blackened_if_overruled(image):
    with pytest.raises(RejectedError):
        assessed(image)
    assessment = assessed(image, accept=True)
    assert "overruled" in assessment.flags
    assert 0 < appearances(assessment)[1].nmi <= 1
    assert stainops.normalize(image, assessment.profile).mean() > 0.7 * image.mean()


def test_fixed_vectors_that_miss_the_slides_plane_are_a_poor_fit():
    assessment = assessed(field("centre-b"), method="ruifrok")
    np.testing.assert_allclose(assessment.profile.matrix, RUIFROK)
    assert assessment.flags == ("poor fit",)


@pytest.mark.slow
def test_on_real_slides_the_plane_is_the_best_and_nmi_varies_half_as_much(data):
    nmis = []
    for path in sorted(data.glob("centres/*/*")):
        assessment = assess(ArraySlide(read(path)), Fitting())
        fitted = assessment.crops.reduced.densities()
        assert assessment.profile.residual < 1.05 * residual_share(fitted, principal_plane(fitted))
        assert assessment.profile.converged
        nmis.append([appearance.nmi for appearance in appearances(assessment)])
    before, after = np.std(nmis, axis=0) / np.mean(nmis, axis=0)
    assert after < before / 2


@pytest.mark.slow
def test_pen_barely_moves_the_profile_of_a_real_slide(data):
    image = tifffile.imread(data / "slides/CMU-1-Small-Region.svs", key=0)
    original, cover = assessed(image).profile, 0.9 * stroke(image.shape)
    for colour in PENS.values():
        assert_barely_moved(assessed(dyed(image, cover, colour)).profile, original)


@pytest.mark.slow
def test_another_seed_barely_moves_the_vectors_of_a_real_slide(data):
    first, second = (stainops.fit(data / "slides/TCGA-CR-7395-01A-01-TS1.svs", seed=seed) for seed in (0, 1))
    assert 0 < angle(first.matrix, second.matrix).max() < 2.5


@pytest.mark.slow
def test_the_twins_of_one_slide_give_one_matrix(data):
    forms = (".svs", ".jpeg.tiff", ".jp2.tiff", "_dicom")
    matrices = [stainops.fit(data / f"slides/CMU-1-Small-Region{form}").matrix for form in forms]
    assert max(angle(one, other).max() for one in matrices for other in matrices) < 1.5


@pytest.mark.parametrize("match", [None, "tones", "structures", "p99"])
def test_recolouring_gives_the_pixels_of_the_whole_profile(match):
    rgb = render(tissue(224, 224, seed=3), next(iter(CENTRES.values())))
    reference = built_in_reference("sg-l1")
    quick = assess(ArraySlide(rgb, 0.5), Fitting()).recolouring(reference, match)
    whole = ColourMap(assess(ArraySlide(rgb, 0.5), Fitting()).profile, reference, match)
    np.testing.assert_array_equal(quick.normalize(rgb), whole.normalize(rgb))
