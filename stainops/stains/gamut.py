"""The gamut of a slide: the colours that its two stains can produce. A pixel outside it is "foreign".

Both dyes absorb green most. Carbon, melanin, bile, saffron and most inks do not, so fixed limits detect them.
Blood has the colour of some laboratories' eosin, so it is detected as being yellower than this slide's
stains.
"""

from typing import NamedTuple, Self

import numpy as np

from stainops.stains.density import Floats, Matrix
from stainops.stains.formulas import HUGE, ONE, ZERO, Pixel, Triple, Value, clip, dot, ease, formula, triple
from stainops.stains.vectors import cross, unit

# Each measure is a weighted sum of a pixel's R, G and B densities, divided by their total. The pixel starts
# to count as foreign at the first of the measure's limits, and is fully foreign at the second.
GREENNESS = np.array([0.25, 1, -0.25])  # Haematoxylin absorbs less green than eosin, and more red.
GREEN_LIMITS = np.array([0.41, 0.355])  # Black has a greenness of 1/3.
BLUENESS, BLUE_LIMITS = np.array([1, 0, -1]), np.array([0.28, 0.4])
PLANE_LIMITS = np.array([0.01, 0.07])  # of the distance from the slide's stain plane, on its yellow side
# A limit must be exceeded by this much optical density, because the hue of a faint pixel is mostly noise.
NOISE, PLANE_NOISE = 0.008, 0.025


class _Boundary(NamedTuple):
    """One boundary of a gamut: a linear measure of colour, scaled to run from 0 to 1 between its limits."""

    weights: Triple
    noise: np.float32

    @classmethod
    def from_limits(cls, measure: Floats, limits: Floats, noise: float) -> Self:
        width = limits[1] - limits[0]
        return cls(triple((measure - limits[0]) / width), np.float32(noise / abs(width)))


class Gamut(NamedTuple):
    """The three boundaries of H&E colours: too little green absorbed, too blue, and off the stain plane."""

    green: _Boundary
    blue: _Boundary
    plane: _Boundary

    @classmethod
    def around(cls, structures: Matrix | None) -> Self:
        """Return the gamut of a slide whose nuclei and stroma have the (3, 2) densities `structures`.

        If `structures` is None, return the gamut of H&E in general.
        """
        green, blue, yellowness = GREEN_LIMITS, BLUE_LIMITS, np.zeros(3)
        if structures is not None:
            hues = structures / structures.sum(axis=0)
            # A slide's own nuclei are never foreign, however grey or blue they are.
            green = np.minimum(green, (GREENNESS @ hues).min() - np.array([0.015, 0.035]))
            blue = blue + max((BLUENESS @ hues).max() + 0.1 - blue[0], 0)
            normal = unit(cross(hues[:, 0], hues[:, 1]))
            yellowness = normal * np.sign(normal[2] - normal[1])
        return cls(
            _Boundary.from_limits(GREENNESS, green, NOISE),
            _Boundary.from_limits(BLUENESS, blue, NOISE),
            _Boundary.from_limits(yellowness, PLANE_LIMITS, PLANE_NOISE),
        )


@formula
def inverse_total(density: Pixel) -> Value:
    """Return the factor that turns a pixel's densities into shares of their total."""
    return ONE / clip(density[0] + density[1] + density[2], np.float32(0.01), HUGE)


@formula
def excess(gamut: Gamut, density: Pixel) -> tuple[Value, Value]:
    """Return how far a pixel lies outside the colours of H&E in general, and outside this slide's stains.

    Each distance is 0 inside the gamut, and 1 or more for a pixel that is clearly foreign.
    """
    scale = inverse_total(density)
    beyond_he = _distance_beyond(gamut.green, density) + _distance_beyond(gamut.blue, density)
    return beyond_he * scale, _distance_beyond(gamut.plane, density) * scale


@formula
def foreignness(gamut: Gamut, density: Pixel) -> Value:
    """Return 0 for a mixture of the two stains, rising smoothly to 1 for a pixel outside the gamut."""
    beyond_he, beyond_slide = excess(gamut, density)
    return ease(beyond_he + beyond_slide)


@formula
def _distance_beyond(boundary: _Boundary, density: Pixel) -> Value:
    return clip(dot(density, boundary.weights) - boundary.noise, ZERO, HUGE)
