"""The table of methods. To add one, write its module, and name it here and in `settings.Method`."""

from collections.abc import Callable
from functools import partial

from stainops.stains.density import Estimate, Matrix, Sample
from stainops.stains.methods import acd, ica, macenko, ruifrok, scan, sg
from stainops.stains.methods.nmf import estimate_nmf, estimate_vahadane
from stainops.stains.methods.sar_tv import estimate_sar, estimate_tv

StainEstimator = Callable[[Sample], Estimate]


def estimators(prior: Matrix | None = None, p: float = 1) -> dict[str, StainEstimator]:
    """Every method by name. The Bayesian ones start from `prior`, or else from SCAN's of the same sample."""

    def bayesian(estimate: Callable[[Sample, Matrix], Estimate]) -> StainEstimator:
        return lambda sample: estimate(sample, scan.estimate(sample).matrix if prior is None else prior)

    return {
        "sg-l1": bayesian(partial(sg.estimate, p=p)),
        "sg-log": bayesian(partial(sg.estimate, p=sg.LOG)),
        "sar": bayesian(estimate_sar),
        "tv": bayesian(estimate_tv),
        "scan": scan.estimate,
        "macenko": macenko.estimate,
        "vahadane": estimate_vahadane,
        "nmf": estimate_nmf,
        "ica": ica.estimate,
        "acd": acd.estimate,
        "ruifrok": ruifrok.estimate,
    }
