"""Stain augmentation that differs in each epoch and is repeatable from a seed.

`StainJitter` draws a random mix of the two stains. `EpochCounter` supplies the epoch with which each tile's
draw is seeded, also in the workers of a DataLoader.
"""

import ctypes
import sys
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.errors import SetupError
from stainops.images import AnyImages, Images
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import built_in_reference

_UNSET = -1


@dataclass(frozen=True)
class StainJitter:
    """A stain augmentation: a random linear map of the haematoxylin and eosin concentrations.

    Glass has neither stain, so it stays white. Pass a `StainJitter` as `augment`, to `TileDataset` or
    `Preprocessor.module`, for other amounts than the defaults that `augment=True` uses. Or call it on
    normalised images, as a torchvision transform.

    Args:
        strength: The greatest share by which each stain is scaled up or down.
        bleed: The greatest share of the other stain that each gains or loses, which shifts its hue.

    Raises:
        SetupError: `strength` or `bleed` is negative, or is 1 or more.

    Example:
        >>> jitter = stainops.StainJitter(strength=0.4, bleed=0.2)
        >>> jitter.matrix(np.random.default_rng(0)).round(2).tolist()
        [[1.11, -0.09], [-0.18, 0.61]]
        >>> image, label = stainops.TileDataset("demo", "train", augment=jitter)[0]
        >>> image.shape
        (3, 224, 224)
        >>> bool((jitter(image) != jitter(image)).any())
        True
    """

    strength: float = 0.25
    bleed: float = 0.1

    def __post_init__(self) -> None:
        if not (0 <= self.strength < 1 and 0 <= self.bleed < 1):
            raise SetupError(f"{self}: strength and bleed must each be at least 0 and under 1")

    def __call__(self, images: AnyImages, rng: np.random.Generator | None = None) -> Any:
        """Jitter the stains of normalised images, with a new draw for each.

        Args:
            images: An image or several, of any kind that `stainops.normalize` takes. Their stains are
                taken to be those of the default reference, on white glass.
            rng: The generator to draw from. By default the draws follow `torch.manual_seed` if torch is
                loaded, and so differ in each worker and epoch of a DataLoader. Otherwise they are unseeded.

        Returns:
            The same kind of image, with the same shape, dtype, range and device.

        Raises:
            SetupError: `images` are not colour images.
        """
        generator, reference = rng or fresh_generator(), built_in_reference("sg-l1")
        colours = ColourMap(reference, reference)

        def jitter(rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
            return np.moveaxis(
                colours.jitter_normalized(np.moveaxis(rgb, -1, 0), self.matrix(generator)), 0, -1
            )

        return Images.of(images).map(jitter)

    def matrix(self, rng: np.random.Generator) -> NDArray[np.float64]:
        """Draw one random map.

        Args:
            rng: The generator to draw from.

        Returns:
            A (2, 2) float64 matrix near the identity. It applies to concentrations that are scaled to
            the reference's strengths, so that a draw looks the same on every slide.
        """
        bounds = np.array([[self.strength, self.bleed], [self.bleed, self.strength]])
        return np.eye(2) + rng.uniform(-bounds, bounds)


def fresh_generator() -> np.random.Generator:
    """Return a new generator that is seeded by torch's, if torch is loaded, and otherwise by the system.

    A generator that was kept would be copied into each DataLoader worker, which would all repeat its draws.
    """
    torch = sys.modules.get("torch")
    return np.random.default_rng(int(torch.randint(2**62, (), device="cpu")) if torch else None)


def as_jitter(augment: bool | StainJitter) -> StainJitter | None:
    """Return the jitter that an `augment` argument asks for: the default for True, and None for False."""
    return augment if isinstance(augment, StainJitter) else StainJitter() if augment else None


class EpochCounter:
    """The current epoch of each tile, in memory that a DataLoader's workers share with their parent.

    Until `set` is called, a tile's epoch is the number of times that it has been served.
    """

    def __init__(self, tiles: int) -> None:
        self._epoch = RawValue(ctypes.c_int64, _UNSET)
        self._counts = RawArray(ctypes.c_uint16, tiles)

    def set(self, epoch: int) -> None:
        self._epoch.value = epoch

    def next_epoch(self, tile: int) -> int:
        """Return the epoch in which to serve a tile now. Unless an epoch is set, this advances its count."""
        if self._epoch.value != _UNSET:
            return self._epoch.value
        count = self._counts[tile]
        self._counts[tile] = count + 1
        return count

    def __getstate__(self) -> Any:
        # Shared memory can be pickled only for a process that is being started. Any other pickle is a copy.
        return vars(self) if get_spawning_popen() else (self._epoch.value, bytes(self._counts))

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):
            epoch, counts = state
            state = vars(EpochCounter(len(counts) // 2))
            state["_epoch"].value = epoch
            ctypes.memmove(state["_counts"], counts, len(counts))
        vars(self).update(state)
