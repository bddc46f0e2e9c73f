"""The default match: that of `structures`, refined by a tone curve and by a hue that depends on strength.

A slide's "tones" are the typical optical densities of its pale, middling and dark nuclei, and likewise of its
other tissue. Each class has its own three, so that they hardly depend on how many nuclei there are.

Two curves are fitted, which bring the slide's tones toward the reference's: one of gain, and one of the shift
in hue. Each is a quadratic Bézier curve in a pixel's "depth", which rises from 0 on glass to 1 at black.
"""

from typing import NamedTuple, Self

import numpy as np

from stainops.stains.density import Floats, Matrix
from stainops.stains.formulas import (
    HUGE,
    ONE,
    ZERO,
    Pixel,
    Triple,
    Value,
    clip,
    dot,
    ease,
    formula,
    mix,
    triple,
)
from stainops.stains.gamut import Gamut, excess, inverse_total
from stainops.stains.matches.p99 import limit_gains
from stainops.stains.matches.structures import Frame, hue_of, soft_clip
from stainops.stains.profile import StainProfile

# The weights of the colours that the curves are fitted to: the two structures, and then the six tones.
# The middling tones count for little, because they follow the kind of tissue more than its staining.
GAIN_WEIGHTS = np.array([1, 1.5, 4, 0.3, 0.3, 0.1, 0.1, 3])
HUE_WEIGHTS = np.array([1, 0.6, 0.1, 0.1, 0.1, 0.25, 0.25, 0.25])
GAIN_STIFFNESS, HUE_STIFFNESS = 0.17, 0.08  # the weight of a difference between neighbouring control points
_BENDING = np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]])  # the sum of those differences' squares
HALF_DEPTH = 0.7  # A pixel with this share of the strength of nuclei has a depth of 1/2.
# The gain's control points take these shares of their fitted values, since tone is partly biology.
TONE_SHARES = np.array([0.42, 0.55, 0.18])
MAX_TONE_GAIN = 1.5  # Within this limit and its inverse, a stronger pixel always comes out stronger.

# Dense eosin is as deep as nuclei, and their shift would turn it lilac. So stroma gives back a share of any
# shift that would make it bluer than both the reference's stroma and its own scanned hue, less a margin.
EOSIN_MARGIN = 0.22  # a fraction of the distance in hue between the reference's nuclei and stroma
EOSIN_SHARE = np.float32(0.65)
MAX_EOSIN_SHIFT = 2  # the most that is given back, in such distances of the slide's

# Beyond this density a channel has about 10 levels left. One level of noise would then make a black speck,
# so only a share of any further density counts.
DARK, DARK_SHARE = np.array([1.35, 0.2], np.float32)
# A pixel regains its original strength as it leaves the colours of H&E, at a rate that grows with red's share
# of its density. Blood absorbs little red, so it follows the tissue, and an even clot stays even.
RATE_BY_RED, MAX_RATE = np.array([2.2, 0.7], np.float32)

# The tones of usual tissue, as amounts of its nuclei (first row) and of its stroma.
USUAL_TONES = np.array([[0.11, 0.2, 0.36, 0.75, 0.9, 1.25], [0.28, 0.48, 0.56, 0.17, 0.18, 0.05]])


