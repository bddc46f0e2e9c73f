"""Nuclei are matched to the reference's nuclei, stroma to its stroma, and what is neither keeps its colour.

In the plane of the two stains, a pixel has a strength, along the direction midway between nuclei and stroma,
and a hue, across it. Hue is shifted and hardly stretched, so that colour noise stays as small as it was.

The typical optical densities of a slide's nuclei and of its stroma.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from stainops.stains.density import LEGIBLE, Floats, Mask, Matrix, Sample
from stainops.stains.formulas import ONE, ZERO, Pixel, Triple, Value, clip, dot, ease, formula, mix, triple
from stainops.stains.gamut import Gamut, excess, foreignness
from stainops.stains.matches.p99 import bounded
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import angle, unit, with_residual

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


MAX_PIXELS = 50_000
MIN_NUCLEI = 0.04  # of the tissue, or a few mitoses would stand for all nuclei
NUCLEAR = 0.61  # of the way from the other tissue's red density to the nuclei's
PAST_NUCLEI = 1.2  # times their green over red density, so that the edges of nuclei do not count as pink
PINKEST = 0.06  # of the pink tissue
BLOOD_MARGIN = 0.06  # in blue over green density, beyond the least yellow quarter of the pink tissue
# In pixels. JPEG keeps colour at half the resolution of brightness, so only smoothed hues are the same
# in a coarse scan and in a fine one that was averaged.
HUE_SIGMA, RED_SIGMA = 1, 0.5
FRINGE = 5  # the side of the square that is left out around a foreign pixel
MAX_OFF_PLANE = 0.05  # of a pixel's total density
MIN_DEGREES = 4  # between nuclei and stroma; real slides have 7 to 25
USUAL = np.array([[0.22, 0.05], [0.34, 0.21], [0.18, 0.11]])  # nuclei and stroma of a balanced slide


def measure_structures(sample: Sample) -> Matrix | None:
    """(3, 2), or None if the two have one hue, as where there are no nuclei to be seen.

    Pigments are left out by fixed limits at first, and then by the slide's own colours.
    """
    chosen = np.flatnonzero(sample.tissue)
    chosen = chosen[:: len(chosen) // MAX_PIXELS + 1]
    red = _smoothed(sample.density[..., 0], RED_SIGMA).ravel()[chosen]
    totals = sample.density.reshape(-1, 3)[chosen].sum(axis=1)
    colours = _smoothed(sample.rgb.astype(np.float32), HUE_SIGMA)
    blurred = np.maximum(np.log10(sample.white.astype(np.float32) / np.maximum(colours, 1)), 1e-3)
    densities = blurred.reshape(-1, 3)[chosen]

    def within(gamut: Gamut) -> Matrix:
        # The fringe of a pigment is as dark as nuclei, and not yet out of the gamut.
        foreign = foreignness(gamut, tuple(np.moveaxis(blurred, -1, 0)))
        stained_pixels = _enough(ndimage.maximum_filter(foreign, FRINGE, axes=(1, 2)).ravel()[chosen] < 0.5)
        threshold = _nuclear_threshold(red[stained_pixels])
        nuclear = stained_pixels & (red >= threshold)
        nuclei = _bluer_hue(densities[nuclear]) * max(np.median(totals[nuclear]), 0.01)
        return np.column_stack([nuclei, _stroma(densities[stained_pixels & (red <= threshold)], nuclei)])

    found = within(Gamut.around(within(Gamut.around(None))))
    return found if angle(*found.T) >= MIN_DEGREES else None


def assumed_structures(densities: Floats, matrix: Matrix) -> Matrix:
    """For tissue of (n, 3) densities whose structures cannot be told apart: the usual ones, at its strength.

    Matching these leaves its hue much as it is.
    """
    usual = np.maximum(matrix @ np.linalg.pinv(matrix) @ USUAL, 1e-3)
    amounts = np.linalg.lstsq(usual, densities.T)[0].sum(axis=0)
    return usual * max(np.quantile(amounts, 0.75), 0.05)


def stained_pixels(densities: Floats, structures: Matrix | None) -> Mask:
    """Which of (n, 3) densities the two stains can have given."""
    return _enough(foreignness(Gamut.around(structures), tuple(densities.T)) < 0.5)


def trusted_structures(sample: Sample, structures: Matrix) -> Sample:
    """The pixels to fit stain vectors to: not foreign, not clipped, and not discoloured by JPEG."""
    densities, tissue = sample.density[sample.tissue], sample.tissue.copy()
    near = abs(densities @ with_residual(structures)[:, 2]) < MAX_OFF_PLANE * densities.sum(axis=1) + 0.01
    legible = _enough(densities.max(axis=1) < LEGIBLE)
    tissue[sample.tissue] = _enough(stained_pixels(densities, structures) & near & legible)
    return replace(sample, tissue=tissue)


def _enough(mask: Mask) -> Mask:
    """A test that nearly all tissue fails has told nothing apart."""
    return mask if mask.mean() > 0.1 else np.ones_like(mask)


def _smoothed(patches: Floats, sigma: float) -> Floats:
    return ndimage.gaussian_filter(patches, sigma, axes=(1, 2), truncate=2.5)


def _nuclear_threshold(red: Floats) -> float:
    """Eosin hardly absorbs red. The threshold settles between the medians of the two sides of itself."""
    red, count = np.sort(red), len(red)
    split, highest = int(0.8 * count), int((1 - MIN_NUCLEI) * (count - 1))
    for _ in range(30):
        threshold = (1 - NUCLEAR) * red[split // 2] + NUCLEAR * red[(split + count) // 2]
        split = min(int(np.searchsorted(red, threshold)), highest)
    return red[split]


def _bluer_hue(nuclei: Floats) -> Floats:
    """Of the bluer half, since small nuclei are blended with what lies around them."""
    blueness = (nuclei[:, 0] - nuclei[:, 2]) / nuclei.sum(axis=1)
    return _hue(nuclei[blueness >= np.median(blueness)])


def _stroma(densities: Floats, nuclei: Floats) -> Floats:
    """What has most eosin beyond the nuclei's. The bulk of the tissue would follow what is in view."""
    red, green, blue = densities.T
    pink = red / green <= np.median(red / green)
    bloodless = pink & (blue / green <= np.quantile((blue / green)[pink], 0.25) + BLOOD_MARGIN)
    pinkness = (green - PAST_NUCLEI * red * nuclei[1] / nuclei[0])[bloodless]
    stroma = densities[bloodless][pinkness >= np.quantile(pinkness, 1 - PINKEST)]
    return _hue(stroma) * np.median(stroma.sum(axis=1))


def _hue(densities: Floats) -> Floats:
    shares = np.median(densities / densities.sum(axis=1, keepdims=True), axis=0)
    return shares / shares.sum()
