"""The `structures` match: nuclei get the colour of the reference's nuclei, and stroma that of its stroma.

A slide's "structures" are the typical optical densities of its nuclei and of its stroma. `measure_tissue`
finds them while the slide is fitted, and `Structures` maps pixels by them. Colours that are not H&E are kept.
Datasets keep their match, so the pixels that this one gives must never change. `tones` builds on it.

In the plane of the two stains, a pixel has a strength, along the direction midway between nuclei and stroma,
and a hue, across that direction. Hue is shifted but hardly stretched, so that colour noise is not amplified.
"""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from scipy import ndimage

from stainops.stains.density import Floats, Mask, Matrix, Sample
from stainops.stains.formulas import ONE, ZERO, Pixel, Triple, Value, clip, dot, ease, formula, mix, triple
from stainops.stains.gamut import Gamut, excess, foreignness
from stainops.stains.matches.p99 import limit_gains
from stainops.stains.profile import StainProfile
from stainops.stains.vectors import angle, unit, with_residual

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

# Constants of the measurement.
MAX_PIXELS = 50_000
MIN_NUCLEAR_SHARE = 0.04  # With a smaller share of the tissue, a few mitoses could represent all nuclei.
NUCLEAR_THRESHOLD = 0.61  # the fraction of the way from the other tissue's red density to the nuclei's
# Pink begins at this multiple of the nuclei's green-to-red density ratio, which excludes the edges of nuclei.
PAST_NUCLEI = 1.2
PINKEST_SHARE = 0.06  # the share of the pink tissue that is taken as stroma
BLOOD_MARGIN = 0.06  # Blood exceeds the pink tissue's lower quartile of blue-to-green density by this much.
# These blurs are in pixels. JPEG keeps colour at half the resolution of brightness, so only smoothed hues
# agree between a coarse scan and a fine one that was averaged.
HUE_SIGMA, RED_SIGMA = 1, 0.5
FRINGE = 5  # the side in pixels of the square that is left out around a foreign pixel
MAX_OFF_PLANE = 0.05  # the distance from the stain plane, as a share of a pixel's total density
MIN_DEGREES = 4  # Nuclei and stroma must differ by this angle. Real slides have 7 to 25 degrees.
USUAL_STRUCTURES = np.array([[0.22, 0.05], [0.34, 0.21], [0.18, 0.11]])  # of a balanced slide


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


