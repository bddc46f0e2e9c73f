"""`stainops compare`: every method and match, scored on a sample of an archive's slides.

`compare_methods` reads each sampled slide once, and fits every method to the same crops. The resulting trials
are summed up by `score_table`, and pictured by `draw_contact_sheet`. docs/methods.md defines the measures.
"""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Self, get_args

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage
from skimage.filters import threshold_otsu

from stainops.api import load_profile
from stainops.archive.cohort.naming_rules import AUTOMATIC, facts_from_paths
from stainops.archive.listing import list_slides
from stainops.archive.sources import SlideSource
from stainops.errors import RejectedError, SetupError, StainopsError, UnreadableError
from stainops.formats.slide import Slide, encode_image
from stainops.settings import BUILT_IN, REFERENCES, Fitting, Match, Method
from stainops.slides.fitting import ONE_STAIN, assess, fit_crops, full_crops
from stainops.slides.sampling import Crops
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, Floats, Mask, Sample, optical_density
from stainops.stains.metrics import colour_distance, grey_correlation, lab, nmi, speckle, spread
from stainops.stains.profile import StainProfile, built_in_reference
from stainops.stains.vectors import RUIFROK
from stainops.storage import Location

METHODS: tuple[Method, ...] = get_args(Method)
# These are the headings of the two tables: how the normalised slides look, and how the fits went.
APPEARANCE_HEADINGS = ("contrast", "NMI CV", "spread", "nuclei", "drift", "speckle", "structure")
FIT_HEADINGS = ("residual", "flagged", "CPU s")
LEGEND = (
    "Lower NMI CV, spread and nuclei: slides look more alike. Lower drift and speckle, higher contrast and "
    "structure: less biology is lost. A row that is named for a match is sg-l1 with that match."
)
CELL, GAP, MARGIN, LINE = 180, 6, 20, 34  # the layout of the contact sheet, in pixels

_UNNORMALIZED = "none"
_TRIES_PER_SLIDE = 4  # This limit keeps an archive of unsuitable slides from being read to its end.
_SCORED_PIXELS = 20_000
_EXAMPLE_SIDE = 224
_NUCLEUS_SIGMA = 2
_MAX_NAME_LENGTH = 150
_INK, _FAINT, _WARNING = "#241f2e", "#6b6577", "#9a3412"


@dataclass(frozen=True)
class MethodResult:
    """The measures of one method on one slide. Colours are CIELAB, and their differences are ΔE."""

    example: RGB
    nmi: float
    tissue_lab: Floats
    nuclei_lab: Floats
    contrast: float
    speckle: float
    structure: float
    content_dependence: float | None = 0
    """The ΔE between normalising by a fit to the crops poorest in haematoxylin, and by one to the richest.

    Its heading is "drift". It is None if the slide is too small to be fitted in parts.
    """
    residual: float = 0
    flags: tuple[str, ...] = ()
    seconds: float = 0


@dataclass(frozen=True)
class Trial:
    """The results of all methods on one slide, by name, starting with the slide as scanned."""

    slide_id: str
    results: dict[str, MethodResult]


def sampling_order(source: Location, centre_from: str | None, seed: int) -> list[SlideSource]:
    """Return all slides, shuffled and taken from each centre in turn, so that any few span the archive."""
    slides = list_slides(source, exclude=None, header_cache={})
    facts = facts_from_paths([slide.id for slide in slides], centre_from or AUTOMATIC)
    centres = defaultdict(list)
    for slide in random.Random(seed).sample(slides, len(slides)):
        centres[facts[slide.id]["centre"]].append(slide)
    return [slide for turn in zip_longest(*centres.values()) for slide in turn if slide]


def load_references(url: str | None, match: Match | None = None) -> dict[Method, StainProfile]:
    """Return each method's reference: the built-in one that `url` names, or else its own fit of `url`."""
    url = url or BUILT_IN
    is_built_in = url in (BUILT_IN, *REFERENCES)
    try:
        found = {
            name: built_in_reference(name, url) if is_built_in else load_profile(url, Fitting(method=name))
            for name in METHODS
        }
        # A reference that does not suit the match is refused here once, and not for every slide.
        ColourMap(found[METHODS[0]], found[METHODS[0]], match)
        return found
    except StainopsError as error:
        raise SetupError(f"cannot use {url} as the reference: {error}") from None


