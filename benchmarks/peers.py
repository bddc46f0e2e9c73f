"""Other libraries' normalisers, in the form that the scorecard takes.

Each library fits the very image that it transforms, but drift needs one image's fit applied to another.
So each source is fitted as the library fits a target, and the library's formula maps between the two fits.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from stainops.stains.density import RGB

Mapping = Callable[[RGB], RGB]
Fitter = Callable[[RGB], Mapping]
"""Learns from one image how to normalise it, or any other."""

TORCHSTAIN_WHITE = 240


def torchstain_macenko(target: RGB) -> Fitter:
    from torchstain.numpy.normalizers import NumpyMacenkoNormalizer

    reference = _fitted(NumpyMacenkoNormalizer(), target)

    def fit(image: RGB) -> Mapping:
        source = _fitted(NumpyMacenkoNormalizer(), image)
        mixing = reference.HERef * (reference.maxCRef / source.maxCRef) @ np.linalg.pinv(source.HERef)
        return lambda rgb: _bytes(
            TORCHSTAIN_WHITE * np.exp(np.log((rgb + 1.0) / TORCHSTAIN_WHITE) @ mixing.T)
        )

    return fit


def torchstain_reinhard(target: RGB) -> Fitter:
    from torchstain.numpy.normalizers import NumpyReinhardNormalizer
    from torchstain.numpy.utils.lab2rgb import lab2rgb
    from torchstain.numpy.utils.rgb2lab import rgb2lab
    from torchstain.numpy.utils.split import lab_merge, lab_split

    reference = _fitted(NumpyReinhardNormalizer(), target)

    def fit(image: RGB) -> Mapping:
        source = _fitted(NumpyReinhardNormalizer(), image)
        gains = reference.target_stds / source.target_stds
        offsets = reference.target_means - gains * source.target_means

        def normalize(rgb: RGB) -> RGB:
            planes = lab_split(rgb2lab(rgb.astype(np.float32) / 255))
            moved = (
                gain * plane + offset for plane, gain, offset in zip(planes, gains, offsets, strict=True)
            )
            return _bytes(255 * lab2rgb(lab_merge(*moved)))

        return normalize

    return fit


def tiatoolbox(method: str, target: RGB) -> Fitter:
    from tiatoolbox.tools.stainnorm import get_normalizer

    reference = _fitted(get_normalizer(method), target)

    def fit(image: RGB) -> Mapping:
        source = _fitted(get_normalizer(method), image)
        gain = reference.maxC_target / source.maxC_target
        mixing = np.linalg.pinv(source.stain_matrix_target) * gain @ reference.stain_matrix_target
        return lambda rgb: _bytes(255 * np.exp(np.log(np.maximum(rgb, 1) / 255) @ mixing))

    return fit


def _fitted(normalizer: Any, image: RGB) -> Any:
    normalizer.fit(image.copy())
    return normalizer


def _bytes(levels: np.ndarray) -> RGB:
    return levels.clip(0, 255).astype(np.uint8)
