"""The colours that a slide's two stains can give, and how far outside them a pixel lies.

Both dyes absorb green most. Carbon, melanin, bile, saffron and most inks do not, so fixed limits find them.
Blood has the colour of some laboratories' eosin, so it is found as yellower than this slide's own stains.
"""

from typing import NamedTuple, Self

import numpy as np

from stainops.stains.density import Floats, Matrix
from stainops.stains.formulas import HUGE, ONE, ZERO, Pixel, Triple, Value, clip, dot, ease, formula, triple
from stainops.stains.vectors import unit

# Each measure is a share of the pixel's total density, and the pixel turns foreign between two values of it.
GREENNESS = np.array([0.25, 1, -0.25])  # haematoxylin absorbs less green than eosin, and more red
GREEN_LIMITS = np.array([0.41, 0.355])  # black has a third
BLUENESS, BLUE_LIMITS = np.array([1, 0, -1]), np.array([0.28, 0.4])
PLANE_LIMITS = np.array([0.01, 0.07])
# Optical densities by which a limit must be passed, since the hue of a faint pixel is mostly noise.
NOISE, PLANE_NOISE = 0.008, 0.025


class Side(NamedTuple):
    """A side of the gamut, scaled so that the measure is 0 at its first limit and 1 at its second."""

    weights: Triple
    noise: np.float32

    @classmethod
    def of(cls, measure: Floats, limits: Floats, noise: float) -> Self:
        width = limits[1] - limits[0]
        return cls(triple((measure - limits[0]) / width), np.float32(noise / abs(width)))


class Gamut(NamedTuple):
    green: Side
    blue: Side
    plane: Side

    @classmethod
    def around(cls, structures: Matrix | None) -> Self:
        """Of a slide whose nuclei and stroma have these (3, 2) densities, or else of any H&E."""
        green, blue, yellowness = GREEN_LIMITS, BLUE_LIMITS, np.zeros(3)
        if structures is not None:
            hues = structures / structures.sum(axis=0)
            # A slide's own nuclei are never foreign, however grey or blue they are.
            green = np.minimum(green, (GREENNESS @ hues).min() - np.array([0.015, 0.035]))
            blue = blue + max((BLUENESS @ hues).max() + 0.1 - blue[0], 0)
            normal = unit(np.cross(hues[:, 0], hues[:, 1]))
            yellowness = normal * np.sign(normal[2] - normal[1])
        return cls(
            Side.of(GREENNESS, green, NOISE),
            Side.of(BLUENESS, blue, NOISE),
            Side.of(yellowness, PLANE_LIMITS, PLANE_NOISE),
        )


@formula
def excess(gamut: Gamut, density: Pixel) -> tuple[Value, Value]:
    """How far a pixel is beyond the colours of any H&E, and of this slide's. 0 is inside, and 1 well out."""
    scale = ONE / clip(density[0] + density[1] + density[2], np.float32(0.01), HUGE)
    beyond_any = _beyond(gamut.green, density) + _beyond(gamut.blue, density)
    return beyond_any * scale, _beyond(gamut.plane, density) * scale


@formula
def foreignness(gamut: Gamut, density: Pixel) -> Value:
    """From 0, for a mixture of the two stains, smoothly to 1."""
    beyond_any, beyond_own = excess(gamut, density)
    return ease(beyond_any + beyond_own)


@formula
def _beyond(side: Side, density: Pixel) -> Value:
    return clip(dot(density, side.weights) - side.noise, ZERO, HUGE)