class Tones(NamedTuple):
    """A `Matcher` that gives a slide's nuclei and other tissue the reference's colours, from pale to dark."""

    along: Triple  # the slide's axis of strength
    across: Triple  # the slide's axis of hue
    nuclear_by_hue: np.float32  # a slope that takes stroma to -1/2 and nuclei to 1/2
    gains: tuple[np.float32, np.float32]  # of nuclei and stroma
    half_depth: np.float32  # the strength, after those gains, at which depth is 1/2
    gain_by_depth: Triple  # the coefficients of a quadratic, from the constant up
    place_by_depth: Triple  # the same, for the offset of a hue's place from -1 to 1
    place_by_hue: np.float32  # the slope from hue to that place
    stromal_place: np.float32  # the bluest offset that stroma aims for
    max_return: np.float32  # the most, as a negative number, by which it returns toward that
    middle: Triple  # the output's colour at place 0
    reach: Triple  # the change in the output's colour from place 0 to place 1
    gamut: Gamut
    is_bounded: bool

    @classmethod
    def between(cls, profile: StainProfile, reference: StainProfile) -> Self:
        return cls.from_colours(profile.required("structures"), profile.required("tones"), reference)

    @classmethod
    def from_colours(cls, structures: Matrix, tones: Matrix, reference: StainProfile) -> Self:
        """Return the matcher for a slide with these structures and tones. It needs no stain vectors."""
        colours = np.hstack([structures, tones])
        wanted = np.hstack([reference.required("structures"), reference.required("tones")])
        slide, target = (Frame.around(each[:, :2], each[:, :2]) for each in (colours, wanted))
        strengths, hues = _coordinates(slide, colours)
        wanted_strengths, wanted_hues = _coordinates(target, wanted)

        gains = limit_gains(asked := slide.gains_to(target))
        strengths = strengths * np.interp(hues, [-slide.hue, slide.hue], gains[::-1])
        half_depth = HALF_DEPTH * target.strengths[0]
        depths = strengths / (strengths + half_depth)
        log_gains = _fit_curve(depths, np.log(wanted_strengths / strengths), GAIN_WEIGHTS, GAIN_STIFFNESS)
        tone = np.exp(TONE_SHARES * log_gains)

        # Stretching the hue would amplify colour noise, so the shift sets nuclei apart instead.
        stretch = min(target.hue / slide.hue, 1)
        shifts = _fit_curve(depths, wanted_hues - stretch * hues, HUE_WEIGHTS, HUE_STIFFNESS)
        scanned = _coordinates(target, colours)[1][1]
        stromal_shift = max(-target.hue, scanned - 2 * EOSIN_MARGIN * target.hue) + stretch * slide.hue
        middle, reach = target.hue_range
        return cls(
            triple(slide.along),
            triple(slide.across),
            np.float32(0.5 / slide.hue),
            (np.float32(gains[0]), np.float32(gains[1])),
            np.float32(half_depth),
            _coefficients(tone.clip(1 / MAX_TONE_GAIN, MAX_TONE_GAIN)),
            _coefficients((shifts - middle) / reach),
            np.float32(stretch / reach),
            np.float32((stromal_shift - middle) / reach),
            np.float32(-2 * MAX_EOSIN_SHIFT * slide.hue / reach),
            triple(target.along + middle * target.across),
            triple(reach * target.across),
            Gamut.around(structures),
            bool((gains != asked).any()),
        )

    def recolour(self, density: Pixel) -> Pixel:
        hue = hue_of(density, self.along, self.across)
        nuclear = clip(hue * self.nuclear_by_hue + np.float32(0.5), ZERO, ONE)
        gain = self.gains[1] + (self.gains[0] - self.gains[1]) * nuclear
        damped = _damp(density[0]), _damp(density[1]), _damp(density[2])
        strength = clip(dot(damped, self.along), ZERO, HUGE)
        depth = strength * gain / (strength * gain + self.half_depth)
        gain = gain * _quadratic(self.gain_by_depth, depth)
        offset = _quadratic(self.place_by_depth, depth)
        returned = clip(self.stromal_place - offset, self.max_return, ZERO) * (ONE - nuclear) * EOSIN_SHARE
        place = soft_clip(hue * self.place_by_hue + offset + returned)

        beyond_he, beyond_slide = excess(self.gamut, damped)
        foreign = ease(beyond_he + beyond_slide)
        restored = ease(beyond_he * clip(damped[0] * inverse_total(damped) * RATE_BY_RED, ZERO, MAX_RATE))
        gain = gain + (ONE - gain) * restored
        stained = mix(self.middle, ONE, self.reach, place)
        return mix(stained, strength * gain * (ONE - foreign), density, gain * foreign)

    def repaint(self, density: Pixel) -> Pixel:
        return self.recolour(density)


def assumed_tones(structures: Matrix) -> Matrix:
    """Return the (3, 6) tones that usual tissue would have, given the (3, 2) densities of its structures."""
    return structures @ USUAL_TONES


def _coordinates(frame: Frame, colours: Matrix) -> tuple[Floats, Floats]:
    """Return the strengths and the hues of (3, n) densities."""
    hues = hue_of(tuple(colours), triple(frame.along), triple(frame.across))
    return np.maximum(frame.along @ colours, 1e-3), hues


def _fit_curve(depths: Floats, values: Floats, weights: Floats, stiffness: float) -> Floats:
    """Return the three control points of a stiff Bézier curve through `values`, by weighted least squares."""
    rows = np.array([(1 - depths) ** 2, 2 * depths * (1 - depths), depths**2]) * weights
    return np.linalg.solve(rows @ rows.T + stiffness**2 * _BENDING, rows @ (values * weights))


def _coefficients(points: Floats) -> Triple:
    """Convert the control points of a quadratic Bézier curve to the coefficients of its polynomial."""
    first, second, third = points
    return triple([first, 2 * (second - first), first - 2 * second + third])


@formula
def _quadratic(coefficients: Triple, value: Value) -> Value:
    return (value * coefficients[2] + coefficients[1]) * value + coefficients[0]


@formula
def _damp(density: Value) -> Value:
    return density - clip(density - DARK, ZERO, HUGE) * (ONE - DARK_SHARE)
