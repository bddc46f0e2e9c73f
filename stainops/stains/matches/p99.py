"""The P99 match, as in the papers: each concentration is scaled to the reference's 99th percentile."""

from typing import NamedTuple, Self

import numpy as np

from stainops.stains.density import Floats
from stainops.stains.formulas import HUGE, Pixel, Triple, clip, dot, mix, triple
from stainops.stains.profile import StainProfile

MAX_GAIN = 5  # A higher gain would paint in a nearly absent stain from noise.


def limit_gains(gains: Floats) -> Floats:
    return np.clip(gains, 1 / MAX_GAIN, MAX_GAIN)


class P99(NamedTuple):
    """A `Matcher` that unmixes a pixel, scales both stains, and remixes it with the reference's vectors."""

    unmix: tuple[Triple, Triple]
    floor: np.float32
    stains: tuple[Triple, Triple]  # the reference's stain vectors, multiplied by the gains
    is_bounded: bool

    @classmethod
    def between(cls, profile: StainProfile, reference: StainProfile) -> Self:
        gains = reference.p99[:2] / profile.p99[:2]
        unmix, stains = np.linalg.pinv(profile.matrix[:, :2]), reference.matrix[:, :2] * limit_gains(gains)
        return cls(
            (triple(unmix[0]), triple(unmix[1])),
            profile.floor,
            (triple(stains[:, 0]), triple(stains[:, 1])),
            bool((gains != limit_gains(gains)).any()),
        )

    def recolour(self, density: Pixel) -> Pixel:
        haematoxylin = clip(dot(density, self.unmix[0]), self.floor, HUGE)
        eosin = clip(dot(density, self.unmix[1]), self.floor, HUGE)
        return mix(self.stains[0], haematoxylin, self.stains[1], eosin)

    def repaint(self, density: Pixel) -> Pixel:
        return self.recolour(density)
