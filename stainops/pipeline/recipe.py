"""The choice of a dataset's recipe and reference, and the checks that a run must pass before it writes.

A dataset has one recipe and one reference for its whole life, and a run that asks for others is refused. With
`--reference cohort`, a sample of the archive is fitted, and its most typical slide is the reference.
"""

import logging
import random
import re
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from stainops.api import load_prior, load_profile
from stainops.archive.triage import FileKind, triage
from stainops.errors import SetupError, StainopsError, counted
from stainops.models import as_command_line
from stainops.pipeline.backlog import Backlog, Job
from stainops.pipeline.discover.sorting import Archive, list_archive
from stainops.settings import (
    BUILT_IN,
    LEDGER_FOLDER,
    REFERENCES,
    Fitting,
    Recipe,
    Settings,
    settings_ignored_by,
)
from stainops.slides.fitting import assess
from stainops.slides.stain_check import stain_doubts
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import StainProfile, built_in_reference, most_typical_index
from stainops.storage import Location
from stainops.storage.location import CREDENTIALS_IN_URL
from stainops.store import upgrades
from stainops.store.dataset import FORGOTTEN, FORMAT_VERSION, TIFF_FOLDERS, Dataset, Manifest
from stainops.store.ledger import Ledger
from stainops.store.memory.facts import STAIN_CHECK_FIELDS, with_facts
from stainops.store.records import Record
from stainops.store.tables import SlideRow, read_slides

log = logging.getLogger(__name__)

_COHORT = "cohort"
# Any other value of these options names a file.
_KEYWORDS = {"reference": (None, _COHORT, *REFERENCES), "prior": ("scan", "ruifrok")}
_SUMMARY_FILES = ("slides.parquet", "centres.parquet", "report.html")
_MAX_CANDIDATES = 200


class Preflight(NamedTuple):
    """What is known of a run before it takes the lease."""

    settings: Settings
    archive: Archive
    manifest: Manifest | None
    """DEST's manifest, or a new one. It is None if the reference is still to be chosen from the cohort."""
    is_new: bool


def _with_remembered_options(dest: Location, settings: Settings) -> tuple[Settings, Manifest | None]:
    """Return the settings with DEST's way to find patches if they give none, and the binding manifest.

    The recipe and the statements hold the other options that are remembered.
    """
    manifest = binding_manifest(dest, settings)
    if (model := manifest or _manifest_of_like(settings)) and not settings.has_patches:
        remembered = model.model_dump(include={"patches", "group_patches"}, exclude_none=True)
        settings = Settings.checked(**settings.model_dump(exclude_unset=True) | remembered)
    return settings, manifest


def preflight(source: Location, dest: Location, settings: Settings) -> Preflight:
    """Check a run's settings and paths, and list the archive. Nothing is written."""
    _check_no_credentials(settings)
    _check_no_overlap(source, dest)
    settings, manifest = _with_remembered_options(dest, settings)
    if not manifest:
        _check_dest_is_free(dest, source)
    archive = list_archive(source, dest, settings)
    return Preflight(settings, archive, manifest or _new_manifest(settings), is_new=not manifest)


def binding_manifest(dest: Location, settings: Settings, checked: Manifest | None = None) -> Manifest | None:
    """Return DEST's manifest, or None if it has none or the run may replace it.

    If the settings conflict with the manifest, `SetupError` is raised, unless no slide has been made with it
    yet. A manifest that equals `checked` is not checked again.
    """
    manifest = Manifest.read(dest)
    if manifest and manifest != checked:
        try:
            _check_recipe(settings, manifest, dest)
            _check_outputs(settings, manifest, dest)
        except SetupError:
            has_output = any(row.has_output for row in read_slides(dest) or ())
            if has_output or any((dest / "slides").entries()) or any(Ledger(dest).slides.entries()):
                raise
            return None
    return manifest


def with_run_options(manifest: Manifest, settings: Settings) -> Manifest:
    """Return the manifest with the options that a run may change: its outputs, and how SOURCE is read."""
    outputs = settings.recipe(manifest.settings).outputs
    return manifest.replace(
        settings=manifest.settings.replace(outputs=outputs),
        small_slides=manifest.small_slides or settings.small_slides,
        patches=settings.patches and Location.parse(settings.patches).url,
        group_patches=settings.group_patches,
    )


def options_in_force(manifest: Manifest, backlog: Backlog) -> str:
    """Return the options that shape a dataset's results, as they would be typed."""
    recipe, statements = manifest.settings, backlog.statements
    options = recipe.model_dump(exclude=set(settings_ignored_by(recipe.method))) | {
        "outputs": ",".join(recipe.outputs) or "none",
        "patches": manifest.patches,
        "group_patches": manifest.group_patches,
        "small_slides": manifest.small_slides,
        "centre_from": backlog.centre_rule,
        "column": statements.choices.columns,
        "sheet": statements.choices.sheets,
        "keep_columns": ",".join(glob for glob in statements.keep_columns if "," not in glob) or "none",
    }
    return as_command_line(options)


def provisional_manifest(settings: Settings) -> Manifest:
    """Return a manifest with the built-in reference, for work that precedes the choice of the real one."""
    recipe = _new_recipe(settings)
    return Manifest(settings=recipe, reference=built_in_reference(recipe.method), reference_origin="")


