"""Quality checks, which reject a slide that cannot be normalised and flag one that is doubtful.

`require_stained_tissue` and `judge_staining` decide whether and how a slide is fitted. `judge_artefacts` and
`judge_focus` only describe it. `FLAG_MEANINGS` and `describe_amount` explain the flags to a pathologist.
"""

from collections.abc import Sequence
from typing import SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from stainops.errors import RejectedError
from stainops.slides.masks.artefacts import HAEMATOXYLIN_TILT, MIN_GREEN, Hue
from stainops.slides.masks.morphology import block_max, block_mean, dilate, smooth
from stainops.slides.masks.tissue import tissue_mask
from stainops.slides.masks.white import SATURATED
from stainops.slides.survey import Survey
from stainops.stains.density import RGB, Mask, Sample
from stainops.stains.quantiles import median, quantile

_MIN_TISSUE_AREA = 16**2  # This is in level-0 pixels, and is about one nucleus.
_MAX_MEASURED_PIXELS = 10_000  # These give any share of the tissue to within about 1%.
_DARK_FIELD_PIXELS = 200_000
_MIN_HUE_BLOCKS = 100  # Fewer blocks of tissue do not show a range of hues.

# A flag is raised when its mask is larger than this share of the section's area.
_MAX_AREA_SHARES = {"pen": 0.02, "coverslip edge": 0.03, "folds": 0.03, "artefacts": 0.25}

# These are shares of the stained area.
_SOME_EOSIN = 0.15
_TRACE_OF_EOSIN = 0.05
_SOME_BROWN, _SOME_DEEP_BROWN = 0.02, 0.03
_MUCH_BLUE = 0.3

_FADED_DENSITY = 0.18  # A slide is faded if the 99th percentile of its green density is lower.
# These are ranges of hue, in which the two stains are about 0.4 apart. Eosin is paler, and so noisier.
_ONE_COLOUR_RANGE, _ONE_STAIN_RANGE, _EOSIN_ALONE_RANGE = 0.04, 0.085, 0.12
_USUAL_GREEN = (0.41, 0.8)  # Green's share of the density of H&E lies between these.
_MIN_SHARPNESS = 0.3
_LOW_RESOLUTION_MPP = 4.0  # Above this, no pixel is all nucleus, and the stains cannot be told apart well.
FOCUS_MPP = 0.25  # Below this, even a sharp scan is smooth from pixel to pixel.

SCALE = "scale"
"""The flag that `store.memory.scale_flags` derives, and that no record holds."""

# The report shows these to pathologists.
FLAG_MEANINGS = {
    "artefacts": "There is much blood, pigment or dirt. It was kept out of the fit.",
    "blurred": "The scan is out of focus.",
    "coverslip edge": "The edge of the coverslip was scanned. It was kept out of the fit and the tiles.",
    "faded": "The staining is very weak.",
    "fallback": "The two stains could not be told apart as usual, so safer colours were assumed.",
    "folds": "The section is folded. The folds were kept out of the fit.",
    "gain bounded": "A stain was too weak or too strong to be brought all the way to the reference.",
    "low resolution": "The pixels are too large to show nuclei, so the stains' colours are uncertain.",
    "one stain": "Only one of the two stains can be seen.",
    "overruled": "The slide would have been rejected, and was accepted on request.",
    "pen": "There is pen. It was kept out of the fit and the tiles, and is still in the images.",
    "poor fit": "Two stains do not explain the slide's colours well.",
    SCALE: "The nuclei are too large or too small for the stated scale. Give the true mpp in the table.",
    "unusual colour": "The colour is unusual for H&E.",
}
_AMOUNT_TEMPLATES = {
    "artefacts": "they cover {:.0%} as much as the section",
    "blurred": "sharpness is {:.2f}, where crisp edges give 0.67",
    "coverslip edge": "it covers {:.1%} as much as the section",
    "faded": "the darkest tissue has an optical density of {:.2f}",
    "folds": "{:.1%} of the section is folded",
    "low resolution": "a pixel is {:.1f} µm wide",
    "one stain": "the hues span {:.2f}, where two stains span about 0.4",
    "pen": "ink covers {:.1%} as much as the section",
    "poor fit": "the two stains leave {:.0%} of the density unexplained",
    SCALE: "a nucleus would be {:.1f} µm wide, where 4 to 7 is usual",
    "unusual colour": "{:.0%} of the tissue has a colour that H&E seldom has",
}
_BLANK = "blank: no stained tissue was found"
_WRONG_COLOUR = "not H&E: the tissue is neither pink nor purple"

Amounts = dict[str, float]
"""The flags that a slide has, each with the measurement that raised it."""


class OtherStainError(RejectedError):
    """A rejection of a slide whose colours are not those of H&E. The cohort table's `stain` overrules it."""


class RejectedWithSurveyError(RejectedError):
    """A rejection that carries the slide's survey, so that a preview of the slide can still be made."""

    def __init__(self, reason: str, survey: Survey) -> None:
        super().__init__(reason)
        self.survey = survey

    def __reduce__(self) -> tuple[type[RejectedError], tuple[str]]:
        return RejectedError, (str(self),)  # The survey is not pickled, since it takes megabytes.


