"""The choice of a dataset's recipe and reference, and the checks that a run must pass before it writes.

A dataset has one recipe and one reference for its whole life, and a run that asks for others is refused. With
`--reference cohort`, a sample of the archive is fitted, and its most typical slide is the reference.
"""

import logging
import random
import re
from functools import partial
from itertools import chain

import numpy as np

from stainops.api import load_prior, load_profile
from stainops.archive.triage import FileKind, triage
from stainops.errors import SetupError, StainopsError
from stainops.pipeline.backlog import Job
from stainops.pipeline.discover import Archive, list_archive
from stainops.settings import LEDGER_FOLDER, Recipe, Settings
from stainops.slides.fitting import assess
from stainops.slides.stain_check import is_he, stain_doubts
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import StainProfile, built_in_reference, most_typical_index
from stainops.storage import Location
from stainops.storage.location import CREDENTIALS_IN_URL
from stainops.store import upgrades
from stainops.store.dataset import Manifest
from stainops.store.index import STAIN_CHECK_FIELDS
from stainops.store.ledger import Ledger
from stainops.store.records import Record
from stainops.store.tables import read_slides

log = logging.getLogger(__name__)

_COHORT = "cohort"
FORGOTTEN = "forgotten"
"""The `reference_origin` once `stainops forget` has removed the reference slide. Its profile stays."""
_KEYWORDS = {"reference": (None, _COHORT), "prior": ("scan", "ruifrok")}  # Any other value names a file.
_SUMMARY_FILES = ("slides.parquet", "centres.parquet", "report.html")
_MAX_CANDIDATES = 200


def preflight(source: Location, dest: Location, settings: Settings) -> tuple[Archive, Manifest | None]:
    """Check a run's settings and paths, and return the listed archive and the manifest (dataset.json).

    Nothing is written. The manifest is the one that DEST has, or else a new one. It is None if the reference
    is still to be chosen from the cohort, which needs a cluster.
    """
    _check_no_credentials(settings)
    _check_no_overlap(source, dest)
    if not (manifest := binding_manifest(dest, settings)):
        _check_dest_is_free(dest, source)
    return list_archive(source, dest, settings), manifest or _new_manifest(settings)


def binding_manifest(dest: Location, settings: Settings, checked: Manifest | None = None) -> Manifest | None:
    """Return DEST's manifest, or None if it has none or the run may replace it.

    If the settings conflict with the manifest, `SetupError` is raised, unless no slide has been made with it
    yet. A manifest that equals `checked` is not checked again.
    """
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


def with_run_options(manifest: Manifest, settings: Settings) -> Manifest:
    """Return the manifest with the options that a run may change: its outputs and --small-slides."""
    outputs = settings.recipe(manifest.settings).outputs
    return manifest.replace(
        settings=manifest.settings.replace(outputs=outputs),
        small_slides=manifest.small_slides or settings.small_slides,
    )


def provisional_manifest(settings: Settings) -> Manifest:
    """Return a manifest with the built-in reference, for work that precedes the choice of the real one."""
    return Manifest(
        settings=settings.recipe(), reference=built_in_reference(settings.method), reference_origin=""
    )


def cohort_manifest(jobs: list[Job], settings: Settings) -> Manifest:
    """Fit a sample of the slides, and return a manifest with the most typical as its reference."""
    from stainops.engine import Failure, open_engine  # A run with nothing to do must not load the engine.

    recipe = settings.recipe()
    if len(jobs) > _MAX_CANDIDATES:
        jobs = random.Random(settings.seed).sample(jobs, _MAX_CANDIDATES)
    prior = load_prior(recipe)
    with open_engine(settings) as engine:
        assessors = engine.actors(lambda: partial(_fit_candidate, settings=settings, prior=prior))
        ended = chain.from_iterable(engine.map(assessors, jobs))
        fitted = [result for _, result in ended if not isinstance(result, Failure)]
    fitted.sort(key=lambda fit: fit.slide_id)  # A tie must not depend on which slide finished first.
    doubts = stain_doubts(*([getattr(fit, clue) for fit in fitted] for clue in STAIN_CHECK_FIELDS))
    if not (fitted := [fit for fit, doubt in zip(fitted, doubts, strict=True) if not doubt]):
        raise SetupError("no slide could be fitted and is clearly H&E, so none can be the reference")
    # A flagged slide is chosen only if all are flagged.
    fitted = [fit for fit in fitted if not fit.flags] or fitted
    chosen = fitted[most_typical_index([fit.profile for fit in fitted if fit.profile])]
    assert chosen.profile
    log.info("The reference is %s, the most typical of %d slides", chosen.slide_id, len(fitted))
    return Manifest(settings=recipe, reference=chosen.profile, reference_origin=chosen.slide_id, prior=prior)


def _fit_candidate(job: Job, settings: Settings, prior: StainProfile | None) -> Record:
    from stainops.pipeline.estimate import initial_record, open_with_timeout  # This loads the engine too.

    slide = open_with_timeout(job, settings.task_timeout)
    assessment = assess(slide, settings.recipe(), prior, known_he=is_he(job.description.stain))
    return initial_record(job, job.identity).replace(
        profile=assessment.profile, flags=assessment.flags, stain_evidence=assessment.stain_evidence
    )


