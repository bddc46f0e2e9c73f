"""From the samples that a codec gives to 8-bit RGB."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from stainops.errors import UnreadableError
from stainops.stains.density import RGB

Samples = NDArray[Any]
"""Unsigned integers, (y, x, sample)."""
Model = Literal["rgb", "ycbcr", "cmyk", "palette"]

ICC_TREATMENT = "embedded, not applied"

_CAMERA_DEPTHS = (8, 10, 12, 14, 16)
_BRIGHT, _BRIGHT_SHARE = 100, 0.1
_BAND_PIXELS = 1 << 19
_NEUTRAL_YCBCR = np.array([0, 128, 128], np.float32)
_FROM_YCBCR = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


@dataclass(frozen=True, eq=False)
class ColourSpace:
    """What an image's samples mean."""

    model: Model = "rgb"
    bits: int = 8
    """Those in use, which may be fewer than are stored."""
    alpha: Literal["straight", "premultiplied"] | None = None
    palette: NDArray[np.uint8] | None = None

    def describes(self, samples: Samples) -> bool:
        least = {"palette": 1, "cmyk": 4}.get(self.model, 3)
        is_deep_enough = self.model == "palette" or samples.itemsize * 8 >= self.bits
        return samples.shape[2] >= least and samples.dtype.kind == "u" and is_deep_enough

    def to_rgb(self, samples: Samples) -> RGB:
        if self.model == "rgb" and samples.dtype == np.uint8 and samples.shape[2] == 3:
            return samples
        rgb = np.empty((*samples.shape[:2], 3), np.uint8)
        rows = max(_BAND_PIXELS // samples.shape[1], 1)
        for top in range(0, len(samples), rows):  # in bands, as the temporaries are several times larger
            rgb[top : top + rows] = self._convert(samples[top : top + rows])
        return rgb

    def _convert(self, samples: Samples) -> Samples:
        if self.palette is not None:
            return self.palette[samples[..., 0]]
        count = 4 if self.model == "cmyk" else 3
        colour = samples[..., :count] >> (self.bits - 8)
        if colour.max() > 255:
            raise UnreadableError(
                f"most of the image uses {self.bits} of its 16 bits but a part uses more, "
                "so its white is unknown; save it with 8 bits"
            )
        if self.model == "ycbcr":
            colour = np.rint((colour - _NEUTRAL_YCBCR) @ _FROM_YCBCR).clip(0, 255)
        elif self.model == "cmyk":
            light = 255 - colour.astype(np.uint16)
            colour = (light[..., :3] * light[..., 3:] + 127) // 255
        if self.alpha is None or samples.shape[2] == count:  # WebP drops an alpha that is all opaque
            return colour
        opacity = np.minimum(samples[..., count : count + 1] >> (self.bits - 8), 255).astype(np.uint16)
        if opacity.min() == 255:
            return colour
        if self.alpha == "straight":
            colour = (colour * opacity + 127) // 255
        return np.minimum(colour + (255 - opacity), 255)


def bits_in_use(brightest: int) -> int:
    """The depth of the camera behind 16-bit samples. Brightfield always has pixels near full scale."""
    return next(bits for bits in _CAMERA_DEPTHS if brightest < 1 << bits)


def is_brightfield(rgb: RGB) -> bool:
    """Whether some pixels are bright in all three channels at once. In fluorescence next to none are."""
    return bool(np.mean(rgb[::4, ::4].min(axis=2) > _BRIGHT) > _BRIGHT_SHARE)
