"""The map from a slide's pixels to its concentrations and to the reference's colours."""

import math
from typing import Any, Literal

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

from stainops.stains import kernel
from stainops.stains.density import RGB, density_table
from stainops.stains.profile import StainProfile
from stainops.stains.sample import Matrix
from stainops.stains.vectors import with_residual

Match = Literal["structures", "p99", "reinhard"]
Planes = Any  # (..., c, y, x): a NumPy array, or a torch tensor on any device
Jitter = NDArray[np.float64]  # (2, 2): a linear map of haematoxylin and eosin, at the reference's strengths

MAX_GAIN = 5  # beyond it, a stain that is all but absent would be painted in from noise


class ColourMap:
    """Takes a slide with `profile` to the look of `reference`. Every output is a function of one pixel.

    `fill`, `separate` and `normalize` are compiled, and take (y, x, 3) NumPy pixels. The other methods take
    and give `Planes`, in the library and on the device of their input.
    """

    def __init__(self, profile: StainProfile, reference: StainProfile, match: Match | None = None) -> None:
        ratio = reference.p99[:2] / profile.p99[:2]
        self.channels: int = profile.matrix.shape[1]
        self.is_bounded = bool(np.abs(np.log(ratio)).max() > np.log(MAX_GAIN))
        self._profile, self._reference = profile, reference
        self._gain = np.clip(ratio, 1 / MAX_GAIN, MAX_GAIN)
        self._unmix = np.linalg.inv(with_residual(profile.matrix))
        self._remix = reference.matrix[:, :2] * self._gain
        self._floor = 0 if profile.method == "scan" else -1e30
        self._kernel = kernel.Kernel(
            density_table(profile.white).astype(np.float32),
            np.ascontiguousarray(self._unmix, np.float32),
            np.ascontiguousarray(-math.log2(10) * np.pad(self._remix, ((0, 0), (0, 1))), np.float32),
            np.float32(self._floor),
        )

    def fill(self, rgb: RGB, left: int, concentrations: NDArray[np.float16], normalized: RGB) -> None:
        """Map `rgb`, from column `left` on, into the top left corners of two (c, y, x) arrays.

        An array with no channels is skipped.
        """
        self._kernel.fill(rgb, left, concentrations, normalized)

    def separate(self, rgb: RGB) -> NDArray[np.float32]:
        """(y, x, channels) concentrations, unrounded."""
        return self._kernel.separate(rgb, self.channels)

    def normalize(self, rgb: RGB) -> RGB:
        """(y, x, 3) pixels in the reference's colours."""
        planes = np.empty((3, *rgb.shape[:2]), np.uint8)
        self.fill(rgb, 0, np.empty((0, *rgb.shape[:2]), np.float16), planes)
        return np.stack(list(planes), axis=-1)

    def separate_planes(self, raw: Planes) -> Planes:
        """`separate`, for uint8 planes."""
        stains = _mixed(self._unmix[: self.channels], _densities(raw, self._profile.white))
        return _stacked([*(stain.clip(self._floor) for stain in stains[:2]), *stains[2:]])

    def normalize_planes(self, raw: Planes) -> Planes:
        """`normalize`, for uint8 planes, to within a level."""
        return self.paint(self.separate_planes(raw))

    def paint(self, concentrations: Planes) -> Planes:
        """Normalised RGB from stored concentrations. Two of them cannot tell what is not H&E."""
        return _seen_through(_mixed(self._remix, _channels(concentrations)[:2]), [255] * 3)

    def scale(self, concentrations: Planes) -> Planes:
        """Float32 concentrations, with the two stains at the reference's strengths."""
        return _remapped(np.diag(self._gain), concentrations)

    def jitter_concentrations(self, concentrations: Planes, jitter: Jitter) -> Planes:
        """Float32 concentrations, still at the slide's own strengths. A residual is left alone."""
        return _remapped(self._at_own_strengths(jitter), concentrations)

    def jitter_normalized(self, normalized: Planes, jitter: Jitter) -> Planes:
        """Normalised RGB, had its stains been `jitter` times what they are."""
        return _restained(normalized, np.full(3, 255), self._reference.matrix[:, :2], jitter)

    def jitter_raw(self, raw: Planes, jitter: Jitter) -> Planes:
        """RGB as scanned, had its stains been `jitter` times what they are."""
        profile = self._profile
        return _restained(raw, profile.white, profile.matrix[:, :2], self._at_own_strengths(jitter))

    def _at_own_strengths(self, jitter: Jitter) -> Jitter:
        return jitter * self._gain / self._gain[:, None]


def _restained(rgb: Planes, white: Matrix, stains: Matrix, jitter: Jitter) -> Planes:
    """Only the change is painted on, so what the two stains do not explain stays."""
    change = stains @ (jitter - np.eye(2)) @ np.linalg.pinv(stains)
    return _seen_through(_mixed(change, _densities(rgb, white)), _channels(rgb))


def _remapped(matrix: Matrix, concentrations: Planes) -> Planes:
    channels = _channels(concentrations)
    return _stacked([*_mixed(matrix, channels[:2]), *channels[2:]])


def _channels(planes: Planes) -> list[Any]:
    xp = array_namespace(planes)
    return list(xp.unstack(xp.astype(planes, xp.float32, copy=False), axis=-3))


def _stacked(channels: list[Any]) -> Planes:
    return array_namespace(*channels).stack(channels, axis=-3)


def _mixed(matrix: Matrix, channels: list[Any]) -> list[Any]:
    """`matrix` times each pixel. BLAS would start threads in every DataLoader worker."""
    return [sum(a * channel for a, channel in zip(row, channels, strict=True)) for row in matrix.tolist()]


def _densities(rgb: Planes, white: Matrix) -> list[Any]:
    xp = array_namespace(rgb)
    pairs = zip(white.tolist(), _channels(rgb), strict=True)
    return [xp.log10(glass / channel.clip(1)).clip(0) for glass, channel in pairs]


def _seen_through(densities: list[Any], light: list[Any]) -> Planes:
    xp = array_namespace(*densities)
    passed = [under * xp.exp(-math.log(10) * over) for over, under in zip(densities, light, strict=True)]
    return xp.astype((_stacked(passed) + 0.5).clip(0, 255), xp.uint8)
