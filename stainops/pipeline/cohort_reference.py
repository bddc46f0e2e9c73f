"""`--reference cohort`: fit a sample of the archive, and pin its most typical slide."""

import logging
import random
from functools import partial
from itertools import chain

from stainops.api import load_prior
from stainops.engine import Failure
from stainops.errors import SetupError
from stainops.pipeline.backlog import Job
from stainops.pipeline.estimate import first_record, opened_in_time
from stainops.pipeline.processing import engine_for
from stainops.settings import Settings
from stainops.slides.fitting import assess
from stainops.slides.stain_doubt import stain_doubts
from stainops.slides.stain_names import is_he
from stainops.stains.profile import StainProfile
from stainops.stains.references import most_typical
from stainops.store.dataset import Manifest
from stainops.store.holds import STAIN_CLUES
from stainops.store.records import Record

log = logging.getLogger(__name__)

CANDIDATES = 200


def cohort_manifest(jobs: list[Job], settings: Settings) -> Manifest:
    recipe = settings.recipe()
    if len(jobs) > CANDIDATES:
        jobs = random.Random(settings.seed).sample(jobs, CANDIDATES)
    prior = load_prior(recipe)
    with engine_for(settings) as engine:
        assessors = engine.actors(lambda: partial(_candidate, settings=settings, prior=prior))
        ended = chain.from_iterable(engine.map(assessors, jobs))
        fitted = [result for _, result in ended if not isinstance(result, Failure)]
    fitted.sort(key=lambda fit: fit.slide_id)  # a tie must not depend on which ended first
    doubts = stain_doubts(*([getattr(fit, clue) for fit in fitted] for clue in STAIN_CLUES))
    if not (fitted := [fit for fit, doubt in zip(fitted, doubts, strict=True) if not doubt]):
        raise SetupError("no slide is surely H&E and could be fitted, so none can be the reference")
    # A slide with a flag is taken only for want of another.
    fitted = [fit for fit in fitted if not fit.flags] or fitted
    chosen = fitted[most_typical([fit.profile for fit in fitted if fit.profile])]
    assert chosen.profile
    log.info("The reference is %s, the most typical of %d slides", chosen.slide_id, len(fitted))
    return Manifest(settings=recipe, reference=chosen.profile, reference_origin=chosen.slide_id, prior=prior)


def _candidate(job: Job, settings: Settings, prior: StainProfile | None) -> Record:
    slide = opened_in_time(job, settings.task_timeout)
    assessment = assess(slide, settings.recipe(), prior, known_he=is_he(job.description.stain))
    return first_record(job, job.identity).replace(
        profile=assessment.profile, flags=assessment.flags, stain_evidence=assessment.stain_evidence
    )
