"""`--reference cohort`: fit a sample of the archive, and pin its most typical slide."""

import logging
import random

from stainops.api import load_prior
from stainops.errors import SetupError
from stainops.pipeline.discover import Archive, discover
from stainops.pipeline.engine import Failure
from stainops.pipeline.estimate import candidate
from stainops.settings import Settings
from stainops.stains.references import most_typical
from stainops.store.dataset import Manifest

log = logging.getLogger(__name__)

CANDIDATES = 200


def cohort_manifest(archive: Archive, settings: Settings) -> Manifest:
    """Needs a cluster."""
    from stainops.pipeline.actors import ActorPool  # which imports Ray

    recipe, jobs = settings.recipe(), discover(archive, {}, {}, settings).to_process
    if len(jobs) > CANDIDATES:
        jobs = random.Random(settings.seed).sample(jobs, CANDIDATES)
    prior = load_prior(recipe)
    results = ActorPool().map(candidate, [(job, recipe, prior, settings.task_timeout) for job in jobs])
    fitted = [
        (job.slide.id, *fit) for job, fit in zip(jobs, results, strict=True) if not isinstance(fit, Failure)
    ]
    if not fitted:
        raise SetupError(f"no slide under {archive.source} could be fitted, so none can be the reference")
    # A slide with any doubt about it is taken only for want of another.
    ids, profiles, _ = zip(*([fit for fit in fitted if fit[2]] or fitted), strict=True)
    chosen = most_typical(profiles)
    log.info("The reference is %s, the most typical of %d slides", ids[chosen], len(ids))
    return Manifest(settings=recipe, reference=profiles[chosen], reference_origin=ids[chosen], prior=prior)
