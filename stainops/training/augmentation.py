"""Stain augmentation."""

from dataclasses import dataclass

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
