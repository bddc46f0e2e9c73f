"""SG's model, with a Gaussian prior on the Laplacian of each concentration: a simultaneous autoregression.

Hidalgo-Gavira et al., IEEE Transactions on Image Processing 29 (2020) 2026.

SG's model, with an isotropic total-variation prior on each concentration.

Pérez-Bueno et al., Digital Signal Processing 101 (2020) 102727.
"""

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.methods import sg
from stainops.stains.methods.stencils import SPECTRA, Flat, inner

SPECTRUM = SPECTRA[:2].sum(axis=0) ** 2  # of the Laplacian


class SarPosterior(sg.Posterior):
    def smooth(self, stain: int, target: Flat, precision: float) -> Floats:
        image, laplacian = self.concentrations[stain], self.pairs.laplacian
        roughness = inner(curvature := laplacian(image), curvature) / self.count
        smoothness = 1 / max(roughness + SPECTRUM.mean() * self.pixel_variance[stain], sg.MIN_NOISE)  # α
        weight = self.real(smoothness / precision)
        system = LinearOperator(
            (len(image),) * 2, lambda x: x + weight * laplacian(laplacian(x)), dtype=self.real
        )
        image[:], _ = cg(system, target, image, rtol=sg.SOLVE_TOLERANCE, maxiter=self.solve_steps)
        return smoothness * SPECTRUM


def estimate_sar(sample: Sample, prior: Matrix) -> Estimate:
    return SarPosterior(sample, prior).settle()


class TvPosterior(sg.Posterior):
    def smooth(self, stain: int, target: Flat, precision: float) -> Floats:
        image, valid = self.concentrations[stain], self.pairs.valid[:2]  # right and down
        steps = [np.roll(image, -offset) - image for offset in self.pairs.offsets[:2]] * valid
        variance = float(self.difference_variance[stain, :2].sum())
        inverse_size = 1 / (float(self.epsilon) + np.sqrt((steps**2).sum(axis=0) / 2 + variance))  # η
        weights = np.zeros(self.pairs.valid.shape, self.real)
        weights[:2] = valid * inverse_size
        weights /= max(float(weights.sum() / self.pairs.counts[:2].sum()), 1e-6)  # α = 1 / mean(η)
        weights /= precision
        self.pairs.solve(image, target, weights, sg.SOLVE_TOLERANCE, self.solve_steps)
        return SPECTRA[:2].sum(axis=0)


def estimate_tv(sample: Sample, prior: Matrix) -> Estimate:
    return TvPosterior(sample, prior).settle()
