"""The ways to match a slide's colours to a reference's. Each is a few parameters and a per-pixel formula."""

from typing import Protocol, Self

from stainops.stains.formulas import Pixel
from stainops.stains.profile import StainProfile


class Matcher(Protocol):
    """The interface of a match. Each is a named tuple of float32 numbers, so that Numba can take it."""

    @classmethod
    def between(cls, profile: StainProfile, reference: StainProfile) -> Self:
        """Return the matcher that gives a slide with `profile` the colours of `reference`."""

    @property
    def is_bounded(self) -> bool:
        """Whether the limit on gain keeps the slide from reaching the reference's strength."""

    def recolour(self, density: Pixel) -> Pixel:
        """Map optical densities relative to the slide's glass to the output's, relative to pure white."""

    def repaint(self, density: Pixel) -> Pixel:
        """Recolour densities that were rebuilt from two concentrations, and so hold nothing but H&E."""
