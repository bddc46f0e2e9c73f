"""Measures of the quality of a stain separation or a colour normalisation."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage
from skimage import color

from stainops.stains.density import RGB, Floats, Mask, Matrix
from stainops.stains.vectors import with_residual

LAB_PIXELS = 20_000
SPECKLE_SIGMA = 1.5
SSIM_SIGMA = 1.5
# SSIM's constants are multiplied by 3, so that grey images score as they do in SSIM.
SSIM_CONSTANTS = 3 * (0.01 * 255) ** 2, 3 * (0.03 * 255) ** 2


def relative_square_error(matrix: Matrix, truth: Matrix) -> float:
    """Return the relative square error |W - T|² / (|W| |T|) of a stain matrix W, in Frobenius norms."""
    return float(np.sum((matrix - truth) ** 2) / (np.linalg.norm(matrix) * np.linalg.norm(truth)))


def residual_share(densities: Floats, matrix: Matrix) -> float:
    """Return the RMS distance of (n, 3) densities from the two stains' plane, divided by their RMS length."""
    total = np.linalg.norm(densities)
    return float(np.linalg.norm(densities @ with_residual(matrix)[:, 2]) / total) if total else 0.0


def nmi(pixels: RGB) -> float:
    """Return the normalised median intensity of (n, 3) tissue pixels: median brightness over its P95."""
    median, p95 = np.percentile(pixels @ np.ones(3, np.float32), (50, 95))
    return float(median / p95) if p95 else 1.0


def psnr(image: RGB, truth: RGB) -> float:
    """Return the peak signal-to-noise ratio in dB, which is infinite for equal images."""
    error = np.mean((image.astype(np.float64) - truth) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def qssim(image: RGB, truth: RGB) -> float:
    """Return the quaternion SSIM of two (y, x, 3) images, which is 1 if they are equal.

    Each colour is treated as a pure quaternion (Kolaman and Yadid-Pecht, 2012).
    """

    def local_mean(values: Floats) -> Floats:
        return ndimage.gaussian_filter(values, (SSIM_SIGMA, SSIM_SIGMA, 0), truncate=3.5)

    def product(first: Floats, second: Floats) -> Floats:
        """Multiply `first` by the conjugate of `second`, giving (y, x, 4) with the real part first."""
        return np.dstack([np.sum(first * second, axis=-1), -np.cross(first, second)])

    def similarity(cross: Floats, powers: Floats, constant: float) -> Floats:
        numerator = np.linalg.norm(2 * cross + [constant, 0, 0, 0], axis=-1)
        return numerator / (powers.sum(axis=-1) + constant)

    a, b = image.astype(np.float64), truth.astype(np.float64)
    mean_a, mean_b = local_mean(a), local_mean(b)
    means, powers = product(mean_a, mean_b), mean_a**2 + mean_b**2
    colour = similarity(means, powers, SSIM_CONSTANTS[0])
    covariance, variances = local_mean(product(a, b)) - means, local_mean(a**2 + b**2) - powers
    structure = similarity(covariance, variances, SSIM_CONSTANTS[1])
    return float(np.mean(colour * structure))


def lab(pixels: RGB) -> Floats:
    """Convert (..., 3) sRGB pixels to CIELAB, in which Euclidean distance is ΔE (CIE76)."""
    return color.rgb2lab(pixels)


def lab_moments(pixels: RGB) -> Floats:
    """Return the (2, 3) mean and standard deviation of the CIELAB colours of (n, 3) pixels."""
    colours = lab(pixels[:: len(pixels) // LAB_PIXELS + 1])
    return np.array([colours.mean(axis=0), colours.std(axis=0)])


def colour_distance(first: Floats, second: Floats) -> float:
    """Return the mean ΔE between two arrays of (..., 3) CIELAB colours."""
    return float(np.linalg.norm(first - second, axis=-1).mean())


def spread(colours: ArrayLike) -> float:
    """Return the mean ΔE from (n, 3) CIELAB colours to their mean."""
    points = np.asarray(colours, float)
    return colour_distance(points, points.mean(axis=0))


def speckle(image: RGB, tissue: Mask) -> float:
    """Return an image's colour noise: the RMS over `tissue` of CIELAB a and b minus their blurred values."""
    chroma = lab(image)[..., 1:]
    fine = chroma - ndimage.gaussian_filter(chroma, SPECKLE_SIGMA, axes=(0, 1))
    return math.sqrt(np.sum(fine[tissue] ** 2) / max(tissue.sum(), 1))


def grey_correlation(before: RGB, after: RGB) -> float:
    """Return the correlation between the grey levels of (n, 3) pixels before and after normalisation.

    The result is 1 if the input has one flat colour, with no structure to lose, and 0 if only the output has.
    """
    grey_before, grey_after = before.mean(axis=1), after.mean(axis=1)
    if np.ptp(grey_before) and np.ptp(grey_after):
        return float(np.corrcoef(grey_before, grey_after)[0, 1])
    return 0.0 if np.ptp(grey_before) else 1.0