def require_stained_tissue(survey: Survey) -> None:
    """Raise `RejectedError` if the overview shows a slide that is blank, fluorescent or not H&E."""
    if _is_dark_field(survey.overview):
        raise RejectedError(
            "fluorescence: the background is dark, and only brightfield H&E can be normalised"
        )
    if survey.excluded.any() and not survey.tissue.any():
        raise RejectedError("blank: no tissue is left outside the regions that were excluded")
    _require_he(survey)


def judge_artefacts(survey: Survey) -> Amounts:
    """Return the flags for pen, a coverslip edge, folds and other artefacts on an overview with tissue."""
    rest = survey.artefacts & ~(survey.ink | survey.coverslip | survey.folds | survey.excluded)
    masks = {"pen": survey.ink, "coverslip edge": survey.coverslip, "folds": survey.folds, "artefacts": rest}
    section = np.count_nonzero(survey.section)
    shares = {flag: np.count_nonzero(mask) / section for flag, mask in masks.items()}
    return _raised_flags({flag: (share, share > _MAX_AREA_SHARES[flag]) for flag, share in shares.items()})


def judge_staining(sample: Sample, mpp: float | None) -> Amounts:
    """Return the flags for staining and resolution, from full-resolution crops of `mpp` µm a pixel.

    Raises:
        RejectedError: If the crops have no tissue, or are not H&E.
    """
    if not sample.tissue.any():
        raise RejectedError(_BLANK)
    hue = Hue.of(sample.colours(_MAX_MEASURED_PIXELS), sample.white)
    green = hue.green.sum() / max(hue.total.sum(), 1e-6)
    darkest = quantile(hue.green, 0.99)
    faded = darkest < _FADED_DENSITY  # The colour of a faded slide is too uncertain to reject it for.
    if green < MIN_GREEN and not faded:
        raise OtherStainError(_WRONG_COLOUR)
    hue_range = _hue_range(_crops_with_tissue(sample), sample.white)
    haematoxylin, eosin = hue.tilt.sum() > 0.05 * hue.total.sum(), hue.red.sum() < 0.4 * hue.green.sum()
    if hue_range < _ONE_COLOUR_RANGE and not (haematoxylin or eosin or faded):
        raise OtherStainError("not H&E: the tissue has a single colour, which is that of neither stain")
    one_stain = hue_range < (_EOSIN_ALONE_RANGE if eosin else _ONE_STAIN_RANGE)
    blue = hue.tilt > HAEMATOXYLIN_TILT * hue.total
    too_blue = np.count_nonzero(blue) / blue.size > _MUCH_BLUE
    unusual = blue | (hue.green < _USUAL_GREEN[0] * hue.total) | (hue.green > _USUAL_GREEN[1] * hue.total)
    return _raised_flags(
        {
            "faded": (darkest, faded),
            "one stain": (hue_range, one_stain and not faded),
            "unusual colour": (
                np.count_nonzero(unusual) / unusual.size,
                too_blue or not _USUAL_GREEN[0] < green < _USUAL_GREEN[1],
            ),
            "low resolution": (mpp or 0, (mpp or 0) > _LOW_RESOLUTION_MPP),
        }
    )


def judge_focus(sample: Sample, mpp: float | None) -> Amounts:
    """Return the flag for blur, from full-resolution crops of `mpp` µm a pixel that have some tissue."""
    crops = _crops_with_tissue(sample)
    side = max(round(FOCUS_MPP / mpp), 1) if mpp else 1
    focus = [sharpness(block_mean(crop, side), mask[::side, ::side]) for crop, mask in crops[::3]]
    return _raised_flags({"blurred": (np.median(focus), np.median(focus) < _MIN_SHARPNESS)})


def sharpness(rgb: RGB, mask: Mask) -> float:
    """Return the sharpness of an image within `mask`, from 0 (blurred or featureless) to 1.

    Crisp edges give 2/3 or more. In a blur, squared differences between pixels grow with the square of their
    distance, and across edges they grow more slowly. The score uses that growth and not the size of the
    differences, so neither stain strength nor noise affects it.
    """
    green = np.log(rgb[..., 1] + np.float32(32))
    energy = np.zeros(3)
    for plane, inside in ((green, mask), (green.T, mask.T)):
        # The three differences are centred on the same pixels, so that they see the same edges.
        steps = plane[4:-4] - plane[3:-5], plane[5:-3] - plane[3:-5], plane[8:] - plane[:-8]
        energy += [np.sum(step**2 * inside[4:-4]) for step in steps]
    near, far = energy[1:] - energy[0]
    blur_ratio = (2**2 - 1) / (8**2 - 1)
    return float(np.clip(1 - blur_ratio * far / near, 0, 1)) if near > 0 else 0.0


def describe_amount(flag: str, amount: float) -> str:
    """Return a clause that explains a flag's amount, such as "ink covers 12.0% as much as the section"."""
    return _AMOUNT_TEMPLATES.get(flag, "{:.2g}").format(amount)


