"""Ways to match a slide's colours to a reference's. Each is a few numbers and a formula on one pixel."""

from typing import Protocol, Self

from stainops.stains.formulas import Pixel
from stainops.stains.profile import StainProfile


class Matcher(Protocol):
    """A named tuple of float32 numbers, so that compiled code can take it."""

    @classmethod
    def between(cls, profile: StainProfile, reference: StainProfile) -> Self: ...

    @property
    def is_bounded(self) -> bool:
        """Whether a limit on gain keeps the slide from reaching the reference's strength."""

    def recolour(self, density: Pixel) -> Pixel:
        """From optical densities against the slide's glass to those of the output, against pure white."""

    def repaint(self, density: Pixel) -> Pixel:
        """The same, for densities rebuilt from two concentrations, which show nothing but the stains."""
