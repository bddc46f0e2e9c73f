"""How good a separation or a normalisation is."""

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
SSIM_CONSTANTS = (
    3 * (0.01 * 255) ** 2,
    3 * (0.03 * 255) ** 2,
)  # times 3, so that grey images score as in SSIM


def relative_square_error(matrix: Matrix, truth: Matrix) -> float:
    """rSE = |W - T|² / (|W| |T|), in Frobenius norms."""
    return float(np.sum((matrix - truth) ** 2) / (np.linalg.norm(matrix) * np.linalg.norm(truth)))


def residual_share(densities: Floats, matrix: Matrix) -> float:
    """The RMS distance of (n, 3) densities from the two stains' plane, over their RMS length."""
    total = np.linalg.norm(densities)
    return float(np.linalg.norm(densities @ with_residual(matrix)[:, 2]) / total) if total else 0.0


def nmi(pixels: RGB) -> float:
    """Normalised median intensity of (n, 3) tissue pixels: the median over the P95 of mean(R, G, B)."""
    median, p95 = np.percentile(pixels @ np.ones(3, np.float32), (50, 95))
    return float(median / p95) if p95 else 1.0


def psnr(image: RGB, truth: RGB) -> float:
    """Peak signal-to-noise ratio in dB; infinite for equal images."""
    error = np.mean((image.astype(np.float64) - truth) ** 2)
    return 10 * math.log10(255**2 / error) if error else math.inf


def qssim(image: RGB, truth: RGB) -> float:
    """Quaternion SSIM (Kolaman and Yadid-Pecht, 2012), with each colour a pure quaternion. 1 if equal."""

    def local(values: Floats) -> Floats:
        return ndimage.gaussian_filter(values, (SSIM_SIGMA, SSIM_SIGMA, 0), truncate=3.5)

    def product(first: Floats, second: Floats) -> Floats:
        """first times the conjugate of second; the real part comes first."""
        return np.dstack([np.sum(first * second, axis=-1), -np.cross(first, second)])

    def likeness(cross: Floats, powers: Floats, constant: float) -> Floats:
        numerator = np.linalg.norm(2 * cross + [constant, 0, 0, 0], axis=-1)
        return numerator / (powers.sum(axis=-1) + constant)

    a, b = image.astype(np.float64), truth.astype(np.float64)
    mean_a, mean_b = local(a), local(b)
    means, powers = product(mean_a, mean_b), mean_a**2 + mean_b**2
    colour = likeness(means, powers, SSIM_CONSTANTS[0])
    structure = likeness(local(product(a, b)) - means, local(a**2 + b**2) - powers, SSIM_CONSTANTS[1])
    return float(np.mean(colour * structure))


def lab(pixels: RGB) -> Floats:
    """CIELAB of (..., 3) sRGB pixels. Distances in it are ΔE (CIE76)."""
    return color.rgb2lab(pixels)


def lab_moments(pixels: RGB) -> Floats:
    """(2, 3): the mean and the SD of the CIELAB of (n, 3) pixels."""
    colours = lab(pixels[:: len(pixels) // LAB_PIXELS + 1])
    return np.array([colours.mean(axis=0), colours.std(axis=0)])


def colour_distance(first: Floats, second: Floats) -> float:
    """The mean ΔE between (..., 3) CIELAB colours."""
    return float(np.linalg.norm(first - second, axis=-1).mean())


def spread(colours: ArrayLike) -> float:
    """The mean ΔE from (n, 3) CIELAB colours to their mean."""
    points = np.asarray(colours, float)
    return colour_distance(points, points.mean(axis=0))


def speckle(image: RGB, tissue: Mask) -> float:
    """Colour noise: the RMS over `tissue` of CIELAB's a and b, less their blur."""
    chroma = lab(image)[..., 1:]
    fine = chroma - ndimage.gaussian_filter(chroma, SPECKLE_SIGMA, axes=(0, 1))
    return math.sqrt(np.sum(fine[tissue] ** 2) / max(tissue.sum(), 1))


def grey_correlation(before: RGB, after: RGB) -> float:
    """Of (n, 3) pixels. Tissue of one flat colour has no structure to lose."""
    source, output = before.mean(axis=1), after.mean(axis=1)
    if np.ptp(source) and np.ptp(output):
        return float(np.corrcoef(source, output)[0, 1])
    return 0.0 if np.ptp(source) else 1.0