def _crops_with_tissue(sample: Sample) -> list[tuple[RGB, Mask]]:
    return [(crop, mask) for crop, mask in zip(sample.rgb, sample.tissue, strict=True) if mask.any()]


def _raised_flags(flags: dict[str, tuple[SupportsFloat, bool | np.bool_]]) -> Amounts:
    """Return the rounded amounts of the raised flags, given an (amount, is raised) pair for every flag."""
    return {flag: round(float(amount), 4) for flag, (amount, raised) in flags.items() if raised}


def _is_dark_field(overview: RGB) -> bool:
    """Return whether an overview shows fluorescence: much black, and the rest in pure colours.

    H&E beside black padding or ink does not count, because its tissue and glass are bright in all channels.
    """
    pixels = overview.reshape(-1, 3)[:: overview.size // (3 * _DARK_FIELD_PIXELS) + 1]
    if np.count_nonzero(pixels[:, 0] < 40) <= _MIN_TISSUE_AREA:
        return False
    planes = np.ascontiguousarray(pixels.T)
    lowest, highest = planes.min(axis=0), planes.max(axis=0)
    scanned = lowest < SATURATED
    black = np.count_nonzero(highest < 40)
    lit = np.count_nonzero(scanned & (lowest > 60) & (planes[0] > 110))
    return bool(black > max(0.25 * scanned.sum(), _MIN_TISSUE_AREA) and lit <= 0.1 * (scanned.sum() - black))


def _require_he(survey: Survey) -> None:
    """Raise `RejectedError` if the overview shows no tissue, or tissue that is not stained with H&E.

    Clean tissue with eosin always passes, however much else is on the slide.
    """
    solid = _without_specks(survey.tissue)
    tissue = _hue_within(survey, survey.tissue & solid)
    area = np.count_nonzero(solid) * survey.downsample**2
    enough = area >= min(_MIN_TISSUE_AREA, solid.size) and tissue.total.size > 0
    if enough and np.count_nonzero(tissue.clearly_pink) / tissue.total.size >= _SOME_EOSIN:
        return

    stained = tissue_mask(survey.overview, survey.white)
    stained &= _without_specks(stained)
    everything = _hue_within(survey, stained)
    # H&E that is poor in eosin is a dull mauve, but so is haematoxylin mixed with DAB.
    has_dab = stained.any() and everything.deep_brown.mean() > _SOME_DEEP_BROWN
    if enough and tissue.pink.mean() >= _SOME_EOSIN and not has_dab:
        return

    if np.count_nonzero(stained) * survey.downsample**2 < _MIN_TISSUE_AREA:
        raise RejectedError(_BLANK)
    if not enough or np.count_nonzero(solid) < 0.25 * np.count_nonzero(stained):
        if not _is_textured(survey.overview, stained):
            raise RejectedError(f"{_BLANK}, only pen or shading")
        if stained.mean() < 0.02 and median(abs(everything.tilt) / everything.total) < 0.08:
            raise RejectedError(f"{_BLANK}, only dirt")
    if has_dab or (everything.brown.mean() > _SOME_BROWN and everything.pink.mean() < _TRACE_OF_EOSIN):
        raise OtherStainError("not H&E: there is brown and no eosin, as in immunohistochemistry")
    if median(everything.green / everything.total) < MIN_GREEN:
        raise OtherStainError(_WRONG_COLOUR)
    if not enough:
        raise RejectedError(f"{_BLANK}, only pen, blood or debris")


def _without_specks(mask: Mask) -> Mask:
    return smooth(mask.astype(np.float32)) > 0.5


def _hue_within(survey: Survey, mask: Mask) -> Hue:
    return Hue.of(survey.pixels(mask, _MAX_MEASURED_PIXELS), survey.white)


def _is_textured(overview: RGB, mask: Mask) -> bool:
    """Return whether brightness varies between neighbouring pixels in `mask`, as in tissue but not in ink."""
    green = overview[..., 1]
    return bool(median((dilate(green, 1) - green)[mask]) > 4)


def _hue_range(crops: Sequence[tuple[RGB, Mask]], white: ArrayLike) -> float:
    """Return the distance in hue between the bluest and the pinkest tissue of (image, mask) crops.

    Only the denser half of the tissue is used, where noise matters least. The distance is infinite if there
    is too little tissue to measure it.
    """
    totals, greens, tilts = [], [], []
    for crop, mask in crops:
        # JPEG keeps colour more coarsely than brightness, which spreads the hue of single pixels.
        hue = Hue.of(block_mean(crop, 4), white)
        mask = ~block_max(~mask, 4)
        totals.append(hue.total[mask])
        greens.append(hue.green[mask])
        tilts.append(hue.tilt[mask])
    total = np.maximum(np.concatenate(totals), 1e-6)
    if total.size < _MIN_HUE_BLOCKS:
        return np.inf
    colours = np.array([np.concatenate(greens), np.concatenate(tilts)]) / total
    dense = colours.compress(total >= median(total), axis=1)
    return float(np.linalg.norm(quantile(dense, 0.99) - quantile(dense, 0.01)))
