"""A few numbers about a slide's colours, from which H&E is told from other stains.

A colour is two shares of the optical density. Green's share is a third in grey, and about 0.43 in
haematoxylin and 0.55 in eosin. The tilt, red's share less blue's, is about 0.2 in haematoxylin and -0.2 in
eosin.
"""

from typing import NamedTuple

import numpy as np

from stainops.slides.hue import Hue
from stainops.slides.survey import Survey
from stainops.stains.density import RGB, Floats, optical_density
from stainops.stains.sample import Sample

PIXELS = 40_000


class Evidence(NamedTuple):
    # The range of colours on the overview, where noise has been averaged out.
    pinkest: float
    """The 95th percentile of green's share. It is low without eosin."""
    warmest: float
    """The 0.2nd percentile of tilt. Eosin takes it below zero, if only in red cells."""
    median_tilt: float
    bluest: float
    """The 95th percentile of tilt."""
    # The densest tenth of the tissue at full resolution, which in H&E is nuclei.
    dense_green: float
    dense_tilt: float
    nuclear_shift: float
    """How much more it tilts to blue than the paler half does."""
    strength: float
    """The least total density in it."""


def stain_evidence(survey: Survey, native: Sample) -> dict[str, float]:
    """The fields of `Evidence`, or nothing if there is no tissue to measure."""
    chosen = np.flatnonzero(survey.tissue)
    if not (chosen.size and native.tissue.any()):
        return {}
    total, green, tilt = _colours(
        survey.overview.reshape(-1, 3)[chosen[:: chosen.size // PIXELS + 1]], survey
    )
    clear = total >= np.quantile(total, 0.3)  # The colour of a pale pixel is mostly noise.
    pinkest = float(np.quantile(green[clear], 0.95))
    warmest, median, bluest = np.quantile(tilt[clear], [0.002, 0.5, 0.95])

    total, green, tilt = _colours(native.colours(PIXELS), survey)
    middling, strength = np.quantile(total, [0.5, 0.9])
    dense, pale = total >= strength, total <= middling
    dense_green, dense_tilt = np.median(green[dense]), np.median(tilt[dense])
    shift = dense_tilt - np.median(tilt[pale])
    evidence = Evidence(pinkest, warmest, median, bluest, dense_green, dense_tilt, shift, strength)
    return {name: round(float(value), 4) for name, value in evidence._asdict().items()}


def _colours(pixels: RGB, survey: Survey) -> tuple[Floats, Floats, Floats]:
    hue = Hue.of(optical_density(pixels, survey.white))
    total = np.maximum(hue.total, 1e-3)
    return total, hue.green / total, hue.tilt / total
