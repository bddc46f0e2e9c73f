"""The `structures` match: nuclei get the colour of the reference's nuclei, and stroma that of its stroma.

A slide's "structures" are the typical optical densities of its nuclei and of its stroma. The fit finds them
with `stains.measurement`, and `Structures` maps pixels by them. Colours that are not H&E are kept.
Datasets keep their match, so the pixels that this one gives must never change. `tones` builds on it.

In the plane of the two stains, a pixel has a strength, along the direction midway between nuclei and stroma,
and a hue, across that direction. Hue is shifted but hardly stretched, so that colour noise is not amplified.
"""

from typing import NamedTuple, Self

import numpy as np

from stainops.stains.density import Floats, Matrix
from stainops.stains.formulas import ONE, ZERO, Pixel, Triple, Value, clip, dot, ease, formula, mix, triple
from stainops.stains.gamut import Gamut, excess
from stainops.stains.matches.p99 import limit_gains
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import cross, unit

MAX_DENSITY = np.float32(1.2)  # A denser channel has under 16 levels left, and so is mostly noise.

# Constants of the match.
MAX_HUE_GAIN = 1.15
NUCLEAR_WEIGHT = 0.8  # If both hues cannot be matched, the nuclei's hue has this weight.
STROMAL_WEIGHT = 0.5  # Stroma differs between tissues, so the rest of its gain is taken from the nuclei's.
# An output hue can pass the reference's stroma and nuclei by these fractions of the distance between them.
BEYOND_STROMA, BEYOND_NUCLEI = 0.9, 0.1
FAINT_STRENGTH = np.float32(0.01)  # At this strength, half of a pixel's hue is noise.
# A pixel regains its original strength at these rates as it leaves the colours of H&E, and of this slide.
PIGMENT_RATE, BLOOD_RATE = np.array([0.7, 0.25], np.float32)


class Structures(NamedTuple):
    """A `Matcher` that gives a slide's nuclei and stroma the hue and strength of the reference's."""

    along: Triple  # the slide's axis of strength
    across: Triple  # the slide's axis of hue
    nuclear_by_hue: np.float32  # a slope that takes stroma to -1/2 and nuclei to 1/2
    gains: tuple[np.float32, np.float32]  # of nuclei and stroma
    place_by_hue: tuple[np.float32, np.float32]  # the slope and offset from hue to a place from -1 to 1
    middle: Triple  # the output's colour at place 0
    reach: Triple  # the change in the output's colour from place 0 to place 1
    gamut: Gamut
    is_bounded: bool

    @classmethod
    def between(cls, profile: StainProfile, reference: StainProfile) -> Self:
        slide, target = (
            Frame.in_plane(each.matrix[:, :2], each.required("structures")) for each in (profile, reference)
        )
        gains = slide.gains_to(target)
        stretch = min(target.hue / slide.hue, MAX_HUE_GAIN)
        shift = (2 * NUCLEAR_WEIGHT - 1) * (target.hue - stretch * slide.hue)
        middle, reach = target.hue_range
        return cls(
            triple(slide.along),
            triple(slide.across),
            np.float32(0.5 / slide.hue),
            (np.float32(limit_gains(gains)[0]), np.float32(limit_gains(gains)[1])),
            (np.float32(stretch / reach), np.float32((shift - middle) / reach)),
            triple(target.along + middle * target.across),
            triple(reach * target.across),
            Gamut.around(profile.structures),
            bool((gains != limit_gains(gains)).any()),
        )

    def recolour(self, density: Pixel) -> Pixel:
        stained, gain, nuclear = _match_hue(self, density)
        beyond_he, beyond_slide = excess(self.gamut, density)
        foreign = ease(beyond_he + beyond_slide)
        # Strength is restored later than hue, or noise at the gamut's edge would look like grains of pigment.
        restored = ease(beyond_he * PIGMENT_RATE + beyond_slide * (ONE - nuclear) * BLOOD_RATE)
        gain = gain + (ONE - gain) * restored
        return mix(stained, gain * (ONE - foreign), density, gain * foreign)

    def repaint(self, density: Pixel) -> Pixel:
        stained, gain, _ = _match_hue(self, density)
        return stained[0] * gain, stained[1] * gain, stained[2] * gain


class Frame(NamedTuple):
    """The axes of strength (`along`) and of hue (`across`) in a profile's stain plane.

    The profile's nuclei have the hue `hue`, and its stroma has -`hue`.
    """

    along: Floats
    across: Floats
    hue: float
    strengths: Floats  # of nuclei and stroma

    @classmethod
    def in_plane(cls, stains: Matrix, structures: Matrix) -> Self:
        """Return the frame of (3, 2) `structures`, in the plane of the (3, 2) `stains`."""
        return cls.around(stains @ np.linalg.pinv(stains) @ structures, stains)

    @classmethod
    def around(cls, structures: Matrix, stains: Matrix) -> Self:
        """Return the frame of (3, 2) `structures` that already lie in the plane of `stains`."""
        along = unit(unit(structures).sum(axis=1))
        across = unit(cross(along, cross(stains[:, 0], stains[:, 1])))
        strengths = along @ structures
        return cls(along, across, max(across @ structures[:, 0] / strengths[0], 0.02), strengths)

    @property
    def hue_range(self) -> tuple[float, float]:
        """The middle and the half-width of the hues that an output in this frame can have."""
        return self.hue * (BEYOND_NUCLEI - BEYOND_STROMA), self.hue * (1 + BEYOND_NUCLEI + BEYOND_STROMA)

    def gains_to(self, target: Self) -> Floats:
        """Return the gains of nuclei and of stroma that lead to the strengths of `target`, unlimited."""
        nuclear, stromal = target.strengths / self.strengths
        return np.array([nuclear, nuclear * (stromal / nuclear) ** STROMAL_WEIGHT])


@formula
def hue_of(density: Pixel, along: Triple, across: Triple) -> Value:
    """Return a pixel's hue in a `Frame` with these axes."""
    red, green, blue = density
    reliable = clip(red, ZERO, MAX_DENSITY), clip(green, ZERO, MAX_DENSITY), clip(blue, ZERO, MAX_DENSITY)
    return dot(reliable, across) / (abs(dot(reliable, along)) + FAINT_STRENGTH)


@formula
def _match_hue(match: Structures, density: Pixel) -> tuple[Pixel, Value, Value]:
    """Return a pixel in the reference's hue, the gain to apply to it, and how nuclear it is from 0 to 1."""
    hue = hue_of(density, match.along, match.across)
    nuclear = clip(hue * match.nuclear_by_hue + np.float32(0.5), ZERO, ONE)
    gain = match.gains[1] + (match.gains[0] - match.gains[1]) * nuclear
    strength = dot(density, match.along)
    place = soft_clip(hue * match.place_by_hue[0] + match.place_by_hue[1])
    return mix(match.middle, strength, match.reach, strength * place), gain, nuclear


@formula
def soft_clip(value: Value) -> Value:
    """Limit a value smoothly to [-1, 1]. It is unchanged within ±0.7, and follows a parabola beyond."""
    value = clip(value, np.float32(-1.3), np.float32(1.3))
    over = value - clip(value, np.float32(-0.7), np.float32(0.7))
    return value - over * abs(over) * np.float32(1 / 1.2)
