from dataclasses import replace

import numpy as np
import pytest
from imagecodecs import jpeg8_decode, jpeg8_encode
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

import stainops
from stainops.errors import RejectedError
from stainops.formats.slide import ArraySlide
from stainops.slides.sampling import sample_crops
from stainops.slides.survey import survey
from stainops.slides.verdict import (
    judge_artefacts,
    judge_focus,
    judge_staining,
    require_stained_tissue,
    sharpness,
)
from stainops.synthetic import CENTRES, render, tissue
from tests.support.marks import PENS, painted, stroke
from tests.support.real_slides import real_slides

STAINING = CENTRES["centre-a"]
SECTION = tissue(500, 500, seed=1)
HE = render(SECTION, STAINING)
GLASS = render(0 * SECTION, STAINING)


def verdict(image):
    """The flags of an array or a slide, or the reason for its rejection."""
    try:
        slide = ArraySlide(np.ascontiguousarray(image)) if isinstance(image, np.ndarray) else image
        seen = survey(slide)
        require_stained_tissue(seen)
        sample = sample_crops(slide, seen, seen.tissue, 0).native
        return tuple(
            judge_artefacts(seen) | judge_staining(sample, slide.mpp) | judge_focus(sample, slide.mpp)
        )
    except RejectedError as error:
        return str(error)


def stained(first, second):
    return render(SECTION, replace(STAINING, matrix=np.column_stack([first, second])))


def with_dots(rgb, dots, side, colour):
    rgb = rgb.copy()
    for y, x in np.random.default_rng(0).integers(490, size=(dots, 2)):
        rgb[y : y + side, x : x + side] = colour
    return rgb


def glowing(*colour):
    return (SECTION[..., :1].clip(0, 1) * colour).astype(np.uint8)


REJECTED = {
    "white": (np.full_like(HE, 255), "blank"),
    "one white pixel": (np.full((1, 1, 3), 255, np.uint8), "blank"),
    "two dark pixels": (with_dots(np.full_like(HE, 255), 2, 1, (60, 20, 90)), "blank"),
    "noisy glass": (render(0 * SECTION, replace(STAINING, noise=12)), "blank"),
    "dusty glass": (with_dots(GLASS, 40, 5, (70, 70, 70)), "blank"),
    "grey ramp": (np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None], (256, 256, 3)), "blank"),
    **{f"{pen} pen": (painted(GLASS, stroke(HE.shape), PENS[pen]), "blank") for pen in PENS},
    "DAPI": (glowing(0, 0, 255), "fluorescence"),
    "magenta fluorescence": (glowing(255, 20, 255), "fluorescence"),
    "DAB": (stained([0.65, 0.70, 0.29], [0.27, 0.57, 0.78]), "not H&E"),
    "greyscale": (HE[..., [1, 1, 1]], "not H&E"),
    "green": (HE[..., [1, 0, 2]], "not H&E"),
    "two stains 1° apart": (stained([0.41, 0.79, 0.46], [0.425, 0.785, 0.452]), "not H&E"),
}
DONE = {
    **{centre: (render(SECTION, staining), ()) for centre, staining in CENTRES.items()},
    "tissue on 0.5%": (
        np.pad(HE[170:270, 170:270], ((700, 700), (700, 700), (0, 0)), constant_values=244),
        (),
    ),
    "yellowed": (render(SECTION * 0.6, replace(STAINING, white=(240, 230, 205))), ()),
    "no haematoxylin": (render(SECTION * [0, 1], STAINING), ("one stain",)),
    "haematoxylin at 2%": (render(SECTION * [0.02, 1], STAINING), ("one stain",)),
    "eosin at 2%": (render(SECTION * [1, 0.02], STAINING), ("one stain",)),
    "faded": (render(SECTION * 0.15, STAINING), ("faded",)),
    "blurred": (gaussian_filter(HE, (5, 5, 0)), ("blurred",)),
    "pen": (painted(HE, stroke(HE.shape), PENS["green"]), ("pen",)),
    "mostly black padding": (np.pad(HE, ((0, 0), (0, 2000), (0, 0))), ()),
}


@pytest.mark.parametrize("case", REJECTED)
def test_unsuitable_images_are_rejected_by_name(case):
    rgb, reason = REJECTED[case]
    assert str(verdict(rgb)).startswith(f"{reason}: ")


@pytest.mark.parametrize("case", DONE)
def test_he_is_done_with_the_right_flags(case):
    rgb, flags = DONE[case]
    assert verdict(rgb) == flags


