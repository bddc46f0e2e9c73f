"""The table of methods. To add one, write its module, and name it here and in `settings.Method`."""

from collections.abc import Callable
from functools import partial

from stainops.stains import acd, ica, macenko, nmf, ruifrok, sar, scan, sg, tv, vahadane
from stainops.stains.sample import Estimate, Matrix, Sample

StainEstimator = Callable[[Sample], Estimate]


def estimators(prior: Matrix | None = None, p: float = 1) -> dict[str, StainEstimator]:
    """Every method by name. The Bayesian ones start from `prior`, or else from SCAN's of the same sample."""

    def bayesian(estimate: Callable[[Sample, Matrix], Estimate]) -> StainEstimator:
        return lambda sample: estimate(sample, scan.estimate(sample).matrix if prior is None else prior)

    return {
        "sg-l1": bayesian(partial(sg.estimate, p=p)),
        "sg-log": bayesian(partial(sg.estimate, p=sg.LOG)),
        "sar": bayesian(sar.estimate),
        "tv": bayesian(tv.estimate),
        "scan": scan.estimate,
        "macenko": macenko.estimate,
        "vahadane": vahadane.estimate,
        "nmf": nmf.estimate,
        "ica": ica.estimate,
        "acd": acd.estimate,
        "ruifrok": ruifrok.estimate,
    }
