"""What every method and match makes of one slide. It is read once, and all fit the same crops.

Every method and match, scored on a sample of an archive.

One picture of a comparison: a row for each slide, and a column for each method.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import get_args

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage
from skimage.filters import threshold_otsu

from stainops.api import load_profile
from stainops.archive.cohort.naming_rules import from_names
from stainops.archive.listing import list_slides
from stainops.archive.sources import SlideSource
from stainops.errors import RejectedError, SetupError, StainopsError, UnreadableError
from stainops.formats.slide import Slide, image_file
from stainops.settings import Fitting, Match, Method
from stainops.slides.fitting import ONE_STAIN, assess, fit_crops, full_crops
from stainops.slides.sampling import Crops
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, Floats, Mask, Sample, optical_density
from stainops.stains.metrics import colour_distance, grey_correlation, lab, nmi, speckle, spread
from stainops.stains.profile import StainProfile, built_in
from stainops.stains.vectors import RUIFROK
from stainops.storage import Location

NONE = "none"
SCORED_PIXELS = 20_000
EXAMPLE_SIDE = 224
NUCLEUS_SIGMA = 2


@dataclass(frozen=True)
class MethodResult:
    """Colours are CIELAB, and their differences ΔE."""

    example: RGB
    nmi: float
    colour: Floats
    nuclei: Floats
    contrast: float
    speckle: float
    structure: float
    drift: float | None = 0
    """None if the slide is too small to be fitted in parts."""
    residual: float = 0
    flags: tuple[str, ...] = ()
    seconds: float = 0


@dataclass(frozen=True)
class ScoredPixels:
    """The pixels of a slide that are scored, as scanned."""

    pixels: RGB
    nuclear: Mask
    example: RGB
    example_tissue: Mask

    @classmethod
    def of(cls, sample: Sample) -> "ScoredPixels":
        pixels = sample.colours(SCORED_PIXELS)
        # Blurred, so that a nucleus counts as a whole and not by its darkest specks.
        blurred = ndimage.gaussian_filter(sample.rgb, NUCLEUS_SIGMA, axes=(1, 2))
        red = replace(sample, rgb=blurred).densities(SCORED_PIXELS)[:, 0]
        colours = sample.rgb[:, ::8, ::8].mean(axis=(1, 2))
        typical = np.linalg.norm(colours - np.median(colours, axis=0), axis=1).argmin()
        window = np.s_[typical, :EXAMPLE_SIDE, :EXAMPLE_SIDE]
        return cls(pixels, red >= threshold_otsu(red), sample.rgb[window].copy(), sample.tissue[window])

    def scored(self, pixels: RGB, example: RGB) -> MethodResult:
        """Given what has become of its pixels and of its example."""
        colours = lab(pixels)
        nuclei = colours[self.nuclear].mean(axis=0)
        others = nuclei if self.nuclear.all() else colours[~self.nuclear].mean(axis=0)
        return MethodResult(
            example,
            nmi(pixels),
            colours.mean(axis=0),
            nuclei,
            contrast=colour_distance(nuclei, others),
            speckle=speckle(example, self.example_tissue),
            structure=grey_correlation(self.pixels, pixels),
        )

    def mapped(self, colour_map: ColourMap) -> RGB:
        return colour_map.normalize(self.pixels[None])[0]


def try_slide(
    slide: Slide, references: Mapping[Method, StainProfile], seed: int, match: Match | None
) -> dict[str, MethodResult]:
    """By name: the slide as scanned, each method with `match`, and the default with each other match."""
    assessment = assess(slide, Fitting(seed=seed))
    if ONE_STAIN in assessment.flags:
        raise RejectedError("it shows one stain only, so no method has two to tell apart")
    probe = ScoredPixels.of(full_crops(assessment.crops.native))
    parts = _poorest_and_richest(assessment.crops)
    results = {NONE: probe.scored(probe.pixels, probe.example)}
    for name, (method, its_match) in _variants(references, match).items():
        results[name] = _try(
            Fitting(method=method), its_match, references[method], assessment.crops, parts, probe
        )
    return results


def _variants(
    references: Mapping[Method, StainProfile], match: Match | None
) -> dict[str, tuple[Method, Match]]:
    default = Fitting().method
    reference = references[default]
    chosen = ColourMap(reference, reference, match).match
    others = [] if reference.lab is None else [other for other in get_args(Match) if other != chosen]
    return {method: (method, chosen) for method in references} | {other: (default, other) for other in others}


def _try(
    fitting: Fitting,
    match: Match,
    reference: StainProfile,
    crops: Crops,
    parts: Sequence[Crops],
    probe: ScoredPixels,
) -> MethodResult:
    start = time.process_time()
    profile, flags = fit_crops(crops, fitting)
    seconds = time.process_time() - start
    colour_map = ColourMap(profile, reference, match)
    looks = [lab(probe.mapped(ColourMap(fit_crops(part, fitting)[0], reference, match))) for part in parts]
    return replace(
        probe.scored(probe.mapped(colour_map), colour_map.normalize(probe.example)),
        drift=colour_distance(*looks) if looks else None,
        residual=profile.residual,
        flags=(*flags, *colour_map.flags),
        seconds=seconds,
    )


def _poorest_and_richest(crops: Crops) -> list[Crops]:
    """The quarters with least and most haematoxylin, of the crops that are over half tissue."""
    native, reduced = _quarters(crops.native), _quarters(crops.reduced)
    return [
        replace(crops, native=fine, reduced=coarse) for fine, coarse in zip(native, reduced, strict=False)
    ]


def _quarters(sample: Sample) -> list[Sample]:
    full = np.flatnonzero(sample.tissue.mean(axis=(1, 2)) > 0.5)
    if len(full) < 2:
        return []
    densities = optical_density(sample.rgb[full, ::2, ::2], sample.white).mean(axis=(1, 2))
    ranked = full[np.argsort(densities @ np.linalg.pinv(RUIFROK)[0])]
    quarter = max(len(ranked) // 4, 1)
    return [sample.subset(ranked[:quarter]), sample.subset(ranked[-quarter:])]


METHODS: tuple[Method, ...] = get_args(Method)
LOOK = ("contrast", "NMI CV", "spread", "nuclei", "drift", "speckle", "structure")
FIT = ("residual", "flagged", "CPU s")
LEGEND = (
    "Lower NMI CV, spread and nuclei: slides look more alike. Lower drift and speckle, higher contrast and "
    "structure: less biology is lost. A row that is named for a match is sg-l1 with that match."
)
TRIES_PER_SLIDE = 4  # an archive of unsuitable slides is not read to its end


@dataclass(frozen=True)
class Trial:
    slide_id: str
    results: dict[str, MethodResult]
    """By method, with the slide as scanned first."""


def in_sampling_order(source: Location, centre_from: str | None, seed: int) -> list[SlideSource]:
    """All slides, shuffled and dealt from each centre in turn, so that the first few span the archive."""
    slides = list_slides(source, exclude=None, memo={})
    facts = from_names([slide.id for slide in slides], centre_from)
    centres = defaultdict(list)
    for slide in random.Random(seed).sample(slides, len(slides)):
        centres[facts[slide.id]["centre"]].append(slide)
    return [slide for turn in zip_longest(*centres.values()) for slide in turn if slide]


def load_references(url: str | None, match: Match | None = None) -> dict[Method, StainProfile]:
    """Each method's reference: its built-in one, or its own fit of `url`."""
    try:
        found = {name: load_profile(url, Fitting(method=name)) if url else built_in(name) for name in METHODS}
        ColourMap(found[METHODS[0]], found[METHODS[0]], match)  # refused once, and not for each slide
        return found
    except StainopsError as error:
        raise SetupError(f"cannot use {url} as the reference: {error}") from None


