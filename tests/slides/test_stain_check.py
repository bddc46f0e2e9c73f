import numpy as np
import pytest
from scipy import ndimage

from stainops.errors import RejectedError
from stainops.formats.slide import ArraySlide
from stainops.settings import Fitting
from stainops.slides.fitting import assess
from stainops.slides.stain_check import is_he, named_stains, stain_doubts
from stainops.synthetic import CENTRES, render, tissue
from stainops.synthetic.slides import RESTAINS, restain
from tests.support.real_slides import real_slides

SECTION = tissue(300, 300, seed=4, mpp=1)
HE = render(SECTION, CENTRES["centre-a"])
QUICK = Fitting(method="ruifrok")


def evidence_of(rgb):
    return assess(ArraySlide(rgb, 1), QUICK).stain_evidence


def doubt(evidence, name="a.svs", stain=None):
    return stain_doubts([name], [evidence], [stain])[0]


@pytest.mark.parametrize("centre", CENTRES)
@pytest.mark.parametrize("strength", [(1, 1), (1.6, 0.4), (0.5, 1.8), (0.2, 0.2)])
def test_he_is_not_doubted_however_it_is_balanced(centre, strength):
    assert doubt(evidence_of(render(SECTION * strength, CENTRES[centre]))) is None


@pytest.mark.parametrize("stain", RESTAINS)
def test_other_stains_are_doubted_for_their_colour(stain):
    assert doubt(evidence_of(restain(HE, stain)))


def test_the_table_decides_both_ways_unless_it_says_nothing():
    he, trichrome = evidence_of(HE), evidence_of(restain(HE, "trichrome"))
    assert doubt(he, stain="Giemsa") == "the cohort table says Giemsa"
    assert doubt(trichrome, "b1_PAS.svs", "H & E") is None
    for blank in ("", " ", "unknown", "N/A", "?"):
        assert doubt(he, stain=blank) is None
        assert doubt(trichrome, stain=blank)


def test_the_table_overrules_a_rejection_for_colour_but_not_for_a_blank():
    green = ArraySlide(HE[..., [1, 0, 2]].copy(), 1)
    with pytest.raises(RejectedError, match="not H&E"):
        assess(green, QUICK)
    assert "overruled" not in assess(green, QUICK, known_he=True).flags
    with pytest.raises(RejectedError, match="blank"):
        assess(ArraySlide(np.full_like(HE, 243), 1), QUICK, known_he=True)


@pytest.mark.parametrize("evidence", [None, {}, {"of another release": 1.0}])
def test_without_evidence_only_the_name_can_raise_a_doubt(evidence):
    assert doubt(evidence) is None
    assert doubt(evidence, "b1_PAS.svs") == "its name says PAS"
    assert stain_doubts([], [], []) == []


@pytest.mark.parametrize("lamp", [(1, 0.95, 0.85), (0.88, 0.95, 1), (0.85, 1, 0.95), (0.6, 0.6, 0.6)])
def test_a_photographs_cast_and_haze_neither_hold_he_nor_pass_another_stain(lamp):
    def photographed(rgb):
        return evidence_of(((0.8 * rgb + 0.2 * rgb.mean(axis=2, keepdims=True)) * lamp).astype(np.uint8))

    assert doubt(photographed(HE)) is None
    assert doubt(photographed(restain(HE, "trichrome")))


@pytest.mark.parametrize("pigment", [(0.3, 0.45, 0.6), (0.6, 0.6, 0.6)], ids=["melanin", "carbon"])
def test_he_with_much_pigment_is_not_doubted(pigment):
    grains = ndimage.gaussian_filter(np.random.default_rng(1).standard_normal(HE.shape[:2]), 1.5)
    amount = (grains / grains.std() - 1).clip(0, 1) * (SECTION.sum(axis=2) > 0.1)
    assert doubt(evidence_of((HE * 10 ** -np.multiply.outer(amount, pigment)).astype(np.uint8))) is None


def test_a_record_of_format_2_is_judged_by_the_measures_that_it_has():
    stored = "pinkest warmest median_tilt bluest dense_green dense_tilt nuclear_shift strength"
    for rgb in (HE, restain(HE, "trichrome")):
        evidence = evidence_of(rgb)
        assert bool(doubt({name: evidence[name] for name in stored.split()})) == (rgb is not HE)


def test_he_is_known_in_its_spellings():
    spellings = "HE,he,H&E,h & e,H+E,H/E,H-E,H.E.,H_E,HandE,HnE,H and E,H&E (frozen),HE2,H&E stain,Ｈ＆Ｅ"  # noqa: RUF001
    spellings += ",Haematoxylin and eosin,hematoxylin-eosin,Hämatoxylin-Eosin"
    spellings += ",Hématoxyline éosine,hematoxilina y eosina"
    assert [text for text in spellings.split(",") if not is_he(text)] == []
    others = "PAS,HER2,HES,haematoxylin,not H&E,non-HE,H&E + PAS,H-DAB,other,"
    assert [text for text in others.split(",") if is_he(text)] == []


@pytest.mark.parametrize(
    ("name", "stain"),
    [
        ("leeds/B24-117_PAS.svs", "PAS"),
        ("case 3 ki-67.ndpi", "ki-67"),
        ("IHC_0042.ome.tif", "IHC"),
        ("liver-masson-trichrome.tif", "masson"),
        ("B24-117_ER.svs", "ER"),
        ("B24-117-CD20-rescan.svs", "CD20"),
        ("tonsil_p63.tiff", "p63"),
        ("117.CK7.svs", "CK7"),
    ],
)
def test_a_stain_is_found_in_a_file_name(name, stain):
    assert named_stains([name]) == [stain]


@pytest.mark.parametrize(
    "name",
    [
        "TCGA-ER-A19A-01Z-00-DX1.0A1B2C3D-CD34-4E5F-8A9B-0123456789AB.svs",
        "TCGA-CD-5798-01Z-00-DX1.svs",
        "PAS/0117.svs",
        "ER-0117.svs",
        "P16.svs",
        "patient_P53.svs",
        "S100_A1.svs",
        "pass2_papillary_synovium.svs",
        "HER2_positive_07.svs",
        "case7_ER+_PR-neg.svs",
        "ki67-study_12_HE.svs",
        "patient_016_node_3.tif",
        "5dab12.svs",
    ],
)
def test_an_ordinary_name_names_no_stain(name):
    assert named_stains([name]) == [None]


def test_a_marker_in_a_numbered_series_is_a_number():
    assert named_stains(["2024_p15.svs", "2024_p16.svs", "B12_p16.svs"]) == [None, None, "p16"]


@pytest.mark.slow
def test_real_stains_are_told_apart(data):
    """A guard on the fitted weights. scripts/fit_stain_classifier.py gives the cross-validated figures."""

    def usable(*patterns, every=1):
        verdicts = []
        for slide in list(real_slides(data, *patterns).values())[::every]:
            try:
                verdicts.append(not doubt(assess(slide, QUICK).stain_evidence))
            except RejectedError:
                verdicts.append(False)
        return np.mean(verdicts)

    assert usable("overviews/other/*") <= 0.15
    assert usable("whole/pas_*", "whole/ihc_*") == 0
    assert usable("overviews/he/*", "centres/*/*", every=6) >= 0.95
    assert usable("unusual/frozen_*", "unusual/photograph_*", "unusual/visium*", "pigment/*") == 1
