"""Every method and match, scored on a sample of an archive."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import get_args

import numpy as np

from stainops.api import load_profile
from stainops.archive.labelling import from_names
from stainops.archive.listing import ListedSlide, list_slides
from stainops.errors import SetupError, StainopsError, UnreadableError
from stainops.report.trial import MethodResult, try_slide
from stainops.settings import Fitting, Match, Method
from stainops.stains.colour_map import ColourMap
from stainops.stains.metrics import spread
from stainops.stains.profile import StainProfile
from stainops.stains.references import built_in
from stainops.storage import Location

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


def in_sampling_order(source: Location, centre_from: str | None, seed: int) -> list[ListedSlide]:
    """All slides, shuffled and dealt from each centre in turn, so that the first few span the archive."""
    slides = list_slides(source, exclude=None, memo={})
    facts = from_names([slide.id for slide in slides], centre_from)
    centres = defaultdict(list)
    for slide in random.Random(seed).sample(slides, len(slides)):
        centres[facts[slide.id]["centre"]].append(slide)
    return [slide for turn in zip_longest(*centres.values()) for slide in turn if slide]


def references(url: str | None, match: Match | None = None) -> dict[Method, StainProfile]:
    """Each method's reference: its built-in one, or its own fit of `url`."""
    try:
        found = {name: load_profile(url, Fitting(method=name)) if url else built_in(name) for name in METHODS}
        ColourMap(found[METHODS[0]], found[METHODS[0]], match)  # refused once, and not for each slide
        return found
    except StainopsError as error:
        raise SetupError(f"cannot use {url} as the reference: {error}") from None


def try_slides(
    candidates: Sequence[ListedSlide],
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


def table(trials: Sequence[Trial], headings: Sequence[str]) -> list[list[str]]:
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
