"""SG's model, with an isotropic total-variation prior on each concentration.

Pérez-Bueno et al., Digital Signal Processing 101 (2020) 102727.
"""

import numpy as np

from stainops.stains import sg
from stainops.stains.density import Floats
from stainops.stains.sample import Estimate, Matrix, Sample
from stainops.stains.stencils import SPECTRA, Flat


class Posterior(sg.Posterior):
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


def estimate(sample: Sample, prior: Matrix) -> Estimate:
    return Posterior(sample, prior).settle()
