"""One recipe and one reference for the life of a dataset.

`--reference cohort`: fit a sample of the archive, and pin its most typical slide.
"""

import logging
import random
import re
from functools import partial
from itertools import chain

import numpy as np

from stainops.api import load_prior, load_profile
from stainops.archive.triage import FileKind, triage
from stainops.engine import Failure, open_engine
from stainops.errors import SetupError, StainopsError
from stainops.pipeline.backlog import Job
from stainops.pipeline.discover import Archive, list_archive
from stainops.pipeline.estimate import first_record, opened_in_time
from stainops.settings import LEDGER_FOLDER, Recipe, Settings
from stainops.slides.fitting import assess
from stainops.slides.stain_check import is_he, stain_doubts
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import StainProfile, built_in, most_typical
from stainops.storage import Location
from stainops.storage.location import CREDENTIALS_IN_URL
from stainops.store import upgrades
from stainops.store.dataset import Manifest
from stainops.store.index import STAIN_CLUES
from stainops.store.ledger import Ledger
from stainops.store.records import Record
from stainops.store.tables import read_slides

COHORT = "cohort"
FORGOTTEN = "forgotten"  # in place of a reference that `stainops forget` removed; its profile stays
_NAMED = {"reference": (None, COHORT), "prior": ("scan", "ruifrok")}  # any other value is a file
_OUR_FILES = ("slides.parquet", "centres.parquet", "report.html")


def preflight(source: Location, dest: Location, settings: Settings) -> tuple[Archive, Manifest | None]:
    """List the archive, and find the manifest that DEST has or is to have. Writes nothing.

    There is none yet if the reference has to be chosen from the cohort, which takes a cluster.
    """
    _check_no_credentials(settings)
    _check_places(source, dest)
    if not (manifest := binding(dest, settings)):
        _check_vacant(dest, source)
    return list_archive(source, dest, settings), manifest or _new_manifest(settings)


def binding(dest: Location, settings: Settings, checked: Manifest | None = None) -> Manifest | None:
    """DEST's manifest, if it binds: it does once a slide has been made with it. A conflict is refused."""
    manifest = Manifest.read(dest)
    if manifest and manifest != checked:
        try:
            _check_recipe(settings.recipe(manifest.settings), manifest, dest)
            _check_outputs(settings, manifest, dest)
        except SetupError:
            has_output = any(row.has_output for row in read_slides(dest) or ())
            if has_output or any((dest / "slides").entries()) or any(Ledger(dest).slides.entries()):
                raise
            return None
    return manifest


def with_outputs(manifest: Manifest, settings: Settings) -> Manifest:
    """The manifest, with the outputs that this run asks for, and with its word on small slides."""
    outputs = settings.recipe(manifest.settings).outputs
    return manifest.replace(
        settings=manifest.settings.replace(outputs=outputs),
        small_slides=manifest.small_slides or settings.small_slides,
    )


def stand_in(settings: Settings) -> Manifest:
    """For what does not depend on which slide the cohort will choose as its reference."""
    return Manifest(settings=settings.recipe(), reference=built_in(settings.method), reference_origin="")


def _check_no_credentials(settings: Settings) -> None:
    """First of all, because settings are stored and later messages repeat them."""
    for name in ("reference", "prior", "table", "patches", "moved_from", "address"):
        values = getattr(settings, name)
        urls = values if isinstance(values, tuple) else [values or ""]
        if any(re.search(CREDENTIALS_IN_URL, url) for url in urls):
            raise SetupError(
                f"{name}: a URL must not hold credentials or a query; set them in the environment"
            )


def _check_places(source: Location, dest: Location) -> None:
    """Sources are never written to."""
    key = source.resolved.key_under(dest.resolved)
    if dest.is_local and dest.entry():
        raise SetupError(f"DEST {dest} is a file; give a folder")
    if dest == source and dest.shares_store_with(source):
        raise SetupError(f"SOURCE and DEST are both {dest}; give DEST a folder of its own")
    if key and key.partition("/")[0] in ("slides", "tiff", "features", LEDGER_FOLDER):
        raise SetupError(f"DEST {dest} would write into SOURCE {source}; give DEST a folder of its own")


