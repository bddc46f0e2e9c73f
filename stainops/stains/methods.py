"""The table of methods. To add one, write its module, and name it here and in `settings.Method`."""

from collections.abc import Callable
from functools import partial

from stainops.stains import acd, macenko, nmf, ruifrok, scan, sg, vahadane
from stainops.stains.sample import Estimate, Matrix, Sample

Estimator = Callable[[Sample], Estimate]


def estimators(prior: Matrix | None = None, p: float = 1) -> dict[str, Estimator]:
    """Every method by name. `prior` and `p` are SG's; with no prior, it takes SCAN's of the same sample."""
    return {
        "sg-l1": partial(_sg, prior=prior, p=p),
        "sg-log": partial(_sg, prior=prior, p=sg.LOG),
        "scan": scan.estimate,
        "macenko": macenko.estimate,
        "vahadane": vahadane.estimate,
        "nmf": nmf.estimate,
        "acd": acd.estimate,
        "ruifrok": ruifrok.estimate,
    }


def _sg(sample: Sample, prior: Matrix | None, p: float) -> Estimate:
    return sg.estimate(sample, scan.estimate(sample).matrix if prior is None else prior, p)