def try_slides(
    candidates: Sequence[SlideSource],
    count: int,
    references: Mapping[Method, StainProfile],
    seed: int,
    tell: Callable[[str], None],
    match: Match | None = None,
) -> list[Trial]:
    """The first `count` slides that can be fitted, sorted by ID. `tell` hears what becomes of each."""
    trials = []
    for slide in candidates[: TRIES_PER_SLIDE * count]:
        try:
            if slide.fault:
                raise UnreadableError(slide.fault)
            trials.append(Trial(slide.id, try_slide(slide.open(), references, seed, match)))
        except StainopsError as error:
            tell(f"Left out {slide.id}: {error}")
            continue
        tell(f"Fitted {slide.id}")
        if len(trials) == count:
            break
    if not trials:
        raise SetupError("none of the sampled slides could be fitted, so there is nothing to compare")
    return sorted(trials, key=lambda trial: trial.slide_id)


def score_table(trials: Sequence[Trial], headings: Sequence[str]) -> list[list[str]]:
    """A row for each method: its name, and its figures under `headings`."""
    rows = {name: _figures([trial.results[name] for trial in trials]) for name in trials[0].results}
    return [[name, *(figures[heading] for heading in headings)] for name, figures in rows.items()]


def _figures(results: Sequence[MethodResult]) -> dict[str, str]:
    """A dash stands for what the sample is too small to show. Each ΔE is a share of the contrast."""
    contrast = max(float(np.mean([result.contrast for result in results])), 1e-6)
    nmis, several = [result.nmi for result in results], len(results) > 1
    drifts = [result.drift for result in results if result.drift is not None]
    return {
        "contrast": f"{contrast:.1f}",
        "NMI CV": f"{np.std(nmis) / np.mean(nmis):.3f}" if several else "-",
        "spread": f"{spread([result.colour for result in results]) / contrast:.3f}" if several else "-",
        "nuclei": f"{spread([result.nuclei for result in results]) / contrast:.3f}" if several else "-",
        "drift": f"{np.mean(drifts) / contrast:.3f}" if drifts else "-",
        "speckle": f"{np.mean([result.speckle for result in results]) / contrast:.3f}",
        "structure": f"{min(result.structure for result in results):.3f}",
        "residual": f"{np.mean([result.residual for result in results]):.1%}",
        "flagged": str(sum(bool(result.flags) for result in results)),
        "CPU s": f"{np.median([result.seconds for result in results]):.2f}",
    }


