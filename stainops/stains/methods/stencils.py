"""First differences between neighbouring pixels, and the linear systems made of them.

Patches lie end to end in one flat array, so each filter is a fixed offset and each loop vectorises.
A pair of pixels counts only if both are tissue of the same patch.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stainops.stains.density import Mask
from stainops.stains.formulas import compiler

Flat = NDArray[Any]  # float32 or float64, the same throughout a solve

STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))  # (down, right)
BLOCK = 4096  # pixels handled at a time, so that four filters share one trip through memory


def _power_spectra(size: int = 32) -> NDArray[np.float64]:
    """(filter, frequency). Only means of smooth functions of it are needed, so a coarse grid will do."""
    frequencies = np.mgrid[:size, :size].reshape(2, -1) * (2 * np.pi / size)
    return 1 - np.cos(np.array(STEPS) @ frequencies)


SPECTRA = _power_spectra()


@dataclass(frozen=True)
class Pairs:
    """The pairs of pixels that each filter joins."""

    offsets: NDArray[np.intp]  # (filter,) from a pixel to its partner
    valid: Mask  # (filter, pixel)
    counts: NDArray[np.intp]  # (filter,) at least 1

    @classmethod
    def within(cls, tissue: Mask) -> Self:
        _, height, width = tissue.shape
        framed = np.pad(tissue, ((0, 0), (0, 1), (1, 1)))
        partners = [framed[:, down : down + height, 1 + right : 1 + right + width] for down, right in STEPS]
        valid = (tissue & np.array(partners)).reshape(len(STEPS), -1)
        offsets = np.array([down * width + right for down, right in STEPS])
        return cls(offsets, valid, np.array([max(np.count_nonzero(row), 1) for row in valid]))

    def weights(self, image: Flat, variances: NDArray[np.float64], epsilon: float, p: float) -> Flat:
        """(filter, pixel): η = u^(p - 2), where u is the expected size of a difference; 0 for no pair."""
        weights = _inverse_sizes(image, self.offsets, self.valid, variances, epsilon)
        if p != 1:
            weights **= 2 - p
        return weights

    def laplacian(self, image: Flat) -> Flat:
        """Σ DᵀD over the filters that go right and down."""
        result = np.empty_like(image)
        _multiply(image, self.valid[:2].astype(image.dtype), self.offsets[:2], result)
        return result - image

    def solve(self, image: Flat, target: Flat, weights: Flat, tolerance: float, max_steps: int) -> None:
        """Move `image` toward the solution of (I + Σ Dᵀ diag(weights) D) x = target."""
        _conjugate_gradients(image, target, weights, self.offsets, tolerance, max_steps)


@compiler(fastmath=True, error_model="numpy")
def _inverse_sizes(
    image: Flat, offsets: NDArray[np.intp], valid: Mask, variances: NDArray[np.float64], epsilon: float
) -> Flat:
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
    flow, copied = np.empty(BLOCK, image.dtype), 0
    for start in range(0, len(image), BLOCK):
        source, copy = image[copied : start + BLOCK + offsets.max()], out[copied:]
        for i in range(len(source)):
            copy[i] = source[i]
        copied += len(source)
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
    """Summed in double precision, and on one thread whatever BLAS is installed."""
    total = 0.0
    for i in range(len(first)):
        total += np.float64(first[i]) * np.float64(second[i])
    return total


@compiler(fastmath=True)
def _conjugate_gradients(
    image: Flat, target: Flat, weights: Flat, offsets: NDArray[np.intp], tolerance: float, max_steps: int
) -> None:
    product, error, direction = np.empty_like(image), np.empty_like(image), np.empty_like(image)
    _multiply(image, weights, offsets, product)
    for i in range(len(image)):
        error[i] = direction[i] = target[i] - product[i]
    size, enough = inner(error, error), tolerance**2 * inner(target, target)
    for _ in range(max_steps):
        if size <= enough:
            break
        _multiply(direction, weights, offsets, product)
        step = image.dtype.type(size / inner(direction, product))
        size, before = 0.0, size
        for i in range(len(image)):
            error[i] -= step * product[i]
            size += np.float64(error[i]) * np.float64(error[i])
        memory = image.dtype.type(size / before)
        for i in range(len(image)):
            image[i] += step * direction[i]
            direction[i] = error[i] + memory * direction[i]
