"""Fitting: estimating the stain profile of a slide.

`assess` surveys a slide, checks that it is suitable, samples crops from it and fits them with `fit_crops`.
`before_and_after` measures how normalising changes the appearance of the sampled tissue.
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
from stainops.slides.sampling import FULL_SHARE, Crops, largest_region, sample_crops, slide_to_fit
from stainops.slides.stain_check import stain_evidence
from stainops.slides.survey import Survey, survey
from stainops.slides.verdict import (
    Amounts,
    OtherStainError,
    RejectedWithSurveyError,
    judge_sample,
    judge_survey,
)
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, Estimate, Matrix, Sample, optical_density
from stainops.stains.matches.structures import (
    assumed_structures,
    measure_tissue,
    reliable_sample,
    stained_pixels,
)
from stainops.stains.matches.tones import assumed_tones
from stainops.stains.methods import StainEstimator, estimators
from stainops.stains.methods.ruifrok import estimate_one_stain
from stainops.stains.metrics import lab_moments, nmi, residual_share
from stainops.stains.profile import MIN_WHITE, StainProfile
from stainops.stains.vectors import RUIFROK, validate_stains, with_residual

_STATISTICS_PIXELS = 250_000
_MIN_TISSUE_PIXELS = 16
_MIN_P99 = 0.01  # The 99th percentile of an absent stain can be zero or negative.
_POOR_FIT_RESIDUAL = 0.12
ONE_STAIN = "one stain"
_FALLBACK_FLAGS = ("fallback",)

Attempt = tuple[StainEstimator, tuple[str, ...]]
"""An estimator of stain vectors, and the flags that a slide gets if its estimate is used."""


@dataclass(frozen=True)
class Assessment:
    """A slide's profile, masks, crops and quality flags, none of which depend on the reference."""

    profile: StainProfile
    survey: Survey
    flags: tuple[str, ...]
    crops: Crops
    amounts: Amounts
    stain_evidence: dict[str, float]
    """The colour statistics from which `stain_check` judges whether the slide is H&E."""


class Appearance(Frozen):
    """The NMI of tissue pixels, and their mean and standard deviation in CIELAB."""

    nmi: float
    lab_mean: tuple[float, float, float]
    lab_sd: tuple[float, float, float]

    @classmethod
    def of(cls, pixels: RGB) -> Self:
        """Measure the appearance of (n, 3) uint8 pixels."""
        mean, sd = lab_moments(pixels)
        return cls(nmi=nmi(pixels), lab_mean=tuple(mean), lab_sd=tuple(sd))


def assess(
    slide: Slide,
    fitting: Fitting,
    prior: StainProfile | None = None,
    *,
    accept: bool = False,
    known_he: bool = False,
    outlines: Outlines | None = None,
) -> Assessment:
    """Survey, check and fit a slide. The same slide and settings always give the same result.

    Args:
        slide: An open slide.
        fitting: The settings of the fit.
        prior: The profile that `fitting.prior` names, if it names one.
        accept: Whether to fit an unsuitable slide anyway, and flag it as "overruled".
        known_he: Whether the slide is known to be H&E, so that it is not rejected for its colour.
        outlines: The areas that a person drew to correct the masks.

    Raises:
        RejectedError: If the slide is unsuitable, such as blank or not H&E.
    """
    slide = slide_to_fit(slide, fitting.seed)
    surveyed = survey(slide, outlines)
    amounts: Amounts = {}
    overruled: list[str] = []
    other_stain = False

    def run_check(check: Callable[[], Amounts]) -> None:
        nonlocal other_stain
        try:
            amounts.update(check())
        except RejectedError as rejection:
            # Another stain may leave no clean tissue, so it also explains any later rejection.
            other_stain |= isinstance(rejection, OtherStainError)
            if accept:
                overruled.append("overruled")
            elif not (known_he and other_stain):
                raise RejectedWithSurveyError(str(rejection), surveyed) from None

    run_check(lambda: judge_survey(surveyed))
    crops = sample_crops(slide, surveyed, surveyed.tissue, fitting.seed)
    run_check(lambda: _judge_crops(crops, slide.mpp))
    if fitting.region == "largest":
        largest = sample_crops(slide, surveyed, largest_region(surveyed), fitting.seed).reduced
        crops = replace(crops, reduced=largest) if _has_tissue(largest) else crops
    profile, fit_flags = fit_crops(
        crops, fitting, prior, one_stain=ONE_STAIN in amounts, coarse="low resolution" in amounts
    )
    flags = tuple(dict.fromkeys([*overruled, *amounts, *fit_flags]))
    if "poor fit" in flags:
        amounts["poor fit"] = round(profile.residual, 4)
    return Assessment(profile, surveyed, flags, crops, amounts, stain_evidence(surveyed, crops.native))