CELL, GAP, MARGIN, LINE = 180, 6, 20, 34
MAX_NAME = 150
_INK, _FAINT, _WARNING = "#241f2e", "#6b6577", "#9a3412"


def check_sheet_location(sheet: Location, source: Location) -> None:
    """Sources are never written to, and there the sheet would later pass for a slide."""
    if not sheet.name.lower().endswith(".png"):
        raise SetupError(
            f"the contact sheet is a PNG file; give --sheet a name that ends in .png, not {sheet}"
        )
    if sheet.url == source.url or sheet.key_under(source):
        raise SetupError(f"the contact sheet {sheet} would lie in SOURCE; give --sheet another place")


def draw_contact_sheet(trials: Sequence[Trial]) -> bytes:
    """A PNG file. A fit's flags are written across the foot of its cell."""
    methods = list(trials[0].results)
    lefts = [MARGIN + column * (CELL + GAP) for column in range(len(methods))]
    width = lefts[-1] + CELL + MARGIN
    sheet = Image.new("RGB", (width, 2 * MARGIN + LINE + len(trials) * (LINE + CELL)), "white")
    pen = ImageDraw.Draw(sheet)
    for left, method in zip(lefts, methods, strict=True):
        pen.text(
            (left + CELL // 2, MARGIN),
            "as scanned" if method == NONE else method,
            _INK,
            anchor="ma",
            font_size=20,
        )
    for row, trial in enumerate(trials):
        top = MARGIN + 2 * LINE + row * (LINE + CELL)
        name = ascii(trial.slide_id)[1:-1][-MAX_NAME:]  # Pillow's font has no accents
        pen.text((MARGIN, top - 8), name, _FAINT, anchor="ls", font_size=16)
        for left, result in zip(lefts, trial.results.values(), strict=True):
            sheet.paste(ImageOps.fit(Image.fromarray(result.example), (CELL, CELL)), (left, top))
            if result.flags:
                pen.rectangle((left, top + CELL - 18, left + CELL - 1, top + CELL - 1), "white")
                pen.text((left, top + CELL - 4), ", ".join(result.flags), _WARNING, anchor="ls", font_size=12)
    return image_file(sheet, "PNG")
