"""Super-Gaussian Bayesian colour deconvolution, by mean-field variational inference.

Pérez-Bueno et al., Computer Methods and Programs in Biomedicine 211 (2021) 106453. The updates are those
behind the authors' results, which differ from the printed ones in α and in the factor 4 of B.

The penalty on a concentration's differences is |t|^p / p, or log|t|, its limit, for p = 0.

Posterior mean concentrations under SG's prior, for stain vectors that are already known.

The fit's own α, the one behind the authors' results, is so small that its concentrations are all but the
pseudo-inverse's. With the vectors fixed they cannot collapse, so here α is as the paper prints it, shared
among the four filters. The noise is measured across the stains' plane, where there is nothing else.
"""

import numpy as np
from numpy.typing import NDArray

from stainops.stains.density import Estimate, Floats, Matrix, Sample
from stainops.stains.methods.stencils import SPECTRA, STEPS, Flat, Pairs, inner
from stainops.stains.vectors import angle, with_residual

LOG = 0.0
START_VARIANCE = 1e-4  # at zero, a unit prior would have infinite precision and never move
MIN_ITERATIONS, MAX_ITERATIONS = 5, 100
SETTLED_CHANGE = 1e-3  # |Δc|² / |c|²
SETTLED_DEGREES = 0.02
SOLVE_TOLERANCE, SOLVE_STEPS = 1e-5, 20
MIN_NOISE = 1e-10  # a variance; keeps β finite on an image that the model fits exactly


class Posterior:
    """The means and variances of the stain vectors and concentrations of a sample."""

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
        self.real = np.float32 if p == 1 else np.float64
        self.density: Flat = np.array(sample.density.reshape(-1, 3).T, self.real, order="C")  # Y
        self.density *= sample.tissue.ravel()
        self.energy = sum(inner(channel, channel) for channel in self.density)
        self.matrix = prior.copy()  # M
        self.concentrations: Flat = np.linalg.pinv(prior).astype(self.real) @ self.density  # C
        self.vector_variance = np.full(2, variance, float)  # σ
        self.pixel_variance = np.zeros(2)  # τ
        self.difference_variance = np.zeros((2, len(STEPS)))  # τ_v
        self.precision = 0.0  # β
        self.epsilon = 1e-6 * max(self.concentrations.sum(dtype=float) / (2 * self.count), 1e-3)

    def settle(self) -> Estimate:
        for iteration in range(1, MAX_ITERATIONS + 1):
            if self.iterate() and iteration >= MIN_ITERATIONS:
                return Estimate(self.matrix, iteration)
        return Estimate(self.matrix, MAX_ITERATIONS, converged=False)

    def iterate(self) -> bool:
        """Update everything once, and say whether it has all settled."""
        matrix, concentrations = self.matrix.copy(), self.concentrations.copy()
        gram = np.array([[inner(a, b) for b in concentrations] for a in concentrations])
        pull = np.array([[inner(channel, stain) for stain in concentrations] for channel in self.density])
        moments = gram + np.diag(self.count * self.pixel_variance)
        misfit = self.energy - 2 * np.sum(matrix * pull) + np.sum(matrix.T @ matrix * moments)
        misfit += 3 * self.vector_variance @ moments.diagonal()
        self.precision = 1 / max(misfit / (3 * self.count), MIN_NOISE)
        self._update_vectors(moments, pull)
        for stain in range(2):
            self._update_concentration(stain)
        concentrations -= self.concentrations
        change = np.array([inner(row, row) for row in concentrations])
        still = np.all(change <= SETTLED_CHANGE * gram.diagonal())
        return bool(still and angle(matrix, self.matrix).max() < SETTLED_DEGREES)

    def _update_vectors(self, moments: Matrix, pull: Matrix) -> None:
        spread = np.sum((self.matrix - self.prior) ** 2, axis=0) + 3 * self.vector_variance
        tie = 3 / np.maximum(spread, 1e-30)  # γ
        for stain, other in ((0, 1), (1, 0)):
            variance = 1 / (self.precision * moments[stain, stain] + tie[stain])
            evidence = pull[:, stain] - moments[stain, other] * self.matrix[:, other]
            vector = variance * (self.precision * evidence + tie[stain] * self.prior[:, stain])
            length = max(float(np.linalg.norm(vector)), 1e-30)
            self.matrix[:, stain], self.vector_variance[stain] = vector / length, variance / length**2

    def _update_concentration(self, stain: int) -> None:
        vector, other = self.matrix[:, stain], 1 - stain
        power = vector @ vector + 3 * self.vector_variance[stain]  # q
        # Both sides of the system are divided by βq.
        target = (vector / power).astype(self.real) @ self.density
        target -= self.real(vector @ self.matrix[:, other] / power) * self.concentrations[other]
        spectrum = 4 * self.precision * power + self.smooth(stain, target, self.precision * power)  # B
        self.pixel_variance[stain] = np.mean(1 / spectrum)
        self.difference_variance[stain] = np.mean(SPECTRA / spectrum, axis=1)

    def smooth(self, stain: int, target: Flat, precision: float) -> Floats:
        """Move a concentration to its mean, given a `target` of that precision. Gives the prior's power."""
        image = self.concentrations[stain]
        weights = self.pairs.weights(image, self.difference_variance[stain], self.epsilon, self.p)  # η
        mean_weight = np.maximum(weights.sum(axis=1) / self.pairs.counts, 1e-30)
        sparsity = 1 / mean_weight + (self.p == LOG)  # α
        weights *= np.minimum(sparsity / precision, 1e30).astype(self.real)[:, None]
        self.pairs.solve(image, target, weights, SOLVE_TOLERANCE, self.solve_steps)
        return (sparsity * mean_weight) @ SPECTRA


def estimate(sample: Sample, prior: Matrix, p: float = 1) -> Estimate:
    """One matrix for all of the sample's patches. The data decide its plane, the prior the rest."""
    return Posterior(sample, prior, p).settle()


ITERATIONS = 10


def denoise(sample: Sample, matrix: Matrix, p: float = 1) -> NDArray[np.float32]:
    """(patch, y, x, 2) concentrations. `p` is the penalty's exponent, and 0 for log."""
    densities = sample.density.reshape(-1, 3).T * sample.tissue.ravel()
    *amounts, residual = (np.linalg.inv(with_residual(matrix)) @ densities).astype(np.float32)
    noise = max(inner(residual, residual) / np.count_nonzero(sample.tissue), MIN_NOISE)  # 1 / β
    targets = (matrix.T @ densities).astype(np.float32)
    overlap = np.float32(matrix[:, 0] @ matrix[:, 1])
    pairs = Pairs.within(sample.tissue)
    variances = np.full((2, len(STEPS)), noise)  # τ_v
    for _ in range(ITERATIONS):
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