def compare_methods(
    candidates: Sequence[SlideSource],
    count: int,
    references: Mapping[Method, StainProfile],
    seed: int,
    log: Callable[[str], None],
    match: Match | None = None,
) -> list[Trial]:
    """Try every method on the first `count` slides that can be fitted, and return the results, sorted by ID.

    `log` is given a line for each slide that is fitted or left out.
    """
    trials = []
    for slide in candidates[: _TRIES_PER_SLIDE * count]:
        try:
            if slide.fault:
                raise UnreadableError(slide.fault)
            trials.append(Trial(slide.id, _try_slide(slide.open(), references, seed, match)))
        except StainopsError as error:
            log(f"Left out {slide.id}: {error}")
            continue
        log(f"Fitted {slide.id}")
        if len(trials) == count:
            break
    if not trials:
        raise SetupError("none of the sampled slides could be fitted, so there is nothing to compare")
    return sorted(trials, key=lambda trial: trial.slide_id)


def score_table(trials: Sequence[Trial], headings: Sequence[str]) -> list[list[str]]:
    """Return a row of text for each method: its name, and then its figure under each of `headings`."""
    rows = {name: _figures([trial.results[name] for trial in trials]) for name in trials[0].results}
    return [[name, *(figures[heading] for heading in headings)] for name, figures in rows.items()]


def check_sheet_location(sheet: Location, source: Location) -> None:
    """Raise unless the contact sheet is a .png outside SOURCE.

    SOURCE is never written to, and a later run would take a sheet there for a slide.
    """
    if not sheet.name.lower().endswith(".png"):
        raise SetupError(f"the contact sheet is a PNG file; give --sheet a name ending in .png, not {sheet}")
    if sheet.url == source.url or sheet.path_under(source):
        raise SetupError(f"the contact sheet {sheet} would be inside SOURCE; give --sheet another place")


