"""The map from a slide's pixels to its stain concentrations and to the reference's colours."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device
from numpy.typing import NDArray

from stainops.errors import SetupError
from stainops.settings import Match
from stainops.stains.density import RGB, Matrix
from stainops.stains.formulas import Pixel, Value
from stainops.stains.gamut import Gamut, foreignness
from stainops.stains.kernel import Kernel, jitter_rgb
from stainops.stains.matches import Matcher
from stainops.stains.matches.p99 import P99, limit_gains
from stainops.stains.matches.reinhard import Reinhard
from stainops.stains.matches.structures import Structures
from stainops.stains.matches.tones import Tones
from stainops.stains.profile import StainProfile

AnyPlanes = Any  # (..., c, y, x): a NumPy array, or a torch tensor on any device
Jitter = NDArray[np.float64]
"""A linear map of the two concentrations at the reference's strengths: (2, 2), or (n, 2, 2) for n images."""

MATCHERS: dict[Match, type[Matcher]] = {
    "tones": Tones,
    "structures": Structures,
    "p99": P99,
    "reinhard": Reinhard,
}
WHITE = np.full(3, 255.0)


class Recolouring:
    """The part of a `ColourMap` that normalises RGB. It needs only a matcher and the slide's background."""

    def __init__(self, matcher: Matcher, white: Matrix, padded: bool) -> None:
        self._matcher, self._white, self._kernel = matcher, white, Kernel.without_stains(white, padded)
        self.flags = ("gain bounded",) if matcher.is_bounded else ()

    def normalize(self, rgb: RGB) -> RGB:
        """Return (y, x, 3) pixels in the reference's colours."""
        planes = np.empty((3, *rgb.shape[:2]), np.uint8)
        self._kernel.fill(self._matcher, rgb, 0, np.empty((0, *rgb.shape[:2]), np.float16), planes)
        return np.stack(list(planes), axis=-1)

    def normalize_planes(self, raw: AnyPlanes) -> AnyPlanes:
        """Return uint8 planes in the reference's colours. They equal those of `normalize` within 1 level."""
        return _transmit(self._matcher.recolour(self._raw_densities(raw)), WHITE.tolist())

    def _raw_densities(self, raw: AnyPlanes) -> Pixel:
        """Return the optical densities of scanned RGB planes, with any black padding counted as glass."""
        red, green, blue = _densities(raw, self._white)
        if self._kernel.padding < 0:
            return red, green, blue
        scanned = array_namespace(raw).any(raw > self._kernel.padding, axis=-3)
        return red * scanned, green * scanned, blue * scanned


class ColourMap(Recolouring):
    """The per-pixel map from a slide with `profile` to its concentrations and the colours of `reference`.

    The default `match` is the first of "tones", "structures" and "p99" that suits both profiles.

    `fill`, `separate` and `normalize` are compiled, and take (y, x, 3) NumPy pixels. The other methods take
    (..., c, y, x) NumPy arrays or torch tensors, and return the same kind on the same device.
    """

    def __init__(self, profile: StainProfile, reference: StainProfile, match: Match | None = None) -> None:
        if match is not None and match not in MATCHERS:
            raise SetupError(f"the match must be one of {', '.join(MATCHERS)}, not {match!r}")
        self._profile, self._reference = profile, reference
        self.match = match or next(name for name in profile.matches if name in reference.matches)
        super().__init__(MATCHERS[self.match].between(profile, reference), profile.white, profile.padded)
        self._kernel = self._kernel.with_stains(profile)
        self._gain = limit_gains(reference.p99[:2] / profile.p99[:2])
        self.channels: int = profile.matrix.shape[1]
        self.can_paint = can_paint(self.match, has_residual=self.channels == 3)

    def fill(self, rgb: RGB, left: int, concentrations: NDArray[np.float16], normalized: RGB) -> None:
        """Write the concentrations and normalised colours of `rgb` into two existing (c, y, x) arrays.

        Pixels are read from column `left` on, and written to each array's top left corner. An array with no
        channels is skipped.
        """
        self._kernel.fill(self._matcher, rgb, left, concentrations, normalized)

    def separate(self, rgb: RGB) -> NDArray[np.float32]:
        """Return (y, x, channels) float32 concentrations, without the rounding that stored ones get."""
        return self._kernel.separate(rgb, self.channels)

    def paint(self, concentrations: AnyPlanes) -> AnyPlanes:
        """Return normalised RGB planes, computed from stored concentrations. Check `can_paint` first.

        Without a residual channel pigments cannot be recognised, so every pixel is painted as H&E.
        """
        red, green, blue = _multiply(self._profile.matrix, _channels(concentrations))
        recolour = self._matcher.recolour if self.channels == 3 else self._matcher.repaint
        return _transmit(recolour((red, green, blue)), WHITE.tolist())

    def scale(self, concentrations: AnyPlanes) -> AnyPlanes:
        """Return float32 concentrations with the two stains scaled to the reference's strengths."""
        return _remap_stains(np.diag(self._gain), concentrations)

    def jitter_concentrations(self, concentrations: AnyPlanes, jitter: Jitter) -> AnyPlanes:
        """Apply `jitter` to concentrations, keeping the slide's scale and leaving any residual unchanged."""
        return _remap_stains(self._at_slide_strengths(jitter), concentrations)

    def jitter_normalized(self, normalized: AnyPlanes, jitter: Jitter) -> AnyPlanes:
        """Return normalised RGB planes as they would look with their concentrations mapped by `jitter`."""
        return _jitter_planes(normalized, WHITE, self._reference, jitter)

    def jitter_raw(self, raw: AnyPlanes, jitter: Jitter) -> AnyPlanes:
        """Return scanned RGB planes as they would look with their concentrations mapped by `jitter`."""
        return _jitter_planes(raw, self._profile.white, self._profile, self._at_slide_strengths(jitter))

    def _at_slide_strengths(self, jitter: Jitter) -> Jitter:
        """Convert a (2, 2) perturbation of normalised concentrations to one of the slide's own."""
        return jitter * self._gain / self._gain[:, None]


