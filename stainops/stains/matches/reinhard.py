"""The Reinhard match: each CIELAB channel gets the reference's mean and standard deviation.

Reinhard et al., IEEE CG&A 21 (2001).
"""

from typing import NamedTuple, Self

import numpy as np
from skimage.color.colorconv import xyz_from_rgb

from stainops.stains.formulas import (
    HUGE,
    ONE,
    Pixel,
    Triple,
    Value,
    clip,
    dot,
    ease,
    formula,
    log10,
    mix,
    triple,
)
from stainops.stains.matches.p99 import limit_gains
from stainops.stains.profile import StainProfile

GLASS_DENSITY = np.float32(0.12)  # The match fades out below this total density, so glass stays white.

_XYZ = xyz_from_rgb / xyz_from_rgb.sum(axis=1, keepdims=True)
_TO_XYZ, _TO_RGB = tuple(map(triple, _XYZ)), tuple(map(triple, np.linalg.inv(_XYZ)))
_TO_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])  # from the cube roots of X, Y and Z
_LAB_ORIGIN = np.array([-16, 0, 0])
# The curves of sRGB and of CIELAB are linear below a threshold, the knee.
_SRGB_KNEE, _SRGB_SLOPE, _SRGB_LIFT, _GAMMA = np.array([0.04045, 12.92, 0.055, 2.4], np.float32)
_LAB_KNEE, _LAB_SLOPE, _THIRD = np.array([6 / 29, 841 / 108, 1 / 3], np.float32)


class Reinhard(NamedTuple):
    """A `Matcher` that applies an affine map to the cube roots of X, Y and Z, in which CIELAB is linear."""

    white: Triple
    rows: tuple[Triple, ...]
    offsets: Triple
    is_bounded: bool

    @classmethod
    def between(cls, profile: StainProfile, reference: StainProfile) -> Self:
        (mean, sd), (target_mean, target_sd) = profile.required("lab"), reference.required("lab")
        ideal_gains = target_sd / np.maximum(sd, 1e-6)
        gains, from_lab = limit_gains(ideal_gains), np.linalg.inv(_TO_LAB)
        return cls(
            triple(profile.white / 255),
            tuple(map(triple, from_lab * gains @ _TO_LAB)),
            triple(from_lab @ (gains * (_LAB_ORIGIN - mean) + target_mean - _LAB_ORIGIN)),
            bool((gains != ideal_gains).any()),
        )

    def recolour(self, density: Pixel) -> Pixel:
        red, green, blue = density
        light = _light(red, self.white[0]), _light(green, self.white[1]), _light(blue, self.white[2])
        x, y, z = _multiply(_TO_XYZ, light)
        x, y, z = mix(_multiply(self.rows, (_root(x), _root(y), _root(z))), ONE, self.offsets, ONE)
        red, green, blue = _multiply(_TO_RGB, (_cube(x), _cube(y), _cube(z)))
        tissue = ease((density[0] + density[1] + density[2]) / GLASS_DENSITY)
        return mix((_density(red), _density(green), _density(blue)), tissue, density, ONE - tissue)

    def repaint(self, density: Pixel) -> Pixel:
        return self.recolour(density)


@formula
def _multiply(rows: tuple[Triple, ...], pixel: Pixel) -> Pixel:
    return dot(pixel, rows[0]), dot(pixel, rows[1]), dot(pixel, rows[2])


@formula
def _light(density: Value, white: np.float32) -> Value:
    """Convert one channel's optical density to linear sRGB light, given the glass's level from 0 to 1."""
    level = np.float32(10) ** -density * white
    above = clip(level, _SRGB_KNEE, HUGE)
    return ((above + _SRGB_LIFT) / (ONE + _SRGB_LIFT)) ** _GAMMA + (level - above) / _SRGB_SLOPE


@formula
def _density(light: Value) -> Value:
    """Convert linear sRGB light to an optical density relative to pure white."""
    above = clip(light, _SRGB_KNEE / _SRGB_SLOPE, HUGE)
    level = above ** (ONE / _GAMMA) * (ONE + _SRGB_LIFT) - _SRGB_LIFT + (light - above) * _SRGB_SLOPE
    return -log10(clip(level, np.float32(1e-3), ONE))


@formula
def _root(value: Value) -> Value:
    """Apply CIELAB's transfer function, which is a cube root except near zero."""
    above = clip(value, _LAB_KNEE * _LAB_KNEE * _LAB_KNEE, HUGE)
    return above**_THIRD + (value - above) * _LAB_SLOPE


@formula
def _cube(root: Value) -> Value:
    """Invert CIELAB's transfer function."""
    above = clip(root, _LAB_KNEE, HUGE)
    return above * above * above + (root - above) / _LAB_SLOPE
