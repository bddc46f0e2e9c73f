"""How a slide's tissue looks, before and after it is normalised."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from stainops.slides.fitting import STATISTICS_PIXELS, Assessment
from stainops.slides.sampling import FULL_SHARE
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB
from stainops.stains.metrics import lab, nmi
from stainops.stains.profile import StainProfile
from stainops.stains.sample import Sample

EXAMPLE_SIDE = 224
LAB_PIXELS = 20_000


class Appearance(BaseModel):
    """Statistics of tissue pixels."""

    model_config = ConfigDict(frozen=True)

    nmi: float
    lab_mean: tuple[float, float, float]
    lab_sd: tuple[float, float, float]

    @classmethod
    def of(cls, pixels: RGB) -> Self:
        """From (n, 3) pixels."""
        colours = lab(pixels[:: len(pixels) // LAB_PIXELS + 1])
        return cls(nmi=nmi(pixels), lab_mean=tuple(colours.mean(axis=0)), lab_sd=tuple(colours.std(axis=0)))


@dataclass(frozen=True)
class Outcome:
    """What normalising to a reference does to a slide. Both appearances are of the same pixels."""

    before: Appearance
    after: Appearance
    flags: tuple[str, ...]
    example: RGB
    """A typical patch of tissue, as scanned."""


def measure(assessment: Assessment, reference: StainProfile) -> Outcome:
    """Normalise the slide's sample, and compare it with how it was."""
    sample = full_patches(assessment.patches.native)
    before = sample.colours(STATISTICS_PIXELS)
    colour_map = ColourMap(assessment.profile, reference)
    after = colour_map.normalize(before[None])[0]
    flags = ("gain bounded",) if colour_map.is_bounded else ()
    return Outcome(Appearance.of(before), Appearance.of(after), flags, typical_patch(sample))


def full_patches(sample: Sample) -> Sample:
    """The patches that are mostly tissue or, if under half of the tissue is in such, the fullest half."""
    shares = np.array([np.count_nonzero(mask) / mask.size for mask in sample.tissue])
    if not shares.any():  # a blank slide whose rejection was overruled
        return Sample(sample.rgb, ~sample.tissue, sample.white)
    full = shares >= min(FULL_SHARE, np.quantile(shares, 0.5, weights=shares, method="inverted_cdf"))
    return sample.subset(full)


def typical_patch(sample: Sample) -> RGB:
    colours = sample.rgb[:, ::8, ::8].mean(axis=(1, 2))
    nearest = np.linalg.norm(colours - np.median(colours, axis=0), axis=1).argmin()
    return sample.rgb[nearest, :EXAMPLE_SIDE, :EXAMPLE_SIDE].copy()
