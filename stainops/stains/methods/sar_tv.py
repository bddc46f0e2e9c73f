"""Two variants of the Bayesian model in `sg`, each with a different prior on the concentrations.

Simultaneous autoregression (SAR): Hidalgo-Gavira et al., IEEE Trans. Image Processing 29 (2020) 2026.
Total variation (TV): Pérez-Bueno et al., Digital Signal Processing 101 (2020) 102727.
"""

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.methods import sg
from stainops.stains.methods.stencils import SPECTRA, Flat, inner

LAPLACIAN_SPECTRUM = SPECTRA[:2].sum(axis=0) ** 2


def estimate_sar(sample: Sample, prior: Matrix) -> Estimate:
    return _SarPosterior(sample, prior).converge()


def estimate_tv(sample: Sample, prior: Matrix) -> Estimate:
    return _TvPosterior(sample, prior).converge()


class _SarPosterior(sg.Posterior):
    """The SG model with a Gaussian prior on the Laplacian of each concentration."""

    def smooth(self, stain: int, target: Flat, precision: float) -> Floats:
        image, laplacian = self.concentrations[stain], self.pairs.laplacian
        roughness = inner(curvature := laplacian(image), curvature) / self.count
        roughness += LAPLACIAN_SPECTRUM.mean() * self.pixel_variance[stain]
        smoothness = 1 / max(roughness, sg.MIN_NOISE)  # α
        weight = self.dtype(smoothness / precision)
        system = LinearOperator(
            (len(image),) * 2, lambda x: x + weight * laplacian(laplacian(x)), dtype=self.dtype
        )
        image[:], _ = cg(system, target, image, rtol=sg.SOLVE_TOLERANCE, maxiter=self.solve_steps)
        return smoothness * LAPLACIAN_SPECTRUM


class _TvPosterior(sg.Posterior):
    """The SG model with an isotropic total variation prior on each concentration."""

    def smooth(self, stain: int, target: Flat, precision: float) -> Floats:
        image, valid = self.concentrations[stain], self.pairs.valid[:2]  # right and down
        steps = [np.roll(image, -offset) - image for offset in self.pairs.offsets[:2]] * valid
        variance = float(self.difference_variance[stain, :2].sum())
        inverse_size = 1 / (float(self.epsilon) + np.sqrt((steps**2).sum(axis=0) / 2 + variance))  # η
        weights = np.zeros(self.pairs.valid.shape, self.dtype)
        weights[:2] = valid * inverse_size
        weights /= max(float(weights.sum() / self.pairs.counts[:2].sum()), 1e-6)  # α = 1 / mean(η)
        weights /= precision
        self.pairs.solve(image, target, weights, sg.SOLVE_TOLERANCE, self.solve_steps)
        return SPECTRA[:2].sum(axis=0)
