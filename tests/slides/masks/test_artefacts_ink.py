import numpy as np
import pytest

from stainops.formats.slide import ArraySlide
from stainops.slides.masks.morphology import dilate
from stainops.slides.survey import survey
from stainops.slides.verdict import Amounts, judge_artefacts, require_stained_tissue
from stainops.synthetic import CENTRES, render, tissue
from tests.support.marks import PENS, dyed, painted, stroke
from tests.support.real_slides import real_slides

STAINING = CENTRES["centre-a"]
FIELD = np.maximum(tissue(300, 300, seed=1, mpp=4, glass=False), [0.02, 0.12])
RADIUS = np.hypot(*np.indices((300, 300)) - 150)
DISC = (RADIUS < 120)[..., None]
RING = abs(RADIUS - 90) < 7
HE = render(FIELD * DISC, STAINING)
MARKERS = {"purple": (84, 60, 88), "violet": (90, 35, 140), "grey": (80, 80, 85), **PENS}


def judge_survey(seen) -> Amounts:
    require_stained_tissue(seen)
    return judge_artefacts(seen)


def surveyed(rgb):
    return survey(ArraySlide(rgb, 8))


@pytest.mark.parametrize("marker", MARKERS)
@pytest.mark.parametrize("draw", [dyed, painted])
def test_a_ring_of_marker_is_pen_and_not_section(marker, draw):
    seen = surveyed(draw(HE, RING.astype(np.float32), MARKERS[marker]))
    assert seen.ink[RING].mean() > 0.98
    assert not seen.ink[~dilate(RING, 8)].any()
    assert not (seen.section | seen.tissue)[seen.ink].any()
    assert list(judge_survey(seen)) == ["pen"]


@pytest.mark.parametrize("amounts", [(0.9, 0.1), (0.1, 1.2), (0.5, 0.8)], ids=["nuclei", "eosin", "both"])
def test_a_ring_of_dense_tissue_is_not_pen(amounts):
    grain = np.random.default_rng(0).uniform(0.6, 1.4, (300, 300, 1))
    seen = surveyed(render(np.where(RING[..., None], grain * amounts, FIELD * DISC), STAINING))
    assert not seen.ink.any()
    assert seen.section[RING].all()


def test_a_fold_is_flagged_as_a_fold_with_its_share():
    cover = stroke(HE.shape, share=0.05)[..., None]
    seen = surveyed(render(np.maximum(FIELD, [0.1, 0.25]) * (1 + 2 * cover), STAINING))
    assert judge_survey(seen) == {"folds": pytest.approx(0.06, abs=0.02)}


def test_a_streaky_grey_line_is_a_coverslip_and_an_even_one_is_pen():
    line, bar = HE.copy(), HE.copy()
    line[:, 5:17] = np.tile([60, 170, 130], 4)[:, None]
    bar[:, 5:17] = 30
    assert list(judge_survey(surveyed(line))) == ["coverslip edge"]
    assert list(judge_survey(surveyed(bar))) == ["pen"]
    assert not surveyed(line).section[:, :20].any()


def test_black_padding_is_glass_and_a_black_stroke_from_the_border_is_not():
    padded = surveyed(np.pad(HE, ((128, 0), (64, 200), (0, 0))))
    assert padded.padded
    assert judge_survey(padded) == {}
    assert not padded.content[:110].any()
    assert padded.white == pytest.approx(STAINING.white, abs=1)
    stroked = surveyed(painted(HE, (stroke(HE.shape) > 0.5).astype(np.float32), (0, 0, 0)))
    assert not stroked.padded
    assert "pen" in judge_survey(stroked)


def test_real_marks_are_flagged_for_what_they_are(data):
    slides = real_slides(data, "artefacts/coverslip*", "artefacts/red_pen*", "artefacts/blood*")
    flags = [list(judge_survey(survey(slide))) for slide in slides.values()]
    assert flags == [["coverslip edge"], ["pen", "folds"], ["artefacts"]]


@pytest.mark.slow
def test_real_pen_is_found_and_real_tissue_is_not_pen(data):
    marked = real_slides(data, "overviews/pen/*")
    for mpp in (None, 32):
        for name, slide in marked.items():
            slide.mpp = mpp
            assert "pen" in judge_survey(survey(slide)), (name, mpp)
    clean = real_slides(data, "whole/he_*", "pigment/*")
    assert [name for name, slide in clean.items() if survey(slide).ink.any()] == []
