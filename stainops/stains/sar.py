"""SG's model, with a Gaussian prior on the Laplacian of each concentration: a simultaneous autoregression.

Hidalgo-Gavira et al., IEEE Transactions on Image Processing 29 (2020) 2026.
"""

from scipy.sparse.linalg import LinearOperator, cg

from stainops.stains import sg
from stainops.stains.density import Floats
from stainops.stains.sample import Estimate, Matrix, Sample
from stainops.stains.stencils import SPECTRA, Flat, inner

SPECTRUM = SPECTRA[:2].sum(axis=0) ** 2  # of the Laplacian


class Posterior(sg.Posterior):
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


def estimate(sample: Sample, prior: Matrix) -> Estimate:
    return Posterior(sample, prior).settle()
