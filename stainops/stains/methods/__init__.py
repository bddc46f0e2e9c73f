"""The stain separation methods. Each estimates a stain matrix from a sample of a slide.

To add one, write its module, and add its name both to the table here and to `settings.Method`. The names are
listed twice so that the command line can start without importing Numba.
"""

from collections.abc import Callable
from functools import partial

from stainops.stains.density import Estimate, Matrix, Sample
from stainops.stains.methods import acd, ica, macenko, nmf, ruifrok, sar_tv, scan, sg

StainEstimator = Callable[[Sample], Estimate]


def estimators(prior: Matrix | None = None, p: float = 1) -> dict[str, StainEstimator]:
    """Return the estimator of every method, by the method's name.

    The Bayesian methods use the (3, 2) matrix `prior`, or by default SCAN's estimate for the same sample. `p`
    is the exponent of the penalty of "sg-l1".
    """

    def bayesian(estimate: Callable[[Sample, Matrix], Estimate]) -> StainEstimator:
        return lambda sample: estimate(sample, scan.estimate(sample).matrix if prior is None else prior)

    return {
        "sg-l1": bayesian(partial(sg.estimate, p=p)),
        "sg-log": bayesian(partial(sg.estimate, p=sg.LOG)),
        "sar": bayesian(sar_tv.estimate_sar),
        "tv": bayesian(sar_tv.estimate_tv),
        "scan": scan.estimate,
        "macenko": macenko.estimate,
        "vahadane": partial(nmf.estimate, sparsity=nmf.VAHADANE_SPARSITY),
        "nmf": nmf.estimate,
        "ica": ica.estimate,
        "acd": acd.estimate,
        "ruifrok": ruifrok.estimate,
    }
