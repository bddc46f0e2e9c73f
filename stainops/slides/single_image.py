"""Normalise an image, such as one tile, that comes without the profile of its slide.

A fit takes the bluest tissue that it finds for nuclei. A slide always has some, but a tile of stroma, fat or
blood may have none, and matching it would paint nuclei that are not there. So an image is normalised only if
its own fit is believable. Any other keeps its stains, and only has its glass made white.
"""

import logging
import multiprocessing
from functools import cache

from stainops.errors import RejectedError
from stainops.formats.slide import ArraySlide
from stainops.settings import Fitting, Match
from stainops.slides.fitting import Assessment, assess
from stainops.slides.masks.white import white_level
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, optical_density, transmitted_rgb
from stainops.stains.profile import StainProfile

log = logging.getLogger(__name__)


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
        assessment = None
    if assessment and _shows_nuclei(assessment):
        return ColourMap(assessment.profile, reference, match).normalize(image.rgb)
    _explain_once()
    return transmitted_rgb(optical_density(image.rgb, white_level(image.rgb)))


def _shows_nuclei(assessment: Assessment) -> bool:
    return "fallback" not in assessment.flags


@cache
def _explain_once() -> None:
    """Say, once in a process, that an image was not normalised."""
    # A DataLoader starts new workers in every epoch, and each would repeat a warning.
    level = logging.INFO if multiprocessing.parent_process() else logging.WARNING
    log.log(
        level,
        "An image shows no H&E with nuclei, so only its glass was made white. To normalise such tiles too, "
        "give the profile of their slide, from stainops.fit. This is said only once.",
    )
