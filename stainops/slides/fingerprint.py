"""What stays the same when a glass is scanned again: where its tissue has blobs, and what lies round each.

The blobs are extrema of a difference of Gaussians, as in SIFT (Lowe, 2004), so they do not depend on the
scale or on the scanned area. The section's outline is left out, because all needle cores have the same.
"""

import base64
import math

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from stainops.slides.survey import Survey

LANDMARK = np.dtype([("x", "<u2"), ("y", "<u2"), ("code", "<u8")])
"""A blob's place, in quarters of a pixel of the reduced overview. `code` is its pose, above its pattern."""
PATTERN_BITS = 61

_FEWEST = 16
_MOST = 64  # which makes 1,024 characters
_AREA = 200**2  # pixels of tissue in the reduced overview
_CANVAS = 800**2  # and of all of it, where fragments lie far apart
_LONGEST = 2**16 // 4 - 1
_SIGMAS = 1.4 * 2 ** (np.arange(8) / 3)
_WINDOW = 12  # sigmas across
_SAMPLES = 16  # across the window
_FAINTEST = 0.002  # a blob's contrast, below which it may be noise
_COSINES = np.cos(np.pi * np.arange(8)[:, None] * (np.arange(_SAMPLES) + 0.5) / _SAMPLES)
# The DCT's lowest 8 x 8 frequencies, steadiest first, less the mean and the two that set the pose.
_FREQUENCIES = sorted(np.ndindex(8, 8), key=lambda frequency: math.hypot(*frequency))[3:]

Plane = NDArray[np.float32]


def fingerprint(survey: Survey) -> str | None:
    """Up to 1,024 characters for `same_glass` to compare, or None if the tissue shows too little."""
    if not survey.section.any():
        return None
    texture, inside = _texture(survey)
    steps = np.sqrt(np.diff(_SIGMAS**2, prepend=0))  # blurs add in quadrature
    blurred = np.stack([texture := ndimage.gaussian_filter(texture, step, truncate=3) for step in steps])
    level, y, x = _blobs(np.diff(blurred, axis=0), inside)
    if len(level) < _FEWEST:
        return None
    found = np.empty(len(level), LANDMARK)
    found["x"], found["y"] = np.rint(4 * x), np.rint(4 * y)
    found["code"] = _codes(blurred, level, y, x)
    return base64.b64encode(found.tobytes()).decode()


def landmarks(fingerprint: str) -> NDArray[np.void]:
    return np.frombuffer(base64.b64decode(fingerprint), LANDMARK)


def _texture(survey: Survey) -> tuple[Plane, NDArray[np.bool_]]:
    """How much darker than its surroundings the tissue is, with 0 for glass; and where the tissue is."""
    rows, columns = (np.flatnonzero(survey.section.any(axis)) for axis in (1, 0))
    box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    section = ndimage.binary_erosion(survey.section[box], iterations=2)  # its rim is blended with glass
    darkness = 1 - survey.overview[box] @ (1 / 3 / survey.white).astype(np.float32)
    share = min(_AREA / np.count_nonzero(survey.section), _CANVAS / section.size, 1)
    factor = min(math.sqrt(share), _LONGEST / max(section.shape))
    size = max(round(section.shape[1] * factor), 1), max(round(section.shape[0] * factor), 1)
    mass, cover = (
        np.asarray(Image.fromarray(plane.astype(np.float32)).resize(size, Image.Resampling.BILINEAR))
        for plane in (darkness * section, section)
    )
    around, weight = (ndimage.gaussian_filter(plane, _SIGMAS[-1], truncate=3) for plane in (mass, cover))
    return mass - cover * around / np.maximum(weight, 1e-3), cover > 0.5


def _blobs(differences: Plane, inside: NDArray[np.bool_]) -> NDArray[np.float64]:
    """The (level, y, x) of the strongest extrema, to a fraction of a step."""
    strength = np.abs(differences)
    highest = strength
    for _ in range(3):  # the maximum of each 3 x 3 x 3, sooner than scipy has it
        highest = np.moveaxis(np.maximum(np.maximum(highest[:-2], highest[1:-1]), highest[2:]), 0, -1)
    peaks = (strength[1:-1, 1:-1, 1:-1] == highest) & (highest > _FAINTEST) & inside[1:-1, 1:-1]
    at = np.array(np.nonzero(peaks)) + 1

    def near(step: NDArray[np.int_]) -> Plane:
        return strength[tuple(at + step[:, None])]

    steps = np.eye(3, dtype=int)
    peak = near(0 * steps[0])
    slopes = np.array([near(step) - near(-step) for step in steps]) / 2
    bends = np.array([2 * peak - near(step) - near(-step) for step in steps])
    _, down, right = steps
    twist = (near(down + right) + near(-down - right) - near(down - right) - near(right - down)) / 4
    # Along a ridge, a peak has no steady place.
    roundness = (bends[1] * bends[2] - twist**2) / np.maximum((bends[1] + bends[2]) ** 2, 1e-12)
    best = np.argsort(-peak * roundness, kind="stable")[: min(np.count_nonzero(roundness > 0.1), _MOST)]
    places: NDArray[np.float64] = (at + slopes / np.maximum(bends, 1e-9))[:, best]
    return places


def _codes(
    blurred: Plane, level: NDArray[np.float64], y: NDArray[np.float64], x: NDArray[np.float64]
) -> NDArray[np.uint64]:
    """The signs of each window's DCT, once it is flipped and transposed to a pose that its own slope sets."""
    across = np.linspace(-0.5, 0.5, _SAMPLES)
    reach = (_WINDOW * _SIGMAS[0] * 2 ** (level / 3))[:, None, None]
    places = np.broadcast_arrays(
        np.maximum(np.rint(level) - 2, 0)[:, None, None],
        y[:, None, None] + reach * across[:, None],
        x[:, None, None] + reach * across,
    )
    spectra = _COSINES @ ndimage.map_coordinates(blurred, places, order=1) @ _COSINES.T
    flip_y, flip_x = spectra[:, 1, 0] < 0, spectra[:, 0, 1] < 0
    transposed = np.abs(spectra[:, 1, 0]) > np.abs(spectra[:, 0, 1])
    spectra[flip_y, 1::2] *= -1
    spectra[flip_x, :, 1::2] *= -1
    spectra[transposed] = spectra[transposed].swapaxes(1, 2)
    bits = np.column_stack([*(spectra[:, v, u] > 0 for v, u in _FREQUENCIES), flip_x, flip_y, transposed])
    return np.packbits(bits, axis=1, bitorder="little").view("<u8")[:, 0]
