"""Which colours haematoxylin and eosin can give, and which they cannot.

Both dyes absorb green most, so green holds 39 to 75% of the optical density of any mixture of them. It
holds a third in grey, black and DAB's brown, and less in green.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from stainops.slides.morphology import smooth
from stainops.stains.density import Floats, Mask

MIN_GREEN = 0.365
HAEMATOXYLIN_TILT = 0.25  # At its bluest.
MAX_TILT = 0.33


@dataclass(frozen=True, eq=False)
class Hue:
    """Optical densities on three axes. Each adds up as the stains do; over `total`, it is a colour."""

    total: Floats
    green: Floats
    tilt: Floats
    """Red less blue: positive for haematoxylin and blue ink, negative for eosin, blood and DAB."""

    @classmethod
    def of(cls, density: Floats) -> Self:
        red, green, blue = np.moveaxis(density, -1, 0)
        return cls(red + green + blue, green.copy(), red - blue)

    def smoothed(self) -> Self:
        return type(self)(smooth(self.total), smooth(self.green), smooth(self.tilt))

    def sampled(self, mask: Mask, count: int = 1500) -> Self:
        """About `count` of the cells in `mask`: enough for a median."""
        cells = np.flatnonzero(mask)
        cells = cells[:: cells.size // count + 1]
        return type(self)(self.total.take(cells), self.green.take(cells), self.tilt.take(cells))

    @property
    def red(self) -> Floats:
        return (self.total - self.green + self.tilt) / 2

    @property
    def blue(self) -> Floats:
        return (self.total - self.green - self.tilt) / 2

    @property
    def grey(self) -> Floats:
        """What is absorbed of red and blue alike. Each stain lets one of the two through."""
        return (self.total - self.green - abs(self.tilt)) / 2

    @property
    def neutral(self) -> Mask:
        """Grey or black."""
        return (abs(self.green - self.total / 3) < 0.03 * self.total) & (abs(self.tilt) < 0.08 * self.total)

    @property
    def foreign(self) -> Mask:
        """Grey, black, brown, yellow, green or pure blue."""
        return (self.green < MIN_GREEN * self.total) | (self.tilt > MAX_TILT * self.total)

    @property
    def scarlet(self) -> Mask:
        """Blood or red ink. They absorb blue nearly as strongly as green, which eosin does not."""
        return (self.blue > 0.82 * self.green) & (self.tilt < -0.24 * self.total) & (self.total > 0.9)

    @property
    def brown(self) -> Mask:
        """DAB, or a pigment such as melanin."""
        return (self.green < 0.38 * self.total) & (self.tilt < -0.1 * self.total)

    @property
    def deep_brown(self) -> Mask:
        """Warmer than an old, yellowed section gets."""
        return self.brown & (self.tilt < -0.2 * self.total)

    @property
    def clearly_pink(self) -> Mask:
        """Redder than any mixture of haematoxylin and DAB, with room for noise."""
        return self.green > 0.435 * self.total + 0.14 * self.tilt

    @property
    def pink(self) -> Mask:
        """Redder than haematoxylin can be, and so holding eosin."""
        return self.green > 0.4 * self.total + 0.3 * np.maximum(self.tilt, 0)