def _check_vacant(dest: Location, source: Location) -> None:
    for entry in dest.each(Location.entry, [dest / name for name in _OUR_FILES]):
        if entry and not (dest / "dataset.json").entry():
            raise SetupError(f"{dest} has a {entry.location.name} but no dataset.json; give an empty DEST")
    if dest.resolved.key_under(source.resolved):  # DEST is left out of the listing
        keys = [entry.location.key_under(dest) or "" for entry in dest.entries()]
        if slides := [key for key, kind in triage(keys) if kind is FileKind.SLIDE]:
            raise SetupError(f"DEST {dest} holds slides of SOURCE, such as {slides[0]}; give an empty DEST")


def _new_manifest(settings: Settings) -> Manifest | None:
    recipe = settings.recipe()
    prior = load_prior(recipe)
    if recipe.reference == COHORT:
        return None
    if recipe.reference is None:
        reference, origin = built_in(recipe.method), "built-in"
    else:
        reference, origin = _load("reference", recipe.reference, recipe, prior), _origin(recipe.reference)
    recipe = recipe.replace(match=ColourMap(reference, reference, settings.match).match)
    return Manifest(settings=recipe, reference=reference, reference_origin=origin, prior=prior)


def _check_recipe(recipe: Recipe, manifest: Manifest, dest: Location) -> None:
    """Refuse a run that would mix settings or references, and name every difference."""
    ours, theirs = (one.model_dump(exclude={"outputs"}) for one in (recipe, manifest.settings))
    if manifest.reference_origin == FORGOTTEN:
        ours["reference"] = theirs["reference"] = None
    files = [name for name, named in _NAMED.items() if ours[name] not in named and theirs[name] not in named]
    differences = [
        f"{name} {_shown(theirs[name])}, not {_shown(ours[name])}"
        for name in ours
        if name not in files and ours[name] != theirs[name]
    ]
    if not differences:
        differences = [
            f"{name} {theirs[name]}, whose profile is not that of {ours[name]} as it is now"
            for name in files
            if not _gives_stored(name, recipe, manifest)
        ]
    if differences:
        raise SetupError(
            f"{dest} was made with {'; '.join(differences)}. Use the same settings, or a new DEST"
        )


def _check_outputs(settings: Settings, manifest: Manifest, dest: Location) -> None:
    stored, wanted = manifest.settings.outputs, settings.recipe(manifest.settings).outputs
    if (unwanted := [output for output in stored if output not in wanted]) and not settings.delete_outputs:
        raise SetupError(
            f"{dest} has {' and '.join(unwanted)}, which --outputs leaves out. To keep what it has, give "
            f"--outputs {','.join(sorted({*stored, *wanted}))}; to delete those pixels, add --delete-outputs"
        )


def _gives_stored(name: str, recipe: Recipe, manifest: Manifest) -> bool:
    """Files are compared by the profile they give. One that is gone, or unchanged, is not needed again."""
    url, stored = getattr(recipe, name), getattr(manifest, name)
    origin = _origin(url)
    if origin == manifest.reference_origin or (not origin and url == getattr(manifest.settings, name)):
        return True
    profile = _load(name, url, recipe, manifest.prior)
    parts = [(getattr(profile, part), getattr(stored, part)) for part in ("matrix", "p99", "structures")]
    limit = upgrades.refit_tolerance(stored, url)
    return all(
        then is None or (now is not None and np.allclose(now, then, atol=limit)) for now, then in parts
    )


def _origin(url: str) -> str:
    entry = Location.parse(url).entry()
    return f"{entry.location.url} (version {entry.version})" if entry else ""


def _load(role: str, url: str, recipe: Recipe, prior: StainProfile | None) -> StainProfile:
    try:
        return load_profile(url, recipe, prior)
    except StainopsError as error:
        raise SetupError(f"cannot use {url} as the {role}: {error}") from None


def _shown(value: object) -> str:
    return "left to its default" if value is None else str(value)


log = logging.getLogger(__name__)

CANDIDATES = 200


def cohort_manifest(jobs: list[Job], settings: Settings) -> Manifest:
    recipe = settings.recipe()
    if len(jobs) > CANDIDATES:
        jobs = random.Random(settings.seed).sample(jobs, CANDIDATES)
    prior = load_prior(recipe)
    with open_engine(settings) as engine:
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
