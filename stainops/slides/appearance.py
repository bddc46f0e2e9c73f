"""How a slide's tissue looks, before and after it is normalised."""

from typing import Self

import numpy as np

from stainops.models import Frozen
from stainops.slides.fitting import STATISTICS_PIXELS
from stainops.slides.sampling import FULL_SHARE
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB
from stainops.stains.metrics import lab_moments, nmi
from stainops.stains.sample import Sample


class Appearance(Frozen):
    """Statistics of tissue pixels."""

    nmi: float
    lab_mean: tuple[float, float, float]
    lab_sd: tuple[float, float, float]

    @classmethod
    def of(cls, pixels: RGB) -> Self:
        """From (n, 3) pixels."""
        mean, sd = lab_moments(pixels)
        return cls(nmi=nmi(pixels), lab_mean=tuple(mean), lab_sd=tuple(sd))


def before_and_after(sample: Sample, colour_map: ColourMap) -> tuple[Appearance, Appearance]:
    """Of the same pixels, as scanned and normalised."""
    pixels = full_patches(sample).colours(STATISTICS_PIXELS)
    return Appearance.of(pixels), Appearance.of(colour_map.normalize(pixels[None])[0])


def full_patches(sample: Sample) -> Sample:
    """The patches that are mostly tissue or, if under half of the tissue is in such, the fullest half."""
    shares = np.array([np.count_nonzero(mask) / mask.size for mask in sample.tissue])
    if not shares.any():  # a blank slide whose rejection was overruled
        return Sample(sample.rgb, ~sample.tissue, sample.white)
    full = shares >= min(FULL_SHARE, np.quantile(shares, 0.5, weights=shares, method="inverted_cdf"))
    return sample.subset(full)
