"""Whether a slide is fit to normalise: a rejection, or flags for what is doubtful.

What each flag means, and what its amount counts, in words for a pathologist.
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
from stainops.stains.density import RGB, Mask, optical_density

MIN_TISSUE = 16**2  # Level-0 pixels: about one nucleus.
MAX_JUDGED = 200_000  # Pixels whose colour is looked at.
MIN_BLOCKS = 100  # Fewer show no range of hue.

NOTABLE = {"pen": 0.02, "coverslip edge": 0.03, "folds": 0.03, "artefacts": 0.25}  # Of the section's area.

# MaskFractions of the stained area.
SOME_EOSIN = 0.15
TRACE_OF_EOSIN = 0.05
SOME_BROWN, SOME_DEEP_BROWN = 0.02, 0.03
MUCH_BLUE = 0.3

FADED = 0.18  # The P99 of green density.
# Ranges of hue, on a scale where the two stains are about 0.4 apart. Eosin is paler, and so noisier.
ONE_COLOUR, ONE_STAIN, EOSIN_ALONE = 0.04, 0.085, 0.12
USUAL_GREEN = (0.41, 0.8)  # Green's share of the density.
BLURRED = 0.3
LOW_RESOLUTION_MPP = 4.0  # Above this, no pixel is all nucleus, and the stains cannot be told apart well.
FOCUS_MPP = 0.25  # Below this, even a sharp scan is smooth from pixel to pixel.

_BLANK = "blank: no stained tissue was found"

Amounts = dict[str, float]
"""The flags that are raised, and how much there is of each."""


class OtherStainError(RejectedError):
    """A rejection for the slide's colour, which the cohort table's `stain` overrules."""


class SurveyedError(RejectedError):
    """A rejection with the survey that led to it, so that a person can see the slide."""

    def __init__(self, reason: str, survey: Survey) -> None:
        super().__init__(reason)
        self.survey = survey

    def __reduce__(self) -> tuple[type[RejectedError], tuple[str]]:
        return RejectedError, (str(self),)  # Megabytes of masks stay in their process.


def judge_survey(survey: Survey) -> Amounts:
    """Flags from the overview. Raises `RejectedError`."""
    if _is_dark_field(survey.overview):
        raise RejectedError(
            "fluorescence: the background is dark, and only brightfield H&E can be normalised"
        )
    if survey.excluded.any() and not survey.tissue.any():
        raise RejectedError("blank: no tissue is left outside the regions that were excluded")
    _require_stained_tissue(survey)
    named = {"pen": survey.ink, "coverslip edge": survey.coverslip, "folds": survey.folds}
    others = survey.artefacts & ~(survey.ink | survey.coverslip | survey.folds | survey.excluded)
    section = np.count_nonzero(survey.section)
    shares = {
        flag: np.count_nonzero(mask) / section for flag, mask in (named | {"artefacts": others}).items()
    }
    return _raised({flag: (share, share > NOTABLE[flag]) for flag, share in shares.items()})


def judge_sample(
    patches: Sequence[RGB], masks: Sequence[Mask], white: ArrayLike, mpp: float | None
) -> Amounts:
    """Flags from patches of tissue and their masks of clean tissue. Raises `RejectedError`."""
    pairs = [(patch, mask) for patch, mask in zip(patches, masks, strict=True) if mask.any()]
    if not pairs:
        raise RejectedError(_BLANK)
    pixels = np.concatenate([patch[mask] for patch, mask in pairs])
    hue = Hue.of(optical_density(pixels[:: len(pixels) // MAX_JUDGED + 1], white))
    green = hue.green.sum() / max(hue.total.sum(), 1e-6)
    faded = np.percentile(hue.green, 99) < FADED  # So little colour is too uncertain to reject a slide for.
    if green < MIN_GREEN and not faded:
        raise OtherStainError("not H&E: the tissue is neither pink nor purple")
    hue_range = _hue_range(pairs, white)
    haematoxylin, eosin = hue.tilt.sum() > 0.05 * hue.total.sum(), hue.red.sum() < 0.4 * hue.green.sum()
    if hue_range < ONE_COLOUR and not (haematoxylin or eosin or faded):
        raise OtherStainError("not H&E: the tissue has a single colour, which is that of neither stain")
    side = max(round(FOCUS_MPP / mpp), 1) if mpp else 1
    focus = [sharpness(block_mean(patch, side), mask[::side, ::side]) for patch, mask in pairs[::3]]
    blue = hue.tilt > HAEMATOXYLIN_TILT * hue.total
    too_blue = np.mean(blue) > MUCH_BLUE
    unusual = blue | (hue.green < USUAL_GREEN[0] * hue.total) | (hue.green > USUAL_GREEN[1] * hue.total)
    return _raised(
        {
            "faded": (np.percentile(hue.green, 99), faded),
            "one stain": (hue_range, not faded and hue_range < (EOSIN_ALONE if eosin else ONE_STAIN)),
            "unusual colour": (np.mean(unusual), too_blue or not USUAL_GREEN[0] < green < USUAL_GREEN[1]),
            "blurred": (np.median(focus), np.median(focus) < BLURRED),
            "low resolution": (mpp or 0, (mpp or 0) > LOW_RESOLUTION_MPP),
        }
    )


def sharpness(rgb: RGB, mask: Mask) -> float:
    """From 0 (a smooth blur, or nothing to see) to 1, within the mask. Crisp edges give 2/3 or more.

    In a blur, squared differences grow with the square of the distance; across edges, more slowly.
    Their growth is used, not their size, so that neither stain strength nor noise counts.
    """
    green = np.log(rgb[..., 1] + np.float32(32))
    energy = np.zeros(3)
    for plane, inside in ((green, mask), (green.T, mask.T)):
        # Pairs share their middle, so that all three distances see the same edges.
        steps = plane[4:-4] - plane[3:-5], plane[5:-3] - plane[3:-5], plane[8:] - plane[:-8]
        energy += [np.sum(step**2 * inside[4:-4]) for step in steps]
    near, far = energy[1:] - energy[0]
    in_a_blur = (2**2 - 1) / (8**2 - 1)
    return float(np.clip(1 - in_a_blur * far / near, 0, 1)) if near > 0 else 0.0


def _raised(flags: dict[str, tuple[SupportsFloat, bool | np.bool_]]) -> Amounts:
    return {flag: round(float(amount), 4) for flag, (amount, raised) in flags.items() if raised}


def _is_dark_field(overview: RGB) -> bool:
    """Much is black and the rest glows in pure colours, unlike H&E beside black padding or ink."""
    pixels = overview.reshape(-1, 3)[:: overview.size // (3 * MAX_JUDGED) + 1]
    planes = np.ascontiguousarray(pixels.T)
    lowest, highest = planes.min(axis=0), planes.max(axis=0)
    scanned = lowest < SATURATED
    black = np.count_nonzero(highest < 40)
    lit = np.count_nonzero(scanned & (lowest > 60) & (planes[0] > 110))
    return bool(black > max(0.25 * scanned.sum(), MIN_TISSUE) and lit <= 0.1 * (scanned.sum() - black))


def _require_stained_tissue(survey: Survey) -> None:
    """Clean tissue with eosin always passes, however much else is on the slide."""
    solid = _without_specks(survey.tissue)
    tissue = _hue_within(survey, survey.tissue & solid)
    area = np.count_nonzero(solid) * survey.downsample**2
    enough = area >= min(MIN_TISSUE, solid.size) and tissue.total.size > 0
    if enough and tissue.clearly_pink.mean() >= SOME_EOSIN:
        return

    stained = tissue_mask(survey.overview, survey.white)
    stained &= _without_specks(stained)
    everything = _hue_within(survey, stained)
    # H&E that is poor in eosin is a dull mauve, but so is haematoxylin mixed with DAB.
    has_dab = stained.any() and everything.deep_brown.mean() > SOME_DEEP_BROWN
    if enough and tissue.pink.mean() >= SOME_EOSIN and not has_dab:
        return

    if np.count_nonzero(stained) * survey.downsample**2 < MIN_TISSUE:
        raise RejectedError(_BLANK)
    if not enough or np.count_nonzero(solid) < 0.25 * np.count_nonzero(stained):
        if not _is_textured(survey.overview, stained):
            raise RejectedError(f"{_BLANK}, only pen or shading")
        if stained.mean() < 0.02 and np.median(abs(everything.tilt) / everything.total) < 0.08:
            raise RejectedError(f"{_BLANK}, only dirt")
    if has_dab or (everything.brown.mean() > SOME_BROWN and everything.pink.mean() < TRACE_OF_EOSIN):
        raise OtherStainError("not H&E: there is brown and no eosin, as in immunohistochemistry")
    if np.median(everything.green / everything.total) < MIN_GREEN:
        raise OtherStainError("not H&E: the tissue is neither pink nor purple")
    if not enough:
        raise RejectedError(f"{_BLANK}, only pen, blood or debris")


def _without_specks(mask: Mask) -> Mask:
    return smooth(mask.astype(np.float32)) > 0.5


def _hue_within(survey: Survey, mask: Mask) -> Hue:
    chosen = np.flatnonzero(mask)
    pixels = survey.overview.reshape(-1, 3)[chosen[:: len(chosen) // MAX_JUDGED + 1]]
    return Hue.of(optical_density(pixels, survey.white))


def _is_textured(overview: RGB, mask: Mask) -> bool:
    green = overview[..., 1]
    return bool(np.median((dilate(green, 1) - green)[mask]) > 4)


def _hue_range(pairs: Sequence[tuple[RGB, Mask]], white: ArrayLike) -> float:
    """How far apart the bluest and the pinkest tissue are, in the denser half, where noise counts least."""
    totals, greens, tilts = [], [], []
    for patch, mask in pairs:
        # JPEG keeps colour more coarsely than brightness, which spreads the hue of single pixels.
        hue = Hue.of(optical_density(block_mean(patch, 4), white))
        mask = ~block_max(~mask, 4)
        totals.append(hue.total[mask])
        greens.append(hue.green[mask])
        tilts.append(hue.tilt[mask])
    total = np.maximum(np.concatenate(totals), 1e-6)
    if total.size < MIN_BLOCKS:
        return np.inf
    colours = np.array([np.concatenate(greens), np.concatenate(tilts)]) / total
    low, high = np.percentile(colours[:, total >= np.median(total)], [1, 99], axis=1)
    return float(np.linalg.norm(high - low))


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
    "unusual colour": "The colour is unusual for H&E.",
}
_AMOUNTS = {
    "artefacts": "they cover {:.0%} as much as the section",
    "blurred": "sharpness is {:.2f}, where crisp edges give 0.67",
    "coverslip edge": "it covers {:.1%} as much as the section",
    "faded": "the darkest tissue has an optical density of {:.2f}",
    "folds": "{:.1%} of the section is folded",
    "low resolution": "a pixel is {:.1f} µm wide",
    "one stain": "the hues span {:.2f}, where two stains span about 0.4",
    "pen": "ink covers {:.1%} as much as the section",
    "poor fit": "the two stains leave {:.0%} of the density unexplained",
    "unusual colour": "{:.0%} of the tissue has a colour that H&E seldom has",
}


def how_much(flag: str, amount: float) -> str:
    """A clause such as "ink covers 12.0% as much as the section"."""
    return _AMOUNTS.get(flag, "{:.2g}").format(amount)
