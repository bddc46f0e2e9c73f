"""Stain augmentation.

Which epoch a tile is drawn for, in memory that a DataLoader's workers share with their parent.
"""

import ctypes
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray, RawValue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.errors import SetupError


@dataclass(frozen=True)
class StainJitter:
    """A random linear map of haematoxylin and eosin. Glass has neither, so it stays white.

    Give it as `augment`, for other amounts than those of `augment=True`:

        stainops.TileDataset("demo", "train", augment=stainops.StainJitter(strength=0.4, bleed=0.2))
    """

    strength: float = 0.25
    """Each stain is scaled by up to this share, either way."""
    bleed: float = 0.1
    """Each stain gains or loses up to this share of the other, which shifts its hue."""

    def __post_init__(self) -> None:
        if not (0 <= self.strength < 1 and 0 <= self.bleed < 1):
            raise SetupError(f"{self}: strength and bleed must each be at least 0 and under 1")

    @classmethod
    def of(cls, augment: "bool | StainJitter") -> "StainJitter | None":
        return augment if isinstance(augment, StainJitter) else cls() if augment else None

    def matrix(self, rng: np.random.Generator) -> NDArray[np.float64]:
        """One (2, 2) draw, at the reference's strengths, so that it looks the same on every slide."""
        reach = np.array([[self.strength, self.bleed], [self.bleed, self.strength]])
        return np.eye(2) + rng.uniform(-reach, reach)


_UNSET = -1


class Epochs:
    """Until an epoch is set, a tile's epoch is the number of times that it has been served."""

    def __init__(self, tiles: int) -> None:
        self._epoch = RawValue(ctypes.c_int64, _UNSET)
        self._visits = RawArray(ctypes.c_uint16, tiles)

    def set(self, epoch: int) -> None:
        self._epoch.value = epoch

    def visit(self, tile: int) -> int:
        if self._epoch.value != _UNSET:
            return self._epoch.value
        visits = self._visits[tile]
        self._visits[tile] = visits + 1
        return visits

    def __getstate__(self) -> Any:
        # Shared memory can be pickled only for a process that is being started. Others get a copy.
        return vars(self) if get_spawning_popen() else (self._epoch.value, bytes(self._visits))

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):
            epoch, visits = state
            state = vars(Epochs(len(visits) // 2))
            state["_epoch"].value = epoch
            ctypes.memmove(state["_visits"], visits, len(visits))
        vars(self).update(state)
