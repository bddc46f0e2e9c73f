"""Super-Gaussian (SG) Bayesian colour deconvolution, by mean-field variational inference.

The optical densities are modelled as Y = MC plus Gaussian noise of precision β. The stain vectors M have a
Gaussian prior around a given matrix. Differences t between neighbouring concentrations C have the penalty
|t|^p / p, or its limit log|t| for p = 0. `estimate` infers M, and `denoise` infers C for a known M.

Pérez-Bueno et al., Computer Methods and Programs in Biomedicine 211 (2021) 106453. Comments give the paper's
symbols. The updates are those behind the authors' results, which differ from the printed ones in α and in the
factor 4 of B.
"""

import numpy as np
from numpy.typing import NDArray

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.methods.stencils import SPECTRA, STEPS, Flat, Pairs, inner
from stainops.stains.vectors import angle, with_residual

LOG = 0.0  # the value of p that selects the log penalty
START_VARIANCE = 1e-4  # At zero, a prior of unit length would have infinite precision and never move.
MIN_ITERATIONS, MAX_ITERATIONS = 5, 100
DENOISE_ITERATIONS = 10
CONVERGED_CHANGE = 1e-3  # |Δc|² / |c|²
CONVERGED_DEGREES = 0.02
SOLVE_TOLERANCE, SOLVE_STEPS = 1e-5, 20
MIN_NOISE = 1e-10  # This least variance keeps β finite on an image that the model fits exactly.


def estimate(sample: Sample, prior: Matrix, p: float = 1) -> Estimate:
    """Estimate one stain matrix jointly for all crops of a sample.

    The data determine the plane of the two vectors, and the (3, 2) `prior` where they lie within it.
    """
    return Posterior(sample, prior, p).converge()


class Posterior:
    """The variational posterior of a sample: means and variances of its stain vectors and concentrations."""

    def __init__(
        self,
        sample: Sample,
        prior: Matrix,
        p: float = 1,
        *,
        variance: float = START_VARIANCE,
        solve_steps: int = SOLVE_STEPS,
    ) -> None:
        self.prior, self.p, self.solve_steps = prior, p, solve_steps
        self.pairs = Pairs.within(sample.tissue)
        self.count = np.count_nonzero(sample.tissue)
        # Below p = 1 the weights span too many orders of magnitude for single precision.
        self.dtype = np.float32 if p == 1 else np.float64
        self.density: Flat = np.array(sample.density.reshape(-1, 3).T, self.dtype, order="C")  # Y
        self.density *= sample.tissue.ravel()
        self.energy = sum(inner(channel, channel) for channel in self.density)
        self.matrix = prior.copy()  # M
        self.concentrations: Flat = np.linalg.pinv(prior).astype(self.dtype) @ self.density  # C
        self.vector_variance = np.full(2, variance, float)  # σ
        self.pixel_variance = np.zeros(2)  # τ
        self.difference_variance = np.zeros((2, len(STEPS)))  # τ_v
        self.precision = 0.0  # β
        self.epsilon = 1e-6 * max(self.concentrations.sum(dtype=float) / (2 * self.count), 1e-3)

    def converge(self) -> Estimate:
        """Iterate until convergence, at most `MAX_ITERATIONS` times, and return the mean stain matrix."""
        for iteration in range(1, MAX_ITERATIONS + 1):
            if self.iterate() and iteration >= MIN_ITERATIONS:
                return Estimate(self.matrix, iteration)
        return Estimate(self.matrix, MAX_ITERATIONS, converged=False)

    def iterate(self) -> bool:
        """Update the noise, the vectors and the concentrations once, and return whether they converged."""
        matrix, concentrations = self.matrix.copy(), self.concentrations.copy()
        gram = np.array([[inner(a, b) for b in concentrations] for a in concentrations])
        correlation = np.array([[inner(y, c) for c in concentrations] for y in self.density])
        moments = gram + np.diag(self.count * self.pixel_variance)
        misfit = self.energy - 2 * np.sum(matrix * correlation) + np.sum(matrix.T @ matrix * moments)
        misfit += 3 * self.vector_variance @ moments.diagonal()
        self.precision = 1 / max(misfit / (3 * self.count), MIN_NOISE)
        self._update_vectors(moments, correlation)
        for stain in range(2):
            self._update_concentration(stain)
        concentrations -= self.concentrations
        change = np.array([inner(row, row) for row in concentrations])
        is_steady = np.all(change <= CONVERGED_CHANGE * gram.diagonal())
        return bool(is_steady and angle(matrix, self.matrix).max() < CONVERGED_DEGREES)

    def _update_vectors(self, moments: Matrix, correlation: Matrix) -> None:
        spread = np.sum((self.matrix - self.prior) ** 2, axis=0) + 3 * self.vector_variance
        prior_precision = 3 / np.maximum(spread, 1e-30)  # γ
        for stain, other in ((0, 1), (1, 0)):
            variance = 1 / (self.precision * moments[stain, stain] + prior_precision[stain])
            evidence = correlation[:, stain] - moments[stain, other] * self.matrix[:, other]
            vector = variance * (self.precision * evidence + prior_precision[stain] * self.prior[:, stain])
            length = max(float(np.linalg.norm(vector)), 1e-30)
            self.matrix[:, stain], self.vector_variance[stain] = vector / length, variance / length**2

    def _update_concentration(self, stain: int) -> None:
        vector, other = self.matrix[:, stain], 1 - stain
        power = vector @ vector + 3 * self.vector_variance[stain]  # q
        # Both sides of the system are divided by βq.
        target = (vector / power).astype(self.dtype) @ self.density
        target -= self.dtype(vector @ self.matrix[:, other] / power) * self.concentrations[other]
        spectrum = 4 * self.precision * power + self.smooth(stain, target, self.precision * power)  # B
        self.pixel_variance[stain] = np.mean(1 / spectrum)
        self.difference_variance[stain] = np.mean(SPECTRA / spectrum, axis=1)

    def smooth(self, stain: int, target: Flat, precision: float) -> Floats:
        """Update one stain's concentrations to their posterior mean, and return the prior's power spectrum.

        `target` is the estimate from the data alone, and `precision` is its precision. Subclasses override
        this method to use another prior.
        """
        image = self.concentrations[stain]
        weights = self.pairs.weights(image, self.difference_variance[stain], self.epsilon, self.p)  # η
        mean_weight = np.maximum(weights.sum(axis=1) / self.pairs.counts, 1e-30)
        sparsity = 1 / mean_weight + (self.p == LOG)  # α
        weights *= np.minimum(sparsity / precision, 1e30).astype(self.dtype)[:, None]
        self.pairs.solve(image, target, weights, SOLVE_TOLERANCE, self.solve_steps)
        return (sparsity * mean_weight) @ SPECTRA


