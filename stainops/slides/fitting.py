"""Fitting: estimating the stain profile of a slide.

`assess` surveys a slide, checks that it is suitable, and samples crops from it. Its `Assessment` computes
the profile and the flags on demand, so that normalising one image costs only what it uses.
`before_and_after` measures how normalising changes the appearance of the sampled tissue.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from stainops.errors import RejectedError, SetupError
from stainops.formats.slide import Slide
from stainops.models import Frozen
from stainops.settings import Fitting, Match
from stainops.slides.annotations import Outlines
from stainops.slides.sampling import FULL_SHARE, Crops, largest_region, sample_crops, slide_to_fit
from stainops.slides.stain_check import stain_evidence
from stainops.slides.survey import Survey, survey
from stainops.slides.verdict import (
    Amounts,
    OtherStainError,
    RejectedWithSurveyError,
    judge_artefacts,
    judge_focus,
    judge_staining,
    require_stained_tissue,
)
from stainops.stains.colour_map import ColourMap, Recolouring
from stainops.stains.density import RGB, Estimate, Matrix, Sample, optical_density
from stainops.stains.matches.tones import Tones, assumed_tones
from stainops.stains.measurement import (
    assumed_structures,
    measure_tissue,
    reliable_sample,
    stained_pixels,
)
from stainops.stains.methods import StainEstimator, estimators
from stainops.stains.methods.ruifrok import estimate_one_stain
from stainops.stains.metrics import lab_moments, nmi, residual_share
from stainops.stains.profile import MIN_WHITE, StainProfile
from stainops.stains.quantiles import quantile
from stainops.stains.vectors import RUIFROK, validate_stains, with_residual

_STATISTICS_PIXELS = 250_000
_MIN_TISSUE_PIXELS = 16
_MIN_P99 = 0.01  # The 99th percentile of an absent stain can be zero or negative.
_POOR_FIT_RESIDUAL = 0.12
ONE_STAIN, _COARSE = "one stain", "low resolution"
_FALLBACK_FLAGS = ("fallback",)

Attempt = tuple[StainEstimator, tuple[str, ...]]
"""An estimator of stain vectors, and the flags that a slide gets if its estimate is used."""


@dataclass(frozen=True, eq=False)
class Assessment:
    """A slide's profile, masks, crops and quality flags, none of which depend on the reference."""

    survey: Survey
    crops: Crops
    _fitting: Fitting
    _prior: StainProfile | None
    _staining: Amounts
    """The flags that decide how the slide is fitted."""
    _checks: Sequence[Callable[[], Amounts]]
    """The checks that give the slide's flags, other than those of the fit."""
    _is_overruled: bool

    @property
    def profile(self) -> StainProfile:
        return self._fitted[0]

    @cached_property
    def flags(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*["overruled"] * self._is_overruled, *self._checked, *self._fitted[1]]))

    @cached_property
    def amounts(self) -> Amounts:
        poor_fit = {"poor fit": round(self.profile.residual, 4)} if "poor fit" in self.flags else {}
        return self._checked | poor_fit

    @cached_property
    def stain_evidence(self) -> dict[str, float]:
        """The colour statistics from which `stain_check` judges whether the slide is H&E."""
        return stain_evidence(self.survey, self.crops.native)

    @cached_property
    def colours(self) -> tuple[Matrix, Matrix] | None:
        """The profile's structures and tones, or None if they cannot be measured and are assumed."""
        return _measure_colours(self.crops.reduced, self._staining)

    def recolouring(self, reference: StainProfile, match: Match | None = None) -> Recolouring:
        """Return the map of `ColourMap(self.profile, reference, match)` from scanned to normalised RGB.

        The "tones" match uses no stain vectors, which are slow to estimate, so they are left out for it.
        """
        if (match or reference.matches[0]) == "tones" and self.colours:
            matcher = Tones.from_colours(*self.colours, reference)
            return Recolouring(matcher, np.maximum(self.survey.white, MIN_WHITE), self.crops.padded)
        return ColourMap(self.profile, reference, match)

    @cached_property
    def _checked(self) -> Amounts:
        return {flag: amount for check in self._checks for flag, amount in check().items()}

    @cached_property
    def _fitted(self) -> tuple[StainProfile, tuple[str, ...]]:
        return _fit_stains(self.crops, self.colours, self._fitting, self._prior, self._staining)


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
    staining: Amounts = {}
    checks: list[Callable[[], Amounts]] = []
    rejections: list[RejectedError] = []

    @contextmanager
    def unless_overruled() -> Iterator[None]:
        try:
            yield
        except RejectedError as rejection:
            rejections.append(rejection)
            # Another stain may leave no clean tissue, so it also explains any later rejection.
            other_stain = any(isinstance(each, OtherStainError) for each in rejections)
            if not (accept or (known_he and other_stain)):
                raise RejectedWithSurveyError(str(rejection), surveyed) from None

    with unless_overruled():
        require_stained_tissue(surveyed)
        checks.append(partial(judge_artefacts, surveyed))
    crops = sample_crops(slide, surveyed, surveyed.tissue, fitting.seed)
    with unless_overruled():
        staining = _judge_crops(crops, slide.mpp)
        checks += [staining.copy, partial(judge_focus, crops.native, slide.mpp)]
    if fitting.region == "largest":
        largest = sample_crops(slide, surveyed, largest_region(surveyed), fitting.seed).reduced
        crops = replace(crops, reduced=largest) if _has_tissue(largest) else crops
    return Assessment(surveyed, crops, fitting, prior, staining, checks, accept and bool(rejections))


def fit_crops(
    crops: Crops, fitting: Fitting, prior: StainProfile | None = None
) -> tuple[StainProfile, tuple[str, ...]]:
    """Return the profile of crops that show both stains, and the flags that mark a doubtful fit."""
    return _fit_stains(crops, _measure_colours(crops.reduced, ()), fitting, prior, ())


def _measure_colours(reduced: Sample, staining: Collection[str]) -> tuple[Matrix, Matrix] | None:
    """Return a sample's structures and tones, or None if it cannot show them."""
    shows_nuclei = _has_tissue(reduced) and ONE_STAIN not in staining and _COARSE not in staining
    return measure_tissue(reduced) if shows_nuclei else None


def _fit_stains(
    crops: Crops,
    colours: tuple[Matrix, Matrix] | None,
    fitting: Fitting,
    prior: StainProfile | None,
    staining: Collection[str],
) -> tuple[StainProfile, tuple[str, ...]]:
    """Return the profile of crops with these structures and tones, and the flags that mark a doubtful fit.

    Only clean tissue is used. Stain vectors come from the reduced crops, and the other statistics from the
    native ones. A `staining` flag for one stain or for low resolution selects a fallback estimate.
    """
    reduced, native = crops.reduced, crops.native
    structures, tones = colours or (None, None)
    attempts = _attempts(fitting, _prior_matrix(fitting, prior), ONE_STAIN in staining, _COARSE in staining)
    trusted = reduced if structures is None else reliable_sample(reduced, structures)
    estimate, flags = _first_valid_estimate(attempts, trusted)
    flags = _FALLBACK_FLAGS if structures is None else flags
    matrix, channels = with_residual(estimate.matrix), 3 if fitting.residual else 2
    pixels = native.colours(_STATISTICS_PIXELS) if _has_tissue(native) else native.rgb[0].reshape(-1, 3)
    densities = optical_density(pixels, native.white)
    stained = densities.compress(stained_pixels(densities, structures), axis=0)
    p99 = quantile(np.linalg.inv(matrix).astype(np.float32) @ stained.T, 0.99)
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
    return judge_staining(crops.native, mpp)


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
