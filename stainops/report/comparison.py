"""Every method, scored on a sample of an archive. Each slide is read once, and all fit the same patches."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import get_args

import numpy as np

from stainops.api import load_profile
from stainops.archive.labelling import from_names
from stainops.archive.listing import ListedSlide, list_slides
from stainops.errors import RejectedError, SetupError, StainopsError, UnreadableError
from stainops.settings import Fitting, Method
from stainops.slides.appearance import Appearance, full_patches, typical_patch
from stainops.slides.fitting import ONE_STAIN, assess, fit_patches
from stainops.slides.opening import open_slide
from stainops.slides.sampling import Patches
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB
from stainops.stains.metrics import lab
from stainops.stains.profile import StainProfile
from stainops.stains.references import built_in
from stainops.stains.vectors import RUIFROK
from stainops.storage import Location

NONE = "none"
METHODS: tuple[Method, ...] = get_args(Method)
HEADINGS = ("method", "NMI CV", "spread", "drift", "structure", "residual", "flagged", "CPU s")
LEGEND = (
    "Lower NMI CV and spread: slides look more alike. Lower drift and higher structure: less biology is lost."
)
SCORED_PIXELS = 20_000
TRIES_PER_SLIDE = 4  # an archive of unsuitable slides is not read to its end


@dataclass(frozen=True)
class Result:
    """What one method makes of one slide."""

    appearance: Appearance
    example: RGB
    drift: float | None = 0
    """None if the slide is too small to be fitted in parts."""
    structure: float = 1
    residual: float = 0
    flags: tuple[str, ...] = ()
    seconds: float = 0


@dataclass(frozen=True)
class Trial:
    slide_id: str
    results: dict[str, Result]
    """By method, with the slide as scanned first."""


def in_sampling_order(source: Location, centre_from: str, seed: int) -> list[ListedSlide]:
    """All slides, shuffled and dealt from each centre in turn, so that the first few span the archive."""
    slides = list_slides(source, exclude=None, memo={})
    facts = from_names([slide.id for slide in slides], centre_from)
    centres = defaultdict(list)
    for slide in random.Random(seed).sample(slides, len(slides)):
        centres[facts[slide.id]["centre"]].append(slide)
    return [slide for turn in zip_longest(*centres.values()) for slide in turn if slide]


def references(url: str | None) -> dict[Method, StainProfile]:
    """Each method's reference: its built-in one, or its own fit of `url`."""
    try:
        return {name: load_profile(url, Fitting(method=name)) if url else built_in(name) for name in METHODS}
    except StainopsError as error:
        raise SetupError(f"cannot use {url} as the reference: {error}") from None


def try_slides(
    candidates: Sequence[ListedSlide],
    count: int,
    references: Mapping[Method, StainProfile],
    seed: int,
    tell: Callable[[str], None],
) -> list[Trial]:
    """The first `count` slides that can be fitted, sorted by ID. `tell` hears what becomes of each."""
    trials = []
    for slide in candidates[: TRIES_PER_SLIDE * count]:
        try:
            trials.append(_try_slide(slide, references, seed))
        except StainopsError as error:
            tell(f"Left out {slide.id}: {error}")
            continue
        tell(f"Fitted {slide.id}")
        if len(trials) == count:
            break
    if not trials:
        raise SetupError("none of the sampled slides could be fitted, so there is nothing to compare")
    return sorted(trials, key=lambda trial: trial.slide_id)


def table(trials: Sequence[Trial]) -> list[list[str]]:
    """A row under `HEADINGS` for each method. A dash stands for what the sample is too small to show."""
    rows = []
    for method in trials[0].results:
        results = [trial.results[method] for trial in trials]
        nmis = np.array([result.appearance.nmi for result in results])
        colours = np.array([result.appearance.lab_mean for result in results])
        spread = np.linalg.norm(colours - colours.mean(axis=0), axis=1).mean()
        drifts = [result.drift for result in results if result.drift is not None]
        rows.append(
            [
                method,
                f"{nmis.std() / nmis.mean():.3f}" if len(results) > 1 else "-",
                f"{spread:.1f}" if len(results) > 1 else "-",
                f"{np.mean(drifts):.1f}" if drifts else "-",
                f"{min(result.structure for result in results):.3f}",
                f"{np.mean([result.residual for result in results]):.1%}",
                str(sum(bool(result.flags) for result in results)),
                f"{np.median([result.seconds for result in results]):.2f}",
            ]
        )
    return rows


def _try_slide(slide: ListedSlide, references: Mapping[Method, StainProfile], seed: int) -> Trial:
    if slide.fault:
        raise UnreadableError(slide.fault)
    assessment = assess(open_slide(slide.files), Fitting(seed=seed))
    if ONE_STAIN in assessment.flags:
        raise RejectedError("it shows one stain only, so no method has two to tell apart")
    patches = assessment.patches
    full = full_patches(patches.native)
    pixels, example = full.colours(SCORED_PIXELS), typical_patch(full)
    parts = _poorest_and_richest(patches)
    results = {NONE: Result(Appearance.of(pixels), example)}
    for method, reference in references.items():
        results[method] = _try_method(Fitting(method=method), reference, patches, parts, pixels, example)
    return Trial(slide.id, results)


def _try_method(
    fitting: Fitting,
    reference: StainProfile,
    patches: Patches,
    parts: Sequence[Patches],
    pixels: RGB,
    example: RGB,
) -> Result:
    def normalized(profile: StainProfile) -> RGB:
        return ColourMap(profile, reference).normalize(pixels[None])[0]

    start = time.process_time()
    profile, flags = fit_patches(patches, fitting)
    seconds = time.process_time() - start
    after = normalized(profile)
    looks = [lab(normalized(fit_patches(part, fitting)[0])) for part in parts]
    return Result(
        Appearance.of(after),
        ColourMap(profile, reference).normalize(example),
        drift=float(np.linalg.norm(looks[0] - looks[1], axis=1).mean()) if looks else None,
        structure=_correlation(pixels, after),
        residual=profile.residual,
        flags=(*flags, "gain bounded") if ColourMap(profile, reference).is_bounded else flags,
        seconds=seconds,
    )


def _poorest_and_richest(patches: Patches) -> list[Patches]:
    """The quarters with least and most haematoxylin, of the patches that are over half tissue."""
    sample = patches.reduced
    full = np.flatnonzero(sample.tissue.mean(axis=(1, 2)) > 0.5)
    if len(full) < 2:
        return []
    ranked = full[np.argsort(sample.density[full].mean(axis=(1, 2)) @ np.linalg.pinv(RUIFROK)[0])]
    quarter = max(len(ranked) // 4, 1)
    return [
        Patches(patches.native.subset(part), sample.subset(part))
        for part in (ranked[:quarter], ranked[-quarter:])
    ]


def _correlation(before: RGB, after: RGB) -> float:
    """Of their greys. Tissue of one flat colour has no structure to lose."""
    source, output = before.mean(axis=1), after.mean(axis=1)
    if np.ptp(source) and np.ptp(output):
        return float(np.corrcoef(source, output)[0, 1])
    return 0.0 if np.ptp(source) else 1.0
