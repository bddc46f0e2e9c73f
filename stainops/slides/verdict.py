"""Whether a slide is fit to normalise: a rejection, or flags for what is doubtful."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from stainops.errors import RejectedError
from stainops.slides.survey import Survey
from stainops.stains.density import RGB, Mask, optical_density


def judge_survey(survey: Survey) -> tuple[str, ...]:
    """Flags from the overview. Raises `RejectedError`."""
    if (survey.overview.max(axis=-1) < 40).mean() > 0.5 and survey.white.min() == 255:
        raise RejectedError("fluorescence: the background is dark, and only brightfield H&E is handled")
    if survey.tissue.sum() < min(4, survey.tissue.size):
        raise RejectedError("blank: no stained tissue was found")
    return ("pen",) if survey.ink.sum() > 0.05 * survey.tissue.sum() else ()


def judge_sample(
    patches: Sequence[RGB], masks: Sequence[Mask], white: ArrayLike, mpp: float | None
) -> tuple[str, ...]:
    """Flags from patches of tissue and their masks of clean tissue. Raises `RejectedError`."""
    if not any(mask.any() for mask in masks):
        raise RejectedError("blank: no stained tissue was found")
    pixels = np.concatenate([patch[mask] for patch, mask in zip(patches, masks, strict=True)])
    density = optical_density(pixels, white)
    if density[:, 1].sum() < 0.37 * density.sum():
        raise RejectedError("not H&E: the tissue is neither pink nor purple")
    return ("faded",) if np.percentile(density[:, 1], 99) < 0.18 else ()


def sharpness(rgb: RGB, mask: Mask) -> float:
    """From 0 to 1: detail at one pixel, over detail at three, within the mask."""
    green = np.log(rgb[..., 1] + np.float32(16))
    fine = coarse = 0.0
    for plane, inside in ((green, mask), (green.T, mask.T)):
        centre, inside = 2 * plane[3:-3], inside[3:-3]
        fine += float(np.abs(plane[2:-4] + plane[4:-2] - centre)[inside].sum())
        coarse += float(np.abs(plane[:-6] + plane[6:] - centre)[inside].sum())
    return min(fine / coarse, 1.0) if coarse else 0.0