def _check_no_credentials(settings: Settings) -> None:
    """Raise if a URL holds credentials. This runs first, as settings are stored and appear in messages."""
    for name in ("reference", "prior", "table", "patches", "moved_from", "address"):
        values = getattr(settings, name)
        urls = values if isinstance(values, tuple) else [values or ""]
        if any(re.search(CREDENTIALS_IN_URL, url) for url in urls):
            raise SetupError(
                f"{name}: a URL must not hold credentials or a query; set them in the environment"
            )


def _check_no_overlap(source: Location, dest: Location) -> None:
    """Raise if DEST is a file, or if writing it would write into SOURCE."""
    key = source.resolved.path_under(dest.resolved)
    if dest.is_local and dest.entry():
        raise SetupError(f"DEST {dest} is a file; give a folder")
    if dest == source and dest.shares_store_with(source):
        raise SetupError(f"SOURCE and DEST are both {dest}; give DEST a folder of its own")
    if key and key.partition("/")[0] in ("slides", "tiff", "features", LEDGER_FOLDER):
        raise SetupError(f"DEST {dest} would write into SOURCE {source}; give DEST a folder of its own")


def _check_dest_is_free(dest: Location, source: Location) -> None:
    """Raise if a new DEST holds files that a run would overwrite, or slides that it would overlook."""
    for entry in dest.each(Location.entry, [dest / name for name in _SUMMARY_FILES]):
        if entry and not (dest / "dataset.json").entry():
            raise SetupError(f"{dest} has a {entry.location.name} but no dataset.json; give an empty DEST")
    if dest.resolved.path_under(source.resolved):  # The listing of SOURCE skips DEST.
        keys = [entry.location.path_under(dest) or "" for entry in dest.entries()]
        if slides := [key for key, kind in triage(keys) if kind is FileKind.SLIDE]:
            raise SetupError(f"DEST {dest} holds slides of SOURCE, such as {slides[0]}; give an empty DEST")


def _new_manifest(settings: Settings) -> Manifest | None:
    """Return the manifest for a new dataset, or None if its reference is to be chosen from the cohort."""
    recipe = settings.recipe()
    prior = load_prior(recipe)
    if recipe.reference == _COHORT:
        return None
    if recipe.reference is None:
        reference, origin = built_in_reference(recipe.method), "built-in"
    else:
        reference, origin = _load("reference", recipe.reference, recipe, prior), _origin(recipe.reference)
    recipe = recipe.replace(match=ColourMap(reference, reference, settings.match).match)
    return Manifest(settings=recipe, reference=reference, reference_origin=origin, prior=prior)


def _check_recipe(recipe: Recipe, manifest: Manifest, dest: Location) -> None:
    """Raise if the run would mix settings or references in one dataset, and name every difference."""
    asked, stored = (model.model_dump(exclude={"outputs"}) for model in (recipe, manifest.settings))
    if manifest.reference_origin == FORGOTTEN:
        asked["reference"] = stored["reference"] = None
    files = [name for name, keywords in _KEYWORDS.items() if {asked[name], stored[name]}.isdisjoint(keywords)]
    differences = [
        f"{name} {_format_setting(stored[name])}, not {_format_setting(asked[name])}"
        for name in asked
        if name not in files and asked[name] != stored[name]
    ]
    if not differences:
        differences = [
            f"{name} {stored[name]}, whose profile is not that of {asked[name]} as it is now"
            for name in files
            if not _gives_stored_profile(name, recipe, manifest)
        ]
    if differences:
        raise SetupError(
            f"{dest} was made with {'; '.join(differences)}. Use the same settings, or a new DEST"
        )


def _check_outputs(settings: Settings, manifest: Manifest, dest: Location) -> None:
    """Raise if the run would drop outputs that the dataset has, unless --delete-outputs is given."""
    stored, wanted = manifest.settings.outputs, settings.recipe(manifest.settings).outputs
    if (unwanted := [output for output in stored if output not in wanted]) and not settings.delete_outputs:
        raise SetupError(
            f"{dest} has {' and '.join(unwanted)}, which --outputs leaves out. To keep what it has, give "
            f"--outputs {','.join(sorted({*stored, *wanted}))}; to delete those pixels, add --delete-outputs"
        )


def _gives_stored_profile(name: str, recipe: Recipe, manifest: Manifest) -> bool:
    """Return whether the file given as the "reference" or "prior" yields the profile in the manifest.

    The file is not loaded again if it is unchanged, or if it is gone and its URL is the stored one.
    """
    url, stored = getattr(recipe, name), getattr(manifest, name)
    origin = _origin(url)
    if origin == manifest.reference_origin or (not origin and url == getattr(manifest.settings, name)):
        return True
    profile = _load(name, url, recipe, manifest.prior)
    parts = [(getattr(profile, part), getattr(stored, part)) for part in ("matrix", "p99", "structures")]
    limit = upgrades.refit_tolerance(stored, url)
    return all(old is None or (new is not None and np.allclose(new, old, atol=limit)) for new, old in parts)


def _origin(url: str) -> str:
    """Return a file's URL and version, as dataset.json stores them for a reference, or "" if it is gone."""
    entry = Location.parse(url).entry()
    return f"{entry.location.url} (version {entry.version})" if entry else ""


def _load(role: str, url: str, recipe: Recipe, prior: StainProfile | None) -> StainProfile:
    try:
        return load_profile(url, recipe, prior)
    except StainopsError as error:
        raise SetupError(f"cannot use {url} as the {role}: {error}") from None


def _format_setting(value: object) -> str:
    return "left to its default" if value is None else str(value)