def test_sharpness_falls_with_blur_but_not_with_stain_and_noise_does_not_raise_it():
    mask = SECTION.any(axis=-1)

    def score(blur=0, strength=1, noise=1.5):
        section = gaussian_filter(SECTION, (blur, blur, 0)) * strength
        return sharpness(render(section, replace(STAINING, noise=noise)), mask)

    assert 1 >= score() > score(1) > score(2) > score(4) >= 0
    assert score(strength=0.3) == pytest.approx(score(), abs=0.05)
    assert score(4, noise=4) == pytest.approx(score(4), abs=0.08)
    assert sharpness(HE, ~np.ones_like(mask)) == sharpness(HE[:1, :1], mask[:1, :1]) == 0


def real(data, *patterns):
    return {name: verdict(slide) for name, slide in real_slides(data, *patterns).items()}


@pytest.mark.slow
def test_real_he_is_done_and_seldom_flagged(data):
    verdicts = real(
        data,
        "slides/*.svs",
        "slides/*.ome.tif",
        "slides/*.dcm",
        "centres/*/*",
        "scanners/*",
        "wssb/*.png",
        "reference/*",
    )
    assert {name: reason for name, reason in verdicts.items() if isinstance(reason, str)} == {}
    assert sorted(filter(None, verdicts.values())) == [("faded",), ("low resolution",)], verdicts


def test_real_slides_that_are_not_he_are_rejected(data):
    for path in data.glob("not-he/[fi]*"):
        with pytest.raises(
            RejectedError, match="fluorescence" if "fluorescence" in path.name else "not H&E: "
        ):
            stainops.fit(path)


def test_real_artefacts_reject_a_slide_only_if_it_has_no_tissue(data):
    verdicts = real(data, "artefacts/*")
    assert verdicts.pop("pen_black_histoqc.png").startswith("blank")
    assert all(isinstance(flags, tuple) for flags in verdicts.values()), verdicts
    assert "pen" in verdicts["pen_green_histoqc.png"]
    assert "pen" in verdicts["tcga-red-pen.png"]


def restain(rgb, first, second):
    """Other dyes in the places of haematoxylin and eosin, as a JPEG."""
    unmixing = np.linalg.pinv([[0.6, 0.74, 0.3], [0.17, 0.86, 0.48]])
    amounts = (-np.log10(np.maximum(rgb, 1) / 243) @ unmixing).clip(0)
    return jpeg8_decode(jpeg8_encode((243 * 10 ** -(amounts @ [first, second])).astype(np.uint8), level=85))


def test_real_tissue_in_dab_is_mostly_rejected(crops):
    verdicts = [verdict(restain(rgb, [0.65, 0.70, 0.29], [0.27, 0.57, 0.78])) for rgb in crops.values()]
    assert sum("immunohistochemistry" in reason for reason in verdicts) >= 0.75 * len(verdicts)


@pytest.mark.parametrize("colour", [(140, 80, 30), (130, 15, 25)], ids=["brown ink", "blood"])
def test_real_he_is_not_rejected_for_a_warm_mark(crops, colour):
    for name, rgb in crops.items():
        assert isinstance(verdict(painted(rgb, stroke(rgb.shape, share=0.15), colour)), tuple), name


def strength(factor):
    return lambda light: light**factor


def turned(degrees):
    """Every hue, turned about the axis of grey."""
    return lambda light: (
        light @ Rotation.from_rotvec(np.full(3, degrees / 3**0.5), degrees=True).as_matrix().T
    )


SHIFTS = {
    "dark": strength(2.5),
    "faded": strength(0.3),
    "orange": turned(30),
    "purple": turned(-30),
    "greyish": lambda light: (light + light.mean(axis=-1, keepdims=True)) / 2,
    "yellow lamp": lambda light: light * (1, 0.93, 0.75),
    "blue lamp": lambda light: light * (0.82, 0.9, 1),
    "dim lamp": lambda light: light * 0.65,
    "aged": lambda light: light**0.4 * light.mean(axis=-1, keepdims=True) ** [0, 0.05, 0.2] * (1, 0.97, 0.9),
}


@pytest.fixture(scope="module")
def crops(data):
    paths = sorted(data.glob("centres/*/*"))
    assert paths
    return {path.name: np.array(Image.open(path).convert("RGB").reduce(4)) for path in paths}


@pytest.mark.slow
@pytest.mark.parametrize("shift", SHIFTS)
def test_real_he_is_not_rejected_in_other_colours(crops, shift):
    for name, rgb in crops.items():
        shifted = (243 * SHIFTS[shift](rgb / 243)).clip(0, 255).astype(np.uint8)
        assert isinstance(verdict(shifted), tuple), name
