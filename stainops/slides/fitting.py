"""From a slide to its profile, its flags, or the reason why it has none.

How a slide's tissue looks, before and after it is normalised.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from stainops.errors import RejectedError, SetupError
from stainops.formats.slide import Slide
from stainops.models import Frozen
from stainops.settings import Fitting
from stainops.slides.annotations import Outlines
from stainops.slides.sampling import FULL_SHARE, Crops, largest_region, sample_crops, specimen
from stainops.slides.stain_check import stain_evidence
from stainops.slides.survey import Survey, survey
from stainops.slides.verdict import Amounts, OtherStainError, SurveyedError, judge_sample, judge_survey
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, Estimate, Matrix, Sample, optical_density
from stainops.stains.matches.structures import (
    assumed_structures,
    measure_structures,
    stained_pixels,
    trusted_structures,
)
from stainops.stains.methods import StainEstimator, estimators
from stainops.stains.methods.ruifrok import estimate_one_stain
from stainops.stains.metrics import lab_moments, nmi, residual_share
from stainops.stains.profile import MIN_WHITE, StainProfile
from stainops.stains.vectors import RUIFROK, validated, with_residual

STATISTICS_PIXELS = 250_000
MIN_TISSUE_PIXELS = 16
MIN_P99 = 0.01  # an absent stain's P99 can be zero or less
POOR_FIT_RESIDUAL = 0.12
ONE_STAIN, COARSE, FALLBACK = "one stain", "low resolution", ("fallback",)

Attempt = tuple[StainEstimator, tuple[str, ...]]  # and the flags that its result earns


@dataclass(frozen=True)
class Assessment:
    """All that is learnt about a slide before a reference is known."""

    profile: StainProfile
    survey: Survey
    flags: tuple[str, ...]
    crops: Crops
    amounts: Amounts
    stain_evidence: dict[str, float]


def assess(
    slide: Slide,
    fitting: Fitting,
    prior: StainProfile | None = None,
    *,
    accept: bool = False,
    known_he: bool = False,
    outlines: Outlines | None = None,
) -> Assessment:
    """Survey, judge and fit a slide. The same slide and settings always give the same result.

    `prior` is the profile that `fitting.prior` names, if it names one. An unsuitable slide raises
    `RejectedError`, unless `accept` overrules that. One that is `known_he` is not rejected for its colour.
    """
    slide = specimen(slide, fitting.seed)
    seen = survey(slide, outlines)
    amounts: Amounts = {}
    overruled: list[str] = []
    off_colour = False

    def heed(judge: Callable[[], Amounts]) -> None:
        nonlocal off_colour
        try:
            amounts.update(judge())
        except RejectedError as rejection:
            off_colour |= isinstance(rejection, OtherStainError)  # which may also leave no clean tissue
            if accept:
                overruled.append("overruled")
            elif not (known_he and off_colour):
                raise SurveyedError(str(rejection), seen) from None

    heed(lambda: judge_survey(seen))
    crops = sample_crops(slide, seen, seen.tissue, fitting.seed)
    heed(lambda: _judge_patches(crops, slide.mpp))
    if fitting.region == "largest":
        largest = sample_crops(slide, seen, largest_region(seen), fitting.seed).reduced
        crops = replace(crops, reduced=largest) if _has_tissue(largest) else crops
    profile, doubts = fit_crops(
        crops, fitting, prior, one_stain=ONE_STAIN in amounts, coarse=COARSE in amounts
    )
    flags = tuple(dict.fromkeys([*overruled, *amounts, *doubts]))
    if "poor fit" in flags:
        amounts["poor fit"] = round(profile.residual, 4)
    return Assessment(profile, seen, flags, crops, amounts, stain_evidence(seen, crops.native))


def fit_crops(
    crops: Crops,
    fitting: Fitting,
    prior: StainProfile | None = None,
    *,
    one_stain: bool = False,
    coarse: bool = False,
) -> tuple[StainProfile, tuple[str, ...]]:
    """The profile, with flags for a doubtful fit. What is not H&E has no part in it.

    Vectors and structures come from the reduced crops, and the other statistics from the native ones.
    """
    reduced, native = crops.reduced, crops.native
    found = measure_structures(reduced) if _has_tissue(reduced) and not (one_stain or coarse) else None
    attempts = _attempts(fitting, _prior_matrix(fitting, prior), one_stain, coarse)
    estimate, flags = _first_valid(attempts, reduced if found is None else trusted_structures(reduced, found))
    flags = FALLBACK if found is None else flags
    matrix, channels = with_residual(estimate.matrix), 3 if fitting.residual else 2
    pixels = native.colours(STATISTICS_PIXELS) if _has_tissue(native) else native.rgb[0].reshape(-1, 3)
    densities = optical_density(pixels, native.white)
    stained = densities[stained_pixels(densities, found)]
    p99 = np.percentile(np.linalg.inv(matrix) @ stained.T, 99, axis=1)
    profile = StainProfile(
        matrix=matrix[:, :channels],
        white=np.maximum(native.white, MIN_WHITE),
        p99=np.maximum(p99, [MIN_P99, MIN_P99, 0])[:channels],
        structures=assumed_structures(stained, estimate.matrix) if found is None else found,
        lab=lab_moments(pixels),
        padded=crops.padded,
        method=fitting.method,
        iterations=estimate.iterations,
        converged=estimate.converged,
        residual=residual_share(reduced.densities(STATISTICS_PIXELS), estimate.matrix),
    )
    return profile, (*flags, "poor fit") if profile.residual > POOR_FIT_RESIDUAL else flags


def _prior_matrix(fitting: Fitting, prior: StainProfile | None) -> Matrix | None:
    if prior is not None:
        return prior.matrix[:, :2]
    if fitting.prior not in ("scan", "ruifrok"):
        raise SetupError(f"the prior {fitting.prior!r} is neither scan nor ruifrok, and no profile was given")
    return RUIFROK if fitting.prior == "ruifrok" else None


def _has_tissue(sample: Sample) -> bool:
    return int(np.count_nonzero(sample.tissue)) >= MIN_TISSUE_PIXELS


def _judge_patches(crops: Crops, mpp: float | None) -> Amounts:
    native = crops.native
    if not (_has_tissue(native) and _has_tissue(crops.reduced)):
        raise RejectedError("blank: there is too little clean tissue to fit")
    return judge_sample(list(native.rgb), list(native.tissue), native.white, mpp)


def _attempts(fitting: Fitting, prior: Matrix | None, one_stain: bool, coarse: bool) -> list[Attempt]:
    """The method's own estimate, if the slide can show it two stains, and then SG's from fixed vectors."""
    usual = RUIFROK if prior is None else prior
    own, safe = (estimators(prior, fitting.p)[fitting.method], ()), (estimators(usual)["sg-l1"], FALLBACK)
    if fitting.method == "ruifrok":
        return [own]
    if one_stain:
        return [(partial(estimate_one_stain, usual=usual), FALLBACK)]
    return [safe] if coarse else [own, safe]


def _first_valid(attempts: list[Attempt], sample: Sample) -> tuple[Estimate, tuple[str, ...]]:
    """If none is, Ruifrok's vectors stand in."""
    for estimator, flags in attempts if _has_tissue(sample) else ():
        estimate = estimator(sample)
        with suppress(RejectedError):
            return replace(estimate, matrix=validated(estimate.matrix)), flags
    return Estimate(RUIFROK, converged=False), FALLBACK


