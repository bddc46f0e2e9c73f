"""Nuclei are matched to the reference's nuclei, stroma to its stroma, and what is neither keeps its colour.

In the plane of the two stains, a pixel has a strength, along the direction midway between nuclei and stroma,
and a hue, across it. Hue is shifted and hardly stretched, so that colour noise stays as small as it was.
"""

from typing import NamedTuple, Self

import numpy as np

from stainops.stains.density import LEGIBLE, Floats
from stainops.stains.formulas import ONE, ZERO, Pixel, Triple, Value, clip, dot, ease, formula, mix, triple
from stainops.stains.gamut import Gamut, excess
from stainops.stains.matches.p99 import bounded
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import unit

MAX_HUE_GAIN = 1.15
NUCLEAR_WEIGHT = 0.8  # where hues cannot both be met, nuclei count for this much
STROMAL_WEIGHT = 0.5  # stroma differs between tissues, so the rest of its gain is the nuclei's
BEYOND_STROMA, BEYOND_NUCLEI = 0.9, 0.1  # how far a hue can go, in distances between the reference's two
FAINT = np.float32(0.01)  # a strength at which hue is half noise
# How fast a pixel regains its own strength, beyond the colours of any H&E and beyond the slide's.
PIGMENT, BLOOD = np.array([0.7, 0.25], np.float32)


class Frame(NamedTuple):
    """Axes of a profile's plane. Its stroma has the hue -`hue`, and its nuclei `hue`."""

    along: Floats
    across: Floats
    hue: float
    strengths: Floats  # of nuclei and stroma

    @classmethod
    def of(cls, profile: StainProfile) -> Self:
        stains = profile.matrix[:, :2]
        structures = stains @ np.linalg.pinv(stains) @ profile.required("structures")
        along = unit(unit(structures).sum(axis=1))
        across = unit(np.cross(along, np.cross(stains[:, 0], stains[:, 1])))
        strengths = along @ structures
        return cls(along, across, max(across @ structures[:, 0] / strengths[0], 0.02), strengths)


class Structures(NamedTuple):
    along: Triple
    across: Triple
    nuclear_by_hue: np.float32  # a slope that takes stroma to -1/2 and nuclei to 1/2
    gains: tuple[np.float32, np.float32]  # of nuclei and stroma
    place_by_hue: tuple[np.float32, np.float32]  # a slope and offset; the output's hue lies from -1 to 1
    middle: Triple  # the output's colour at 0
    reach: Triple  # and its change from there to 1
    gamut: Gamut
    is_bounded: bool

    @classmethod
    def between(cls, profile: StainProfile, reference: StainProfile) -> Self:
        own, target = Frame.of(profile), Frame.of(reference)
        nuclear, stromal = target.strengths / own.strengths
        gains = np.array([nuclear, nuclear * (stromal / nuclear) ** STROMAL_WEIGHT])
        stretch = min(target.hue / own.hue, MAX_HUE_GAIN)
        shift = (2 * NUCLEAR_WEIGHT - 1) * (target.hue - stretch * own.hue)
        middle = target.hue * (BEYOND_NUCLEI - BEYOND_STROMA)
        reach = target.hue * (1 + BEYOND_NUCLEI + BEYOND_STROMA)
        return cls(
            triple(own.along),
            triple(own.across),
            np.float32(0.5 / own.hue),
            (np.float32(bounded(gains)[0]), np.float32(bounded(gains)[1])),
            (np.float32(stretch / reach), np.float32((shift - middle) / reach)),
            triple(target.along + middle * target.across),
            triple(reach * target.across),
            Gamut.around(profile.structures),
            bool((gains != bounded(gains)).any()),
        )

    def recolour(self, density: Pixel) -> Pixel:
        stained, gain, nuclear = _matched(self, density)
        beyond_any, beyond_own = excess(self.gamut, density)
        foreign = ease(beyond_any + beyond_own)
        # Strength comes back later than hue, or noise at the gamut's edge would show as grains of pigment.
        sure = ease(beyond_any * PIGMENT + beyond_own * (ONE - nuclear) * BLOOD)
        gain = gain + (ONE - gain) * sure
        return mix(stained, gain * (ONE - foreign), density, gain * foreign)

    def repaint(self, density: Pixel) -> Pixel:
        stained, gain, _ = _matched(self, density)
        return stained[0] * gain, stained[1] * gain, stained[2] * gain


@formula
def _matched(match: Structures, density: Pixel) -> tuple[Pixel, Value, Value]:
    """The pixel in the reference's hue, the gain that it is due, and how nuclear it is, from 0 to 1."""
    red, green, blue = density
    legible = clip(red, ZERO, LEGIBLE), clip(green, ZERO, LEGIBLE), clip(blue, ZERO, LEGIBLE)
    hue = dot(legible, match.across) / (abs(dot(legible, match.along)) + FAINT)
    nuclear = clip(hue * match.nuclear_by_hue + np.float32(0.5), ZERO, ONE)
    gain = match.gains[1] + (match.gains[0] - match.gains[1]) * nuclear
    strength = dot(density, match.along)
    place = _levelled(hue * match.place_by_hue[0] + match.place_by_hue[1])
    return mix(match.middle, strength, match.reach, strength * place), gain, nuclear


@formula
def _levelled(value: Value) -> Value:
    """The value itself up to 0.7 either way, and from there a parabola that levels off at 1."""
    value = clip(value, np.float32(-1.3), np.float32(1.3))
    over = value - clip(value, np.float32(-0.7), np.float32(0.7))
    return value - over * abs(over) * np.float32(1 / 1.2)