def draw_contact_sheet(trials: Sequence[Trial]) -> bytes:
    """Return a PNG file with a row for each slide and a column for each method, marked with any flags."""
    titles = ["as scanned" if name == _UNNORMALIZED else name for name in trials[0].results]
    lefts = [MARGIN + column * (CELL + GAP) for column in range(len(titles))]
    width = lefts[-1] + CELL + MARGIN
    sheet = Image.new("RGB", (width, 2 * MARGIN + LINE + len(trials) * (LINE + CELL)), "white")
    pen = ImageDraw.Draw(sheet)
    for left, title in zip(lefts, titles, strict=True):
        pen.text((left + CELL // 2, MARGIN), title, _INK, anchor="ma", font_size=20)
    for row, trial in enumerate(trials):
        top = MARGIN + 2 * LINE + row * (LINE + CELL)
        name = ascii(trial.slide_id)[1:-1][-_MAX_NAME_LENGTH:]  # Pillow's font has no accents.
        pen.text((MARGIN, top - 8), name, _FAINT, anchor="ls", font_size=16)
        for left, result in zip(lefts, trial.results.values(), strict=True):
            sheet.paste(ImageOps.fit(Image.fromarray(result.example), (CELL, CELL)), (left, top))
            if result.flags:
                pen.rectangle((left, top + CELL - 18, left + CELL - 1, top + CELL - 1), "white")
                pen.text((left, top + CELL - 4), ", ".join(result.flags), _WARNING, anchor="ls", font_size=12)
    return encode_image(sheet, "PNG")


@dataclass(frozen=True)
class _TestPixels:
    """The pixels of a slide on which all methods are scored, as scanned."""

    pixels: RGB
    """An (n, 3) sample of the slide's tissue."""
    is_nuclear: Mask
    example: RGB
    """The crop whose colour is most typical, as a (y, x, 3) image."""
    example_tissue: Mask

    @classmethod
    def of(cls, sample: Sample) -> Self:
        pixels = sample.colours(_SCORED_PIXELS)
        # Blurring makes a nucleus count as a whole, and not only by its darkest specks.
        blurred = ndimage.gaussian_filter(sample.rgb, _NUCLEUS_SIGMA, axes=(1, 2))
        red = replace(sample, rgb=blurred).densities(_SCORED_PIXELS)[:, 0]
        colours = sample.rgb[:, ::8, ::8].mean(axis=(1, 2))
        typical = np.linalg.norm(colours - np.median(colours, axis=0), axis=1).argmin()
        window = np.s_[typical, :_EXAMPLE_SIDE, :_EXAMPLE_SIDE]
        return cls(pixels, red >= threshold_otsu(red), sample.rgb[window].copy(), sample.tissue[window])

    def score(self, normalize: Callable[[RGB], RGB]) -> MethodResult:
        """Return the measures of the pixels once `normalize`, which takes an image, has been applied."""
        pixels, example = normalize(self.pixels[None])[0], normalize(self.example)
        colours = lab(pixels)
        nuclei = colours[self.is_nuclear].mean(axis=0)
        others = nuclei if self.is_nuclear.all() else colours[~self.is_nuclear].mean(axis=0)
        return MethodResult(
            example,
            nmi(pixels),
            colours.mean(axis=0),
            nuclei,
            contrast=colour_distance(nuclei, others),
            speckle=speckle(example, self.example_tissue),
            structure=grey_correlation(self.pixels, pixels),
        )


def _try_slide(
    slide: Slide, references: Mapping[Method, StainProfile], seed: int, match: Match | None
) -> dict[str, MethodResult]:
    """Score the slide as scanned, each method with `match`, and the default method with each other match."""
    assessment = assess(slide, Fitting(seed=seed))
    if ONE_STAIN in assessment.flags:
        raise RejectedError("it shows one stain only, so no method has two to tell apart")
    test, parts = _TestPixels.of(full_crops(assessment.crops.native)), _poorest_and_richest(assessment.crops)
    results = {_UNNORMALIZED: test.score(lambda image: image)}
    for name, (method, variant_match) in _variants(references, match).items():
        fitting, reference, start = Fitting(method=method), references[method], time.process_time()
        profile, flags = fit_crops(assessment.crops, fitting)
        seconds = time.process_time() - start
        colour_map = ColourMap(profile, reference, variant_match)
        part_maps = [ColourMap(fit_crops(part, fitting)[0], reference, variant_match) for part in parts]
        part_colours = [lab(part_map.normalize(test.pixels[None])[0]) for part_map in part_maps]
        results[name] = replace(
            test.score(colour_map.normalize),
            content_dependence=colour_distance(*part_colours) if parts else None,
            residual=profile.residual,
            flags=(*flags, *colour_map.flags),
            seconds=seconds,
        )
    return results


def _variants(
    references: Mapping[Method, StainProfile], match: Match | None
) -> dict[str, tuple[Method, Match]]:
    """Return the method and the match of each row of the tables, by the row's name."""
    default = Fitting().method
    reference = references[default]
    chosen = ColourMap(reference, reference, match).match
    others = [] if reference.lab is None else [other for other in reference.matches if other != chosen]
    return {method: (method, chosen) for method in references} | {other: (default, other) for other in others}


def _poorest_and_richest(crops: Crops) -> list[Crops]:
    """Apply `_extreme_quarters` to a slide's crops at both resolutions, and return two sets or none."""
    quarters = zip(_extreme_quarters(crops.native), _extreme_quarters(crops.reduced), strict=False)
    return [replace(crops, native=native, reduced=reduced) for native, reduced in quarters]


def _extreme_quarters(sample: Sample) -> list[Sample]:
    """Return the quarter of the crops with the least haematoxylin, and the quarter with the most.

    Only crops that are over half tissue count. If there are fewer than two, the list is empty.
    """
    full = np.flatnonzero(sample.tissue.mean(axis=(1, 2)) > 0.5)
    if len(full) < 2:
        return []
    densities = optical_density(sample.rgb[full, ::2, ::2], sample.white).mean(axis=(1, 2))
    ranked = full[np.argsort(densities @ np.linalg.pinv(RUIFROK)[0])]
    quarter = max(len(ranked) // 4, 1)
    return [sample.subset(ranked[:quarter]), sample.subset(ranked[-quarter:])]


def _figures(results: Sequence[MethodResult]) -> dict[str, str]:
    """Return one method's figures over all slides, by heading, with a dash where the sample is too small.

    Each ΔE is divided by the contrast, because a pale result would otherwise shrink them all.
    """
    contrast = max(float(np.mean([result.contrast for result in results])), 1e-6)
    nmis, several = [result.nmi for result in results], len(results) > 1
    dependences = [result.content_dependence for result in results if result.content_dependence is not None]
    return {
        "contrast": f"{contrast:.1f}",
        "NMI CV": f"{np.std(nmis) / np.mean(nmis):.3f}" if several else "-",
        "spread": f"{spread([result.tissue_lab for result in results]) / contrast:.3f}" if several else "-",
        "nuclei": f"{spread([result.nuclei_lab for result in results]) / contrast:.3f}" if several else "-",
        "drift": f"{np.mean(dependences) / contrast:.3f}" if dependences else "-",
        "speckle": f"{np.mean([result.speckle for result in results]) / contrast:.3f}",
        "structure": f"{min(result.structure for result in results):.3f}",
        "residual": f"{np.mean([result.residual for result in results]):.1%}",
        "flagged": str(sum(bool(result.flags) for result in results)),
        "CPU s": f"{np.median([result.seconds for result in results]):.2f}",
    }
