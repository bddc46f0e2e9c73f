"""What every method and match makes of one slide. It is read once, and all fit the same patches."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu

from stainops.errors import RejectedError
from stainops.formats.slide import Slide
from stainops.settings import Fitting, Match, Method
from stainops.slides.appearance import full_patches
from stainops.slides.fitting import ONE_STAIN, assess, fit_patches
from stainops.slides.sampling import Patches
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, Floats, Mask, optical_density
from stainops.stains.metrics import colour_distance, grey_correlation, lab, nmi, speckle
from stainops.stains.profile import StainProfile
from stainops.stains.sample import Sample
from stainops.stains.vectors import RUIFROK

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
    probe = ScoredPixels.of(full_patches(assessment.patches.native))
    parts = _poorest_and_richest(assessment.patches)
    results = {NONE: probe.scored(probe.pixels, probe.example)}
    for name, (method, its_match) in _variants(references, match).items():
        results[name] = _try(
            Fitting(method=method), its_match, references[method], assessment.patches, parts, probe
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
    patches: Patches,
    parts: Sequence[Patches],
    probe: ScoredPixels,
) -> MethodResult:
    start = time.process_time()
    profile, flags = fit_patches(patches, fitting)
    seconds = time.process_time() - start
    colour_map = ColourMap(profile, reference, match)
    looks = [lab(probe.mapped(ColourMap(fit_patches(part, fitting)[0], reference, match))) for part in parts]
    return replace(
        probe.scored(probe.mapped(colour_map), colour_map.normalize(probe.example)),
        drift=colour_distance(*looks) if looks else None,
        residual=profile.residual,
        flags=(*flags, *colour_map.flags),
        seconds=seconds,
    )


def _poorest_and_richest(patches: Patches) -> list[Patches]:
    """The quarters with least and most haematoxylin, of the patches that are over half tissue."""
    native, reduced = _quarters(patches.native), _quarters(patches.reduced)
    return [
        replace(patches, native=fine, reduced=coarse) for fine, coarse in zip(native, reduced, strict=False)
    ]


def _quarters(sample: Sample) -> list[Sample]:
    full = np.flatnonzero(sample.tissue.mean(axis=(1, 2)) > 0.5)
    if len(full) < 2:
        return []
    densities = optical_density(sample.rgb[full, ::2, ::2], sample.white).mean(axis=(1, 2))
    ranked = full[np.argsort(densities @ np.linalg.pinv(RUIFROK)[0])]
    quarter = max(len(ranked) // 4, 1)
    return [sample.subset(ranked[:quarter]), sample.subset(ranked[-quarter:])]