def cohort_manifest(backlog: Backlog, settings: Settings) -> Manifest:
    """Fit a sample of the slides, and return a manifest with the most typical as its reference."""
    from stainops.engine import Failure, open_engine  # A run with nothing to do must not load the engine.

    recipe, jobs = _new_recipe(settings), backlog.to_process
    if len(jobs) > _MAX_CANDIDATES:
        jobs = random.Random(recipe.seed).sample(jobs, _MAX_CANDIDATES)
    prior = load_prior(recipe)
    with open_engine(settings) as engine:
        assessors = engine.actors(
            lambda: partial(_fit_candidate, recipe=recipe, timeout=settings.task_timeout, prior=prior)
        )
        ended = chain.from_iterable(engine.map(assessors, jobs))
        fitted = [result for _, result in ended if not isinstance(result, Failure)]
    fitted.sort(key=lambda fit: fit.slide_id)  # A tie must not depend on which slide finished first.
    rows = with_facts([SlideRow.of(fit) for fit in fitted], backlog.statements, backlog.forgotten)
    doubts = stain_doubts(*([getattr(row, clue) for row in rows] for clue in STAIN_CHECK_FIELDS))
    if not (fitted := [fit for fit, doubt in zip(fitted, doubts, strict=True) if not doubt]):
        raise SetupError("no slide could be fitted and is clearly H&E, so none can be the reference")
    # A flagged slide is chosen only if all are flagged.
    fitted = [fit for fit in fitted if not fit.flags] or fitted
    chosen = fitted[most_typical_index([fit.profile for fit in fitted if fit.profile])]
    assert chosen.profile
    log.info("The reference is %s, the most typical of %s", chosen.slide_id, counted(len(fitted), "slides"))
    return Manifest(
        settings=recipe,
        reference=chosen.profile,
        reference_origin=chosen.slide_id,
        prior=prior,
        half_levels=_has_half_levels(_manifest_of_like(settings)),
    )


def _fit_candidate(job: Job, recipe: Recipe, timeout: float, prior: StainProfile | None) -> Record:
    from stainops.pipeline.estimate import initial_record, open_with_timeout  # This loads the engine too.

    slide = open_with_timeout(job, timeout)
    assessment = assess(slide, recipe, prior, known_he=job.known_he)
    return initial_record(job).replace(
        profile=assessment.profile, flags=assessment.flags, stain_evidence=assessment.stain_evidence
    )


def _check_no_credentials(settings: Settings) -> None:
    """Raise if a URL holds credentials. This runs first, as settings are stored and appear in messages."""
    for name in ("reference", "prior", "table", "patches", "like", "moved_from", "address"):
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
    if key and key.partition("/")[0] in ("slides", *TIFF_FOLDERS, "features", LEDGER_FOLDER):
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
    recipe, like = _new_recipe(settings), _manifest_of_like(settings)
    if like and _shares_reference(like, recipe, settings):
        match = ColourMap(like.reference, like.reference, recipe.match).match
        return like.replace(format_version=FORMAT_VERSION, settings=recipe.replace(match=match))
    prior = load_prior(recipe)
    if recipe.reference == _COHORT:
        return None
    if recipe.reference == FORGOTTEN and not settings.reference:
        raise SetupError(
            f"the reference of {settings.like} would have to be fitted again for these options, and its "
            "slide is forgotten; give --reference"
        )
    if recipe.reference in REFERENCES:
        reference = built_in_reference(recipe.method, recipe.reference)
        origin = f"{recipe.reference} ({BUILT_IN})"
    else:
        assert recipe.reference
        reference, origin = _load("reference", recipe.reference, recipe, prior), _origin(recipe.reference)
    match = ColourMap(reference, reference, settings.match or (like.settings.match if like else None)).match
    return Manifest(
        settings=recipe.replace(match=match),
        reference=reference,
        reference_origin=origin,
        prior=prior,
        small_slides=bool(like and like.small_slides),
        half_levels=_has_half_levels(like),
    )


def _has_half_levels(like: Manifest | None) -> bool:
    """Return whether a new dataset may decode at half size. With --like, it decodes as the other does."""
    return like is None or like.half_levels


def _shares_reference(like: Manifest, recipe: Recipe, settings: Settings) -> bool:
    """Return whether a new dataset can take the stored reference of --like, and need not fit it again."""
    is_same_fit = Fitting.part_of(recipe) == Fitting.part_of(like.settings)
    return not settings.reference and is_same_fit and recipe.match in like.reference.matches


def _new_recipe(settings: Settings) -> Recipe:
    like = _manifest_of_like(settings)
    return settings.recipe(like.settings if like else None)


def _manifest_of_like(settings: Settings) -> Manifest | None:
    return Dataset.open(settings.like).manifest if settings.like else None


def _check_recipe(settings: Settings, manifest: Manifest, dest: Location) -> None:
    """Raise if the run would mix settings or references in one dataset, and name every difference."""
    recipe = settings.recipe(manifest.settings)
    asked, stored = (model.model_dump(exclude={"outputs"}) for model in (recipe, manifest.settings))
    # "built-in" names no particular look, so a dataset keeps whichever built-in one it has.
    is_any_built_in = settings.reference == BUILT_IN and stored["reference"] in REFERENCES
    if is_any_built_in or manifest.reference_origin == FORGOTTEN:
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
            if name in settings.model_fields_set
            and getattr(settings, name)
            and not _gives_stored_profile(name, recipe, manifest)
        ]
    if differences:
        raise SetupError(
            f"{dest} was made with {'; '.join(differences)}. Leave these options out, "
            "or start a new DEST with --like"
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
    fields = "matrix", "p99", "structures", "tones"
    parts = [(getattr(profile, field), getattr(stored, field)) for field in fields]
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
        names = ", ".join(filter(None, _KEYWORDS[role]))
        hint = f". If you meant a name, give one of {names}" if re.fullmatch(r"[\w-]+", url) else ""
        raise SetupError(f"cannot use {url} as the {role}: {error}{hint}") from None


def _format_setting(value: object) -> str:
    return "left to its default" if value is None else str(value)
