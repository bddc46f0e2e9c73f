"""First differences between neighbouring pixels, and a solver for the linear systems built from them.

The Bayesian methods use these for their smoothness priors. A sample's crops lie end to end in one flat array,
so each difference filter D is a fixed offset and each loop vectorises.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stainops.stains.density import Mask
from stainops.stains.formulas import compiler

Flat = NDArray[Any]  # flattened pixels, in float32 or float64 throughout one solve

STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))  # the (down, right) offset of each difference filter
BLOCK = 4096  # Pixels are processed this many at a time, so that the four filters share one pass over memory.


def _power_spectra(size: int = 32) -> NDArray[np.float64]:
    """Return the (filter, frequency) power spectrum of each difference filter.

    A coarse grid of frequencies is enough, because only means of smooth functions of the spectra are needed.
    """
    frequencies = np.mgrid[:size, :size].reshape(2, -1) * (2 * np.pi / size)
    return 1 - np.cos(np.array(STEPS) @ frequencies)


SPECTRA = _power_spectra()


@dataclass(frozen=True)
class Pairs:
    """The pairs of neighbouring pixels that each difference filter compares. Both are tissue of one crop."""

    offsets: NDArray[np.intp]  # (filter,) the flat offset from a pixel to its neighbour
    valid: Mask  # (filter, pixel) whether a pixel and its neighbour form a pair
    counts: NDArray[np.intp]  # (filter,) the number of valid pairs, but at least 1

    @classmethod
    def within(cls, tissue: Mask) -> Self:
        """Return the pairs whose two pixels are both in a (crop, y, x) tissue mask."""
        _, height, width = tissue.shape
        framed = np.pad(tissue, ((0, 0), (0, 1), (1, 1)))
        partners = [framed[:, down : down + height, 1 + right : 1 + right + width] for down, right in STEPS]
        valid = (tissue & np.array(partners)).reshape(len(STEPS), -1)
        offsets = np.array([down * width + right for down, right in STEPS])
        return cls(offsets, valid, np.array([max(np.count_nonzero(row), 1) for row in valid]))

    def weights(self, image: Flat, variances: NDArray[np.float64], epsilon: float, p: float) -> Flat:
        """Return the (filter, pixel) weights η = u^(p - 2), where u is the expected size of a difference.

        The weight is 0 where there is no valid pair.
        """
        weights = _inverse_sizes(image, self.offsets, self.valid, variances, epsilon)
        if p != 1:
            weights **= 2 - p
        return weights

    def laplacian(self, image: Flat) -> Flat:
        """Return the Laplacian of a flat image: Σ DᵀD image, over the horizontal and vertical filters."""
        result = np.empty_like(image)
        _multiply(image, self.valid[:2].astype(image.dtype), self.offsets[:2], result)
        return result - image

    def solve(self, image: Flat, target: Flat, weights: Flat, tolerance: float, max_steps: int) -> None:
        """Solve (I + Σ Dᵀ diag(weights) D) x = target by conjugate gradients, in place in `image`."""
        _conjugate_gradients(image, target, weights, self.offsets, tolerance, max_steps)


@compiler(fastmath=True, error_model="numpy")
def _inverse_sizes(
    image: Flat, offsets: NDArray[np.intp], valid: Mask, variances: NDArray[np.float64], epsilon: float
) -> Flat:
    """Return 1 / (epsilon + √(difference² / 2 + variance)) for each filter and pixel, or 0 with no pair."""
    real = image.dtype.type
    result = np.zeros(valid.shape, image.dtype)
    for v in range(len(offsets)):
        partner, out, counted, variance = image[offsets[v] :], result[v], valid[v], real(variances[v])
        for i in range(len(partner)):
            square = real(0.5) * (partner[i] - image[i]) * (partner[i] - image[i])
            out[i] = real(counted[i]) / (real(epsilon) + np.sqrt(square + variance))
    return result


@compiler(fastmath=True)
def _multiply(image: Flat, weights: Flat, offsets: NDArray[np.intp], out: Flat) -> None:
    """Write (I + Σ Dᵀ diag(weights) D) image into `out`."""
    flow, copied = np.empty(BLOCK, image.dtype), 0
    for start in range(0, len(image), BLOCK):
        pending, copy = image[copied : start + BLOCK + offsets.max()], out[copied:]
        for i in range(len(pending)):
            copy[i] = pending[i]
        copied += len(pending)
        for v in range(len(offsets)):
            here, there = image[start:], image[start + offsets[v] :]
            out_here, out_there, weight = out[start:], out[start + offsets[v] :], weights[v, start:]
            size = min(BLOCK, len(there))
            for i in range(size):
                flow[i] = np.float32(0.5) * weight[i] * (there[i] - here[i])
                out_here[i] -= flow[i]
            for i in range(size):
                out_there[i] += flow[i]


@compiler(fastmath=True)
def inner(first: Flat, second: Flat) -> float:
    """Return the dot product, summed in double precision and on one thread whichever BLAS is installed."""
    total = 0.0
    for i in range(len(first)):
        total += np.float64(first[i]) * np.float64(second[i])
    return total


@compiler(fastmath=True)
def _conjugate_gradients(
    image: Flat, target: Flat, weights: Flat, offsets: NDArray[np.intp], tolerance: float, max_steps: int
) -> None:
    product, residual, direction = np.empty_like(image), np.empty_like(image), np.empty_like(image)
    _multiply(image, weights, offsets, product)
    for i in range(len(image)):
        residual[i] = direction[i] = target[i] - product[i]
    norm, converged_norm = inner(residual, residual), tolerance**2 * inner(target, target)
    for _ in range(max_steps):
        if norm <= converged_norm:
            break
        _multiply(direction, weights, offsets, product)
        step = image.dtype.type(norm / inner(direction, product))
        norm, before = 0.0, norm
        for i in range(len(image)):
            residual[i] -= step * product[i]
            norm += np.float64(residual[i]) * np.float64(residual[i])
        momentum = image.dtype.type(norm / before)
        for i in range(len(image)):
            image[i] += step * direction[i]
            direction[i] = residual[i] + momentum * direction[i]