def can_paint(match: Match, has_residual: bool) -> bool:
    """Return whether a dataset that stores concentrations and no RGB paints its RGB from them.

    Two concentrations cannot hold a pigment, so "tones" reads the source instead. The other matches paint it
    as H&E, which their datasets must go on doing.
    """
    return has_residual or match != "tones"


def _jitter_planes(rgb: AnyPlanes, white: Matrix, profile: StainProfile, jitter: Jitter) -> AnyPlanes:
    """Add to RGB planes the change in density that `jitter` causes, except where colours are not H&E."""
    stains, gamut = profile.matrix[:, :2], Gamut.around(profile.structures)
    change = stains @ (jitter - np.eye(2)) @ np.linalg.pinv(stains)
    if isinstance(rgb, np.ndarray) and rgb.ndim == 3:
        return jitter_rgb(rgb, white, gamut, change)
    density = _densities(rgb, white)
    stained = 1 - foreignness(gamut, density)
    return _transmit([added * stained for added in _multiply(change, density)], _channels(rgb))


def _remap_stains(matrix: Matrix, concentrations: AnyPlanes) -> AnyPlanes:
    """Multiply the haematoxylin and eosin planes by a (2, 2) `matrix`, and keep any residual plane."""
    channels = _channels(concentrations)
    return _stack([*_multiply(matrix, channels[:2]), *channels[2:]])


def _channels(planes: AnyPlanes) -> Sequence[Value]:
    """Split (..., c, y, x) planes into c float32 arrays."""
    xp = array_namespace(planes)
    return xp.unstack(xp.astype(planes, xp.float32, copy=False), axis=-3)


def _stack(channels: Sequence[Value]) -> AnyPlanes:
    return array_namespace(*channels).stack(channels, axis=-3)


def _multiply(matrix: NDArray[np.floating], channels: Sequence[Value]) -> list[Value]:
    """Multiply each pixel by `matrix`, which may also be a stack of one matrix for each image.

    The product is written out because BLAS would start threads in each data loader worker.
    """
    weights = np.moveaxis(matrix, (-2, -1), (0, 1))[..., None, None].astype(np.float32)
    rows = array_namespace(*channels).asarray(weights, device=device(channels[0]))
    return [sum(weight * channel for weight, channel in zip(row, channels, strict=True)) for row in rows]


def _densities(rgb: AnyPlanes, white: Matrix) -> Pixel:
    xp = array_namespace(rgb)
    pairs = zip(white.tolist(), _channels(rgb), strict=True)
    return tuple(xp.log10(glass / channel.clip(1, glass)) for glass, channel in pairs)


def _transmit(densities: Sequence[Value], light: Sequence[Value]) -> AnyPlanes:
    """Return the uint8 planes that result when `light` passes through these optical densities."""
    xp = array_namespace(*densities)
    pairs = zip(densities, light, strict=True)
    passed = [xp.exp(-math.log(10) * density) * level for density, level in pairs]
    return xp.astype((_stack(passed) + 0.5).clip(0, 255), xp.uint8)