def denoise(sample: Sample, matrix: Matrix, p: float = 1) -> NDArray[np.float32]:
    """Return the (crop, y, x, 2) posterior mean concentrations of a sample whose stain matrix is known.

    `p` is the exponent of the penalty, or 0 for log.

    The α that `estimate` uses is so small that its concentrations nearly equal the pseudo-inverse's. Fixed
    vectors cannot collapse, so here α is as the paper prints it, divided among the four filters. The noise is
    measured perpendicular to the stains' plane, where there is no signal.
    """
    densities = sample.density.reshape(-1, 3).T * sample.tissue.ravel()
    *amounts, residual = (np.linalg.inv(with_residual(matrix)) @ densities).astype(np.float32)
    noise = max(inner(residual, residual) / np.count_nonzero(sample.tissue), MIN_NOISE)  # 1 / β
    targets = (matrix.T @ densities).astype(np.float32)
    overlap = np.float32(matrix[:, 0] @ matrix[:, 1])
    pairs = Pairs.within(sample.tissue)
    variances = np.full((2, len(STEPS)), noise)  # τ_v
    for _ in range(DENOISE_ITERATIONS):
        for stain, other in ((0, 1), (1, 0)):
            inverse_sizes = pairs.weights(amounts[stain], variances[stain], 0, p=1)  # 1 / u
            powers = np.power(inverse_sizes, -p, out=np.zeros_like(inverse_sizes), where=pairs.valid)
            sparsity = pairs.counts / np.maximum(powers.sum(axis=1), 1e-6) / len(STEPS)  # α
            weights = (noise * sparsity[:, None]).astype(np.float32) * inverse_sizes ** (2 - p)  # αη / β
            target = targets[stain] - overlap * amounts[other]
            pairs.solve(amounts[stain], target, weights, SOLVE_TOLERANCE, SOLVE_STEPS)
            spectrum = 1 + (weights.sum(axis=1) / pairs.counts) @ SPECTRA
            variances[stain] = noise * np.mean(SPECTRA / spectrum, axis=1)
    return np.stack(amounts, axis=-1).reshape(*sample.tissue.shape, 2)