def fit_crops(
    crops: Crops,
    fitting: Fitting,
    prior: StainProfile | None = None,
    *,
    one_stain: bool = False,
    coarse: bool = False,
) -> tuple[StainProfile, tuple[str, ...]]:
    """Return the profile of a slide's crops, and the flags that mark a doubtful fit.

    Only clean tissue is used. Stain vectors, structures and tones come from the reduced crops, and the
    other statistics from the native ones. `one_stain` says that only one stain is visible, and `coarse` that
    the pixels are too large to show nuclei. Either selects a fallback estimate.
    """
    reduced, native = crops.reduced, crops.native
    measured = measure_tissue(reduced) if _has_tissue(reduced) and not (one_stain or coarse) else None
    structures, tones = measured or (None, None)
    attempts = _attempts(fitting, _prior_matrix(fitting, prior), one_stain, coarse)
    trusted = reduced if structures is None else reliable_sample(reduced, structures)
    estimate, flags = _first_valid_estimate(attempts, trusted)
    flags = _FALLBACK_FLAGS if structures is None else flags
    matrix, channels = with_residual(estimate.matrix), 3 if fitting.residual else 2
    pixels = native.colours(_STATISTICS_PIXELS) if _has_tissue(native) else native.rgb[0].reshape(-1, 3)
    densities = optical_density(pixels, native.white)
    stained = densities[stained_pixels(densities, structures)]
    p99 = np.percentile(np.linalg.inv(matrix) @ stained.T, 99, axis=1)
    if structures is None:
        structures = assumed_structures(stained, estimate.matrix)
        tones = assumed_tones(structures)
    profile = StainProfile(
        matrix=matrix[:, :channels],
        white=np.maximum(native.white, MIN_WHITE),
        p99=np.maximum(p99, [_MIN_P99, _MIN_P99, 0])[:channels],
        structures=structures,
        tones=tones,
        lab=lab_moments(pixels),
        padded=crops.padded,
        method=fitting.method,
        iterations=estimate.iterations,
        converged=estimate.converged,
        residual=residual_share(reduced.densities(_STATISTICS_PIXELS), estimate.matrix),
    )
    return profile, (*flags, "poor fit") if profile.residual > _POOR_FIT_RESIDUAL else flags


def before_and_after(sample: Sample, colour_map: ColourMap) -> tuple[Appearance, Appearance]:
    """Return the appearance of a sample's tissue as scanned, and of the same pixels once normalised."""
    pixels = full_crops(sample).colours(_STATISTICS_PIXELS)
    return Appearance.of(pixels), Appearance.of(colour_map.normalize(pixels[None])[0])


def full_crops(sample: Sample) -> Sample:
    """Return the crops that are mostly tissue.

    If those hold under half of the sample's tissue, return the fullest crops that together hold half.
    """
    shares = np.array([np.count_nonzero(mask) / mask.size for mask in sample.tissue])
    if not shares.any():  # The slide is blank, and its rejection was overruled.
        return Sample(sample.rgb, ~sample.tissue, sample.white)
    full = shares >= min(FULL_SHARE, np.quantile(shares, 0.5, weights=shares, method="inverted_cdf"))
    return sample.subset(full)


def _judge_crops(crops: Crops, mpp: float | None) -> Amounts:
    """Return the flags of the crops, and raise `RejectedError` if they have too little tissue to fit."""
    if not (_has_tissue(crops.native) and _has_tissue(crops.reduced)):
        raise RejectedError("blank: there is too little clean tissue to fit")
    return judge_sample(crops.native, mpp)


def _has_tissue(sample: Sample) -> bool:
    return int(np.count_nonzero(sample.tissue)) >= _MIN_TISSUE_PIXELS


def _prior_matrix(fitting: Fitting, prior: StainProfile | None) -> Matrix | None:
    """Return the (3, 2) stain matrix of the prior, or None if it is to be estimated with SCAN."""
    if prior is not None:
        return prior.matrix[:, :2]
    if fitting.prior not in ("scan", "ruifrok"):
        raise SetupError(f"the prior {fitting.prior!r} is neither scan nor ruifrok, and no profile was given")
    return RUIFROK if fitting.prior == "ruifrok" else None


def _attempts(fitting: Fitting, prior: Matrix | None, one_stain: bool, coarse: bool) -> list[Attempt]:
    """Return the estimators to try, in order.

    The requested method comes first if the slide can show it two stains. The fallback is SG from fixed
    vectors, or a single-stain estimate.
    """
    usual = RUIFROK if prior is None else prior
    requested = estimators(prior, fitting.p)[fitting.method], ()
    fallback = estimators(usual)["sg-l1"], _FALLBACK_FLAGS
    if fitting.method == "ruifrok":
        return [requested]
    if one_stain:
        return [(partial(estimate_one_stain, usual=usual), _FALLBACK_FLAGS)]
    return [fallback] if coarse else [requested, fallback]


def _first_valid_estimate(attempts: list[Attempt], sample: Sample) -> tuple[Estimate, tuple[str, ...]]:
    """Return the first valid estimate with its flags, or Ruifrok's vectors if there is none."""
    for estimator, flags in attempts if _has_tissue(sample) else ():
        estimate = estimator(sample)
        with suppress(RejectedError):
            return replace(estimate, matrix=validate_stains(estimate.matrix)), flags
    return Estimate(RUIFROK, converged=False), _FALLBACK_FLAGS
