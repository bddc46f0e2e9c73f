"""Normalise an image, such as one tile, that comes without the profile of its slide.

A fit takes the bluest tissue that it finds for nuclei. A slide always has some, but a tile of stroma, fat or
blood may have none, and matching it would paint nuclei that are not there. So an image is normalised only as
far as its nuclei stand out. Without any, it keeps its stains, and only has its glass made white. The change
is gradual, so that two similar tiles never come out very differently.
"""

import logging
import multiprocessing
from functools import cache

import numpy as np

from stainops.errors import RejectedError
from stainops.formats.slide import ArraySlide
from stainops.settings import Fitting, Match
from stainops.slides.fitting import Assessment, assess
from stainops.slides.masks.white import white_level
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, optical_density, transmitted_rgb
from stainops.stains.kernel import PADDING_LEVEL
from stainops.stains.profile import StainProfile

log = logging.getLogger(__name__)

# Eosin hardly absorbs red, so nuclei are told by how far their red density exceeds that of the other tissue.
# Each range runs from no confidence to full. The ratio finds pale nuclei, and the difference crowded ones.
_RED_DIFFERENCES = (0.07, 0.14)
_RED_RATIOS = (2.2, 2.8)


def normalize_alone(
    image: ArraySlide,
    reference: StainProfile,
    match: Match | None,
    fitting: Fitting,
    prior: StainProfile | None = None,
) -> RGB:
    """Return an image's (y, x, 3) pixels, normalised by its own fit as far as that can be believed."""
    try:
        assessment = assess(image, fitting, prior)
    except RejectedError:
        _explain_once()
        return transmitted_rgb(optical_density(image.rgb, white_level(image.rgb)))
    profile, confidence = assessment.profile, _confidence_in_nuclei(assessment)
    normalized = ColourMap(profile, reference, match).normalize(image.rgb)
    if confidence == 1:
        return normalized
    if confidence < 0.5:
        _explain_once()
    whitened = transmitted_rgb(optical_density(image.rgb, profile.white))
    if profile.padded:
        whitened[image.rgb.max(axis=-1) <= PADDING_LEVEL] = 255
    return np.rint(whitened + np.float32(confidence) * (normalized.astype(np.float32) - whitened)).astype(
        np.uint8
    )


def _confidence_in_nuclei(assessment: Assessment) -> float:
    """Return how sure it is, from 0 to 1, that what a fit took for nuclei are nuclei."""
    if "fallback" in assessment.flags:
        return 0
    red_tones = assessment.profile.required("tones")[0]
    other, nuclear = max(red_tones[1], 1e-3), red_tones[4]
    difference = assessment.profile.required("structures")[0, 0] - other
    return float(
        max(np.interp(difference, _RED_DIFFERENCES, (0, 1)), np.interp(nuclear / other, _RED_RATIOS, (0, 1)))
    )


@cache
def _explain_once() -> None:
    """Say, once in a process, that an image was not normalised."""
    # A DataLoader starts new workers in every epoch, and each would repeat a warning.
    level = logging.INFO if multiprocessing.parent_process() else logging.WARNING
    log.log(
        level,
        "An image shows no clear nuclei in H&E, so its stains were left much as they are. To normalise such "
        "tiles too, give the profile of their slide, from stainops.fit. This is said only once.",
    )
