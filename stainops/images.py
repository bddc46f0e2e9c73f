"""The one conversion between the images that users hold and the (y, x, 3) uint8 pixels that stainops uses.

`Images.of` takes a PIL image, an array or a torch tensor, alone, in a batch or in a list. `Images.like` turns
results back into that kind. This module never imports torch: whoever has a tensor has imported it already.
"""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stainops.errors import SetupError

AnyImages = Any
"""A PIL image, a NumPy array or a torch tensor; a batch or a list of them; or an (image, label) pair."""

_Results = Sequence[NDArray[Any]]
_CHANNELS = (3, 4)  # RGB and RGBA
_OVERSHOOT = 0.3  # Bicubic resizing can take floats beyond their range by nearly this share of it.
_MAX_STANDARDISED = 8  # No value is this many standard deviations above a mean.


@dataclass(frozen=True)
class Images:
    """A user's images as plain pixels, and the way back to the form that they came in."""

    pixels: list[NDArray[np.uint8]]
    """The (y, x, 3) RGB pixels of each image. Transparent pixels are white, like glass."""
    is_single: bool
    """Whether one image was given by itself, and not in a batch or a list."""
    like: Callable[[_Results], Any]
    """The function that returns a (y, x, c) result for each image in the form that the images came in.

    uint8 results are RGB, and get the images' type, range and alpha channel. float32 results are
    measurements, which stay float32. Both get the images' order of axes and their device.
    """

    @classmethod
    def of(cls, images: AnyImages) -> "Images":
        """Convert a user's images, or raise `SetupError` if they are not colour images or are ambiguous."""
        if isinstance(images, str | bytes | os.PathLike):
            raise SetupError("an image is needed, not a path; open the file first, as with PIL.Image.open")
        if isinstance(images, Image.Image):
            return _from_pil(images)
        if isinstance(images, Sequence):
            return _from_sequence(images)
        return _from_tensor(images) if _is_tensor(images) else _from_array(np.asarray(images))

    def map(self, function: Callable[[NDArray[np.uint8]], NDArray[Any]]) -> Any:
        """Apply a function to each image's pixels, and return the results in the form of the images."""
        return self.like([function(rgb) for rgb in self.pixels])


def _from_sequence(items: Sequence[Any]) -> Images:
    container = tuple if isinstance(items, tuple) else list
    if len(items) == 2 and _is_label(items[1]):  # This is an item of a dataset, or a loader's batch.
        first = Images.of(items[0])
        return Images(first.pixels, first.is_single, lambda found: container([first.like(found), items[1]]))
    parts = [Images.of(item) for item in items]

    def like(results: _Results) -> Any:
        remaining = iter(results)
        return container(part.like(list(islice(remaining, len(part.pixels)))) for part in parts)

    return Images([rgb for part in parts for rgb in part.pixels], False, like)


def _from_pil(image: Image.Image) -> Images:
    if image.mode.startswith(("I", "F")):
        raise SetupError(f"an image must have 8-bit colours, not PIL's mode {image.mode}")
    array = _from_array(np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB")), -1)

    def like(results: _Results) -> Any:
        result = array.like(results)
        return Image.fromarray(result) if result.dtype == np.uint8 else result

    return Images(array.pixels, True, like)


def _from_tensor(tensor: Any) -> Images:
    plain = tensor.detach().cpu()
    # NumPy has no bfloat16.
    values = (plain.float() if plain.is_floating_point() else plain).numpy()
    array = _from_array(values, _channel_axis(values.shape, usual=-3))

    def like(results: _Results) -> Any:
        is_rgb = all(result.dtype == np.uint8 for result in results)
        result = sys.modules["torch"].from_numpy(array.like(results))
        return result.to(tensor.device, tensor.dtype if is_rgb else None)

    return Images(array.pixels, array.is_single, like)


def _from_array(array: NDArray[Any], axis: int | None = None) -> Images:
    axis = axis or _channel_axis(array.shape, usual=-1)
    if 0 in array.shape[-3:]:
        raise SetupError(f"an image must have pixels, and one of shape {array.shape} has none")
    batch = np.moveaxis(array if array.ndim == 4 else array[None], axis, -1)
    step = _level_step(batch)
    colours, alpha = batch[..., :3], batch[..., 3:]
    if colours.dtype != np.uint8:
        colours = np.rint(colours.astype(np.float32) / step).clip(0, 255).astype(np.uint8)
    if alpha.size:
        colours = np.where(alpha > 0, colours, np.uint8(255))

    def like(results: _Results) -> NDArray[Any]:
        if not results:
            return array.copy()
        result = np.stack(results)
        if result.dtype == np.uint8:
            result = (result if step == 1 else result / np.float32(255)).astype(array.dtype, copy=False)
            result = np.concatenate([result, alpha], axis=-1) if alpha.size else result
        return np.ascontiguousarray(np.moveaxis(result if array.ndim == 4 else result[0], -1, axis))

    return Images([np.ascontiguousarray(rgb) for rgb in colours], array.ndim == 3, like)


def _channel_axis(shape: tuple[int, ...], usual: int) -> int:
    """Return the axis that holds the colours, -1 or -3. If both could, it is the library's `usual` one."""
    axes = [axis for axis in (usual, -4 - usual) if len(shape) in (3, 4) and shape[axis] in _CHANNELS]
    if not axes:
        raise SetupError(
            "an image must be RGB or RGBA, of shape (y, x, c) or (c, y, x), or a batch of such images; "
            f"this has the shape {shape}"
        )
    if shape[axes[0]] > shape[axes[-1]]:
        raise SetupError(
            f"an image of shape {shape} is ambiguous: it may be RGB or RGBA, with its channels first or "
            "last; give it as a PIL image"
        )
    return axes[0]


def _level_step(values: NDArray[Any]) -> float:
    """Return the size of one 8-bit level in these values: 1, or 1/255 for floats from 0 to 1."""
    if values.dtype == np.uint8 or not values.size:
        return 1
    if values.dtype.kind not in "if":
        raise SetupError(f"an image must be uint8 or float, not {values.dtype}; convert it to 8 bits")
    low, high, is_float = float(values.min()), float(values.max()), values.dtype.kind == "f"
    if is_float and low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return 1 / 255
    margin = 255 * _OVERSHOOT if is_float and high > _MAX_STANDARDISED else _OVERSHOOT
    if -margin <= low and high <= 255 + margin:
        return 1
    raise SetupError(
        f"an image's values must be from 0 to 255, or floats from 0 to 1, not from {low:.3g} to {high:.3g}; "
        "normalise the stains before subtracting a mean, as torchvision's Normalize does"
    )


def _is_tensor(value: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def _is_label(value: object) -> bool:
    """Return whether a value is a number, a row of numbers, or the (n, 2) times and events of a batch."""
    shape = getattr(value, "shape", None)
    return isinstance(value, Number) or (shape is not None and tuple(shape[1:]) in ((), (2,)))
