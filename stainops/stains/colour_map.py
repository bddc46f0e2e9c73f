"""The map from a slide's pixels to its concentrations and to the reference's colours."""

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
from stainops.stains.kernel import Kernel, jittered_rgb
from stainops.stains.matches import Matcher
from stainops.stains.matches.p99 import P99, bounded
from stainops.stains.matches.reinhard import Reinhard
from stainops.stains.matches.structures import Structures
from stainops.stains.profile import StainProfile

__all__ = ["ColourMap", "Match"]

AnyPlanes = Any  # (..., c, y, x): a NumPy array, or a torch tensor on any device
Jitter = NDArray[np.float64]
"""(2, 2), or (n, 2, 2) for n images: a linear map of haematoxylin and eosin, at the reference's strengths."""

MATCHERS: dict[Match, type[Matcher]] = {"structures": Structures, "p99": P99, "reinhard": Reinhard}
WHITE = np.full(3, 255.0)


class ColourMap:
    """Takes a slide with `profile` to the look of `reference`. Every output is a function of one pixel.

    With no `match`, it is structures, unless a profile holds only P99.

    `fill`, `separate` and `normalize` are compiled, and take (y, x, 3) NumPy pixels. The other methods take
    and give `AnyPlanes`, in the library and on the device of their input.
    """

    def __init__(self, profile: StainProfile, reference: StainProfile, match: Match | None = None) -> None:
        if match is not None and match not in MATCHERS:
            raise SetupError(f"the match must be one of {', '.join(MATCHERS)}, not {match!r}")
        self._profile, self._reference = profile, reference
        self.match = match or (
            "p99" if profile.structures is None or reference.structures is None else "structures"
        )
        self._matcher = MATCHERS[self.match].between(profile, reference)
        self._kernel = Kernel.of(profile)
        self._gain = bounded(reference.p99[:2] / profile.p99[:2])
        self.channels: int = profile.matrix.shape[1]
        self.flags = ("gain bounded",) if self._matcher.is_bounded else ()

    def fill(self, rgb: RGB, left: int, concentrations: NDArray[np.float16], normalized: RGB) -> None:
        """Map `rgb`, from column `left` on, into the top left corners of two (c, y, x) arrays.

        An array with no channels is skipped.
        """
        self._kernel.fill(self._matcher, rgb, left, concentrations, normalized)

    def separate(self, rgb: RGB) -> NDArray[np.float32]:
        """(y, x, channels) concentrations, unrounded."""
        return self._kernel.separate(rgb, self.channels)

    def normalize(self, rgb: RGB) -> RGB:
        """(y, x, 3) pixels in the reference's colours."""
        planes = np.empty((3, *rgb.shape[:2]), np.uint8)
        self.fill(rgb, 0, np.empty((0, *rgb.shape[:2]), np.float16), planes)
        return np.stack(list(planes), axis=-1)

    def normalize_planes(self, raw: AnyPlanes) -> AnyPlanes:
        """`normalize`, for uint8 planes, to within a level."""
        return _seen_through(self._matcher.recolour(self._densities(raw)), WHITE.tolist())

    def paint(self, concentrations: AnyPlanes) -> AnyPlanes:
        """Normalised RGB from stored concentrations. Without a residual, all of it is taken for H&E."""
        red, green, blue = _mixed(self._profile.matrix, _channels(concentrations))
        recolour = self._matcher.recolour if self.channels == 3 else self._matcher.repaint
        return _seen_through(recolour((red, green, blue)), WHITE.tolist())

    def scale(self, concentrations: AnyPlanes) -> AnyPlanes:
        """Float32 concentrations, with the two stains at the reference's strengths."""
        return _remapped(np.diag(self._gain), concentrations)

    def jitter_concentrations(self, concentrations: AnyPlanes, jitter: Jitter) -> AnyPlanes:
        """Float32 concentrations, still at the slide's own strengths. A residual is left alone."""
        return _remapped(self._at_own_strengths(jitter), concentrations)

    def jitter_normalized(self, normalized: AnyPlanes, jitter: Jitter) -> AnyPlanes:
        """Normalised RGB, had its stains been `jitter` times what they are."""
        return _jittered(normalized, WHITE, self._reference, jitter)

    def jitter_raw(self, raw: AnyPlanes, jitter: Jitter) -> AnyPlanes:
        """RGB as scanned, had its stains been `jitter` times what they are."""
        return _jittered(raw, self._profile.white, self._profile, self._at_own_strengths(jitter))

    def _at_own_strengths(self, jitter: Jitter) -> Jitter:
        return jitter * self._gain / self._gain[:, None]

    def _densities(self, raw: AnyPlanes) -> Pixel:
        red, green, blue = _densities(raw, self._profile.white)
        if not self._profile.padded:
            return red, green, blue
        scanned = array_namespace(raw).any(raw > self._kernel.padding, axis=-3)
        return red * scanned, green * scanned, blue * scanned


def _jittered(rgb: AnyPlanes, white: Matrix, profile: StainProfile, jitter: Jitter) -> AnyPlanes:
    """Only the change is painted on, and only on what the two stains can have coloured."""
    stains, gamut = profile.matrix[:, :2], Gamut.around(profile.structures)
    change = stains @ (jitter - np.eye(2)) @ np.linalg.pinv(stains)
    if isinstance(rgb, np.ndarray) and rgb.ndim == 3:
        return jittered_rgb(rgb, white, gamut, change)
    density = _densities(rgb, white)
    stained = 1 - foreignness(gamut, density)
    return _seen_through([added * stained for added in _mixed(change, density)], _channels(rgb))


def _remapped(matrix: Matrix, concentrations: AnyPlanes) -> AnyPlanes:
    channels = _channels(concentrations)
    return _stacked([*_mixed(matrix, channels[:2]), *channels[2:]])


def _channels(planes: AnyPlanes) -> Sequence[Value]:
    xp = array_namespace(planes)
    return xp.unstack(xp.astype(planes, xp.float32, copy=False), axis=-3)


def _stacked(channels: Sequence[Value]) -> AnyPlanes:
    return array_namespace(*channels).stack(channels, axis=-3)


def _mixed(matrix: NDArray[np.floating], channels: Sequence[Value]) -> list[Value]:
    """`matrix`, or one for each image, times each pixel. BLAS would start threads in each loader worker."""
    weights = np.moveaxis(matrix, (-2, -1), (0, 1))[..., None, None].astype(np.float32)
    rows = array_namespace(*channels).asarray(weights, device=device(channels[0]))
    return [sum(weight * channel for weight, channel in zip(row, channels, strict=True)) for row in rows]


def _densities(rgb: AnyPlanes, white: Matrix) -> Pixel:
    xp = array_namespace(rgb)
    pairs = zip(white.tolist(), _channels(rgb), strict=True)
    return tuple(xp.log10(glass / channel.clip(1, glass)) for glass, channel in pairs)


def _seen_through(densities: Sequence[Value], light: Sequence[Value]) -> AnyPlanes:
    xp = array_namespace(*densities)
    passed = [xp.exp(-math.log(10) * over) * under for over, under in zip(densities, light, strict=True)]
    return xp.astype((_stacked(passed) + 0.5).clip(0, 255), xp.uint8)
