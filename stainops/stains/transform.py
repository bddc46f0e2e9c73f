"""The map from a slide's pixels to concentrations and to the reference's colours, as a few small matrices."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stainops.stains.profile import StainProfile
from stainops.stains.vectors import with_residual

MAX_GAIN = 5  # beyond it, a stain that is all but absent would be painted in from noise


@dataclass(frozen=True)
class Transform:
    """With y a pixel's optical density against `white`:

    c = unmix y, the concentrations of haematoxylin, eosin and the residual; the first two are then
    floored at 0 if `non_negative`. The first `channels` of c are stored, and the normalised pixel is
    255 * 10^-(remix c).
    """

    white: NDArray[np.float64]  # (3,)
    unmix: NDArray[np.float64]  # (3, 3)
    remix: NDArray[np.float64]  # (3, 3)
    gain: NDArray[np.float64]  # (3,) scales c to the reference's strengths; already part of `remix`
    channels: int
    non_negative: bool


def between(profile: StainProfile, reference: StainProfile) -> Transform:
    """The transform that takes a slide with `profile` to the look of `reference`."""
    gain = np.append(np.clip(reference.p99[:2] / profile.p99[:2], 1 / MAX_GAIN, MAX_GAIN), 0)
    return Transform(
        white=profile.white,
        unmix=np.linalg.inv(with_residual(profile.matrix)).astype(np.float64),
        remix=with_residual(reference.matrix) * gain,
        gain=gain,
        channels=profile.matrix.shape[1],
        non_negative=profile.method == "scan",
    )


def is_bounded(profile: StainProfile, reference: StainProfile) -> bool:
    """Whether the limit on gain keeps a stain from reaching the reference's strength."""
    return bool(np.abs(np.log(reference.p99[:2] / profile.p99[:2])).max() > np.log(MAX_GAIN))