def measure_tissue(sample: Sample) -> tuple[Matrix, Matrix] | None:
    """Return the (3, 2) typical optical densities of a sample's nuclei and stroma, and its (3, 6) tones.

    Return None if the two have the same hue, as when no nuclei are visible. Pigments are excluded in two
    passes: first by fixed limits, and then by the colours that the first pass found.
    """
    indices = np.flatnonzero(sample.tissue)
    indices = indices[:: len(indices) // MAX_PIXELS + 1]
    red = _smooth(sample.density[..., 0], RED_SIGMA).ravel()[indices]
    totals = sample.density.reshape(-1, 3)[indices].sum(axis=1)
    colours = _smooth(sample.rgb.astype(np.float32), HUE_SIGMA)
    blurred = np.maximum(np.log10(sample.white.astype(np.float32) / np.maximum(colours, 1)), 1e-3)
    densities = blurred.reshape(-1, 3)[indices]

    def measure_within(gamut: Gamut) -> tuple[Matrix, Mask, Mask]:
        # The fringe of a pigment is as dark as nuclei, but is still inside the gamut.
        foreign = foreignness(gamut, tuple(np.moveaxis(blurred, -1, 0)))
        stained = _mask_or_all(ndimage.maximum_filter(foreign, FRINGE, axes=(1, 2)).ravel()[indices] < 0.5)
        threshold = _nuclear_threshold(red[stained])
        nuclear, other = stained & (red >= threshold), stained & (red <= threshold)
        nuclei = _bluer_hue(densities[nuclear]) * max(np.median(totals[nuclear]), 0.01)
        return np.column_stack([nuclei, _stroma_density(densities[other], nuclei)]), other, nuclear

    structures, *classes = measure_within(Gamut.around(measure_within(Gamut.around(None))[0]))
    if angle(*structures.T) < MIN_DEGREES:
        return None
    return structures, np.hstack([_thirds(densities[pixels], totals[pixels]) for pixels in classes])


def assumed_structures(densities: Floats, matrix: Matrix) -> Matrix:
    """Return typical (3, 2) densities of nuclei and stroma, scaled to the strength of (n, 3) `densities`.

    This is the fallback when the two cannot be told apart. Matching with it leaves the hue nearly unchanged.
    """
    usual = np.maximum(matrix @ np.linalg.pinv(matrix) @ USUAL_STRUCTURES, 1e-3)
    amounts = np.linalg.lstsq(usual, densities.T)[0].sum(axis=0)
    return usual * max(np.quantile(amounts, 0.75), 0.05)


def stained_pixels(densities: Floats, structures: Matrix | None) -> Mask:
    """Return a mask of the (n, 3) densities that haematoxylin and eosin could have produced."""
    return _mask_or_all(foreignness(Gamut.around(structures), tuple(densities.T)) < 0.5)


def reliable_sample(sample: Sample, structures: Matrix) -> Sample:
    """Restrict a sample's tissue mask to the pixels that are reliable for fitting stain vectors.

    Pixels are dropped if they are not H&E, are nearly black, or were moved off the stain plane by JPEG.
    """
    densities, tissue = sample.density[sample.tissue], sample.tissue.copy()
    distances = abs(densities @ with_residual(structures)[:, 2])
    near_plane = distances < MAX_OFF_PLANE * densities.sum(axis=1) + 0.01
    reliable = _mask_or_all(densities.max(axis=1) < MAX_DENSITY)
    tissue[sample.tissue] = _mask_or_all(stained_pixels(densities, structures) & near_plane & reliable)
    return replace(sample, tissue=tissue)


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
        structures = stains @ np.linalg.pinv(stains) @ structures
        along = unit(unit(structures).sum(axis=1))
        across = unit(np.cross(along, np.cross(stains[:, 0], stains[:, 1])))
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


def _mask_or_all(mask: Mask) -> Mask:
    """Return `mask`, or select everything if it keeps too few pixels to have told anything apart."""
    return mask if mask.mean() > 0.1 else np.ones_like(mask)


def _smooth(crops: Floats, sigma: float) -> Floats:
    return ndimage.gaussian_filter(crops, sigma, axes=(1, 2), truncate=2.5)


def _nuclear_threshold(red: Floats) -> float:
    """Return the red density above which a pixel counts as nuclear. Eosin hardly absorbs red.

    The threshold is iterated until it lies at a fixed fraction between the medians of the two classes.
    """
    red, count = np.sort(red), len(red)
    split, highest = int(0.8 * count), int((1 - MIN_NUCLEAR_SHARE) * (count - 1))
    for _ in range(30):
        threshold = (1 - NUCLEAR_THRESHOLD) * red[split // 2] + NUCLEAR_THRESHOLD * red[(split + count) // 2]
        split = min(int(np.searchsorted(red, threshold)), highest)
    return red[split]


def _bluer_hue(nuclei: Floats) -> Floats:
    """Return the median hue of the bluer half of the nuclei, since small ones blend with nearby tissue."""
    blueness = (nuclei[:, 0] - nuclei[:, 2]) / nuclei.sum(axis=1)
    return _median_hue(nuclei[blueness >= np.median(blueness)])


def _stroma_density(densities: Floats, nuclei: Floats) -> Floats:
    """Return the (3,) typical density of stroma: the pixels, other than blood, that are pinkest.

    An average over all non-nuclear tissue would depend on which kinds of tissue were sampled.
    """
    red, green, blue = densities.T
    pink = red / green <= np.median(red / green)
    bloodless = pink & (blue / green <= np.quantile((blue / green)[pink], 0.25) + BLOOD_MARGIN)
    pinkness = (green - PAST_NUCLEI * red * nuclei[1] / nuclei[0])[bloodless]
    stroma = densities[bloodless][pinkness >= np.quantile(pinkness, 1 - PINKEST_SHARE)]
    return _median_hue(stroma) * np.median(stroma.sum(axis=1))


def _thirds(densities: Floats, totals: Floats) -> Matrix:
    """Return the typical densities of the palest, middle and darkest third of some pixels, as (3, 3)."""
    order = np.argsort(totals).repeat(3 if len(totals) < 3 else 1)
    thirds = np.array_split(order, 3)
    return np.column_stack([_median_hue(densities[i]) * np.median(totals[i]).clip(0.01) for i in thirds])


def _median_hue(densities: Floats) -> Floats:
    """Return the median shares of R, G and B in (n, 3) densities, scaled to sum to 1."""
    shares = np.median(densities / densities.sum(axis=1, keepdims=True), axis=0)
    return shares / shares.sum()
