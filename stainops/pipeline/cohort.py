"""`--reference cohort`: fit a sample of the archive, and pin its most typical slide."""

import logging
import random
from functools import partial
from itertools import chain

from stainops.api import load_prior
from stainops.engine import Failure
from stainops.errors import SetupError
from stainops.pipeline.discover import Archive, discover
from stainops.pipeline.estimate import candidate
from stainops.pipeline.processing import engine_for
from stainops.settings import Settings
from stainops.stains.references import most_typical
from stainops.store.dataset import Manifest

log = logging.getLogger(__name__)

CANDIDATES = 200


def cohort_manifest(archive: Archive, settings: Settings) -> Manifest:
    recipe, jobs = settings.recipe(), discover(archive, {}, {}, settings).to_process
    if len(jobs) > CANDIDATES:
        jobs = random.Random(settings.seed).sample(jobs, CANDIDATES)
    prior = load_prior(recipe)
    with engine_for(settings) as engine:
        fit = partial(candidate, recipe=recipe, prior=prior, timeout=settings.task_timeout)
        ended = chain.from_iterable(engine.map(engine.actors(lambda: fit), jobs))
        fitted = [(job.slide.id, *result) for job, result in ended if not isinstance(result, Failure)]
    fitted.sort(key=lambda fit: fit[0])  # a tie must not depend on which ended first
    if not fitted:
        raise SetupError(f"no slide under {archive.source} could be fitted, so none can be the reference")
    # A slide with any doubt about it is taken only for want of another.
    ids, profiles, _ = zip(*([fit for fit in fitted if fit[2]] or fitted), strict=True)
    chosen = most_typical(profiles)
    log.info("The reference is %s, the most typical of %d slides", ids[chosen], len(ids))
    return Manifest(settings=recipe, reference=profiles[chosen], reference_origin=ids[chosen], prior=prior)
