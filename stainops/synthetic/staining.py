"""How a laboratory and its scanner turn concentrations into colour."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from stainops.stains.density import RGB, Floats

_BAND_PIXELS = 1 << 16  # rendered at a time, to stay in the cache


@dataclass(frozen=True, eq=False)
class Staining:
    """The truth about a synthetic slide's colour."""

    matrix: NDArray[np.float64]
    """(3, 2). Rows are R, G, B; columns are haematoxylin and eosin, and are scaled to unit length."""
    strength: NDArray[np.float64]
    """(2,) the factor on each concentration."""
    white: NDArray[np.float64]
    """(3,) the colour of the glass."""
    noise: float = 1.5
    """The standard deviation of the sensor's noise, in 8-bit levels."""

    def __post_init__(self) -> None:
        unit = self.matrix / np.linalg.norm(self.matrix, axis=0)
        for name, value in {"matrix": unit, "strength": self.strength, "white": self.white}.items():
            array = np.array(value, dtype=np.float64)
            array.flags.writeable = False
            object.__setattr__(self, name, array)

    def another_batch(self, rng: np.random.Generator) -> Self:
        """The same laboratory on another day: vectors move by about 1°, strengths by about 8%."""
        return replace(
            self,
            matrix=np.abs(self.matrix + rng.normal(0, 0.012, (3, 2))),
            strength=self.strength * rng.lognormal(0, 0.08, 2),
            white=np.minimum(self.white + rng.normal(0, 1), 255),
        )


def _laboratory(h: list[float], e: list[float], strength: list[float], white: list[float]) -> Staining:
    return Staining(np.column_stack([h, e]), np.array(strength), np.array(white))


CENTRES = {
    # Balanced; heavy, red eosin; blue and cold; pale, on a warm scanner.
    "centre-a": _laboratory([0.60, 0.73, 0.33], [0.18, 0.88, 0.44], [1.00, 1.00], [244, 243, 245]),
    "centre-b": _laboratory([0.53, 0.74, 0.41], [0.16, 0.82, 0.55], [1.10, 1.75], [240, 238, 238]),
    "centre-c": _laboratory([0.67, 0.68, 0.30], [0.27, 0.88, 0.39], [1.35, 0.75], [236, 239, 242]),
    "centre-d": _laboratory([0.54, 0.75, 0.38], [0.14, 0.86, 0.49], [0.62, 0.65], [247, 244, 240]),
}


def render(concentrations: Floats, staining: Staining, *, seed: int = 0) -> RGB:
    """The scan of (y, x, 2) concentrations: white * 10^-(matrix @ (strength * c)), plus noise."""
    rng = np.random.default_rng(seed)
    absorption = (-np.log(10) * staining.matrix * staining.strength).T.astype(np.float32)
    white = staining.white.astype(np.float32)
    rgb = np.empty((*concentrations.shape[:2], 3), np.uint8)
    rows = max(1, _BAND_PIXELS // rgb.shape[1])
    for top in range(0, len(rgb), rows):
        light = white * np.exp(concentrations[top : top + rows] @ absorption)
        light += np.float32(staining.noise) * rng.standard_normal(light.shape, np.float32)
        rgb[top : top + rows] = np.rint(light).clip(0, 255)
    return rgb