class Appearance(Frozen):
    """Statistics of tissue pixels."""

    nmi: float
    lab_mean: tuple[float, float, float]
    lab_sd: tuple[float, float, float]

    @classmethod
    def of(cls, pixels: RGB) -> Self:
        """From (n, 3) pixels."""
        mean, sd = lab_moments(pixels)
        return cls(nmi=nmi(pixels), lab_mean=tuple(mean), lab_sd=tuple(sd))


def before_and_after(sample: Sample, colour_map: ColourMap) -> tuple[Appearance, Appearance]:
    """Of the same pixels, as scanned and normalised."""
    pixels = full_crops(sample).colours(STATISTICS_PIXELS)
    return Appearance.of(pixels), Appearance.of(colour_map.normalize(pixels[None])[0])


def full_crops(sample: Sample) -> Sample:
    """The crops that are mostly tissue or, if under half of the tissue is in such, the fullest half."""
    shares = np.array([np.count_nonzero(mask) / mask.size for mask in sample.tissue])
    if not shares.any():  # a blank slide whose rejection was overruled
        return Sample(sample.rgb, ~sample.tissue, sample.white)
    full = shares >= min(FULL_SHARE, np.quantile(shares, 0.5, weights=shares, method="inverted_cdf"))
    return sample.subset(full)
