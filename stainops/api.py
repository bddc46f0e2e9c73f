"""Fit, separate and normalise single images from Python."""

import logging
import os
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from stainops.errors import MissingError, SetupError
from stainops.formats.recognition import DICOM
from stainops.formats.slide import ArraySlide, Slide
from stainops.settings import Fitting, Match
from stainops.slides.fitting import assess
from stainops.slides.opening import open_slide, recognise
from stainops.slides.sampling import stacked
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import RGB, Sample, transmitted
from stainops.stains.methods.sg import denoise
from stainops.stains.profile import StainProfile, built_in
from stainops.storage import Entry, Location

log = logging.getLogger(__name__)

Url = str | os.PathLike[str]

MAX_PROFILE_BYTES = 1 << 20
MAX_SERIES_FILES = 100


def fit(
    rgb_or_url: ArrayLike | Sequence[ArrayLike] | Url,
    method: str = "sg-l1",
    *,
    mpp: float | None = None,
    accept: bool = False,
    **fitting: Any,
) -> StainProfile:
    """Estimate the stain profile of one slide. Doubts that a run would flag are logged as a warning.

    Args:
        rgb_or_url: A (y, x, 3) uint8 image; a list or (n, y, x, 3) array of patches of one slide, which
            are fitted jointly; or the path or URL of a slide or image.
        method: How the stain vectors are found: see docs/methods.md.
        mpp: µm per pixel, where the file does not say.
        accept: Fit an image that would be rejected as blank or not H&E.
        **fitting: `region`, `prior` (which may be a profile), `p`, `residual` and `seed`, as in a run.

    Raises:
        RejectedError: The image is blank, or is not H&E.

    References:
        Pérez-Bueno et al., Computer Methods and Programs in Biomedicine 211 (2021) 106453.
        Salvi, Michielli and Molinari, the same journal, 193 (2020) 105506.

    Example:
        >>> profile = stainops.fit("slide.svs")
        >>> profile.matrix.shape
        (3, 2)
    """
    prior = fitting.pop("prior") if isinstance(fitting.get("prior"), StainProfile) else None
    if isinstance(fitting.get("prior"), os.PathLike):
        fitting["prior"] = os.fspath(fitting["prior"])
    settings = Fitting.checked(method=method, **fitting)
    if mpp is not None and not 0 < mpp < np.inf:
        raise SetupError(f"mpp must be a positive number of µm per pixel, not {mpp}")
    if isinstance(rgb_or_url, str | os.PathLike):
        location = Location.parse(rgb_or_url)
        name, slide = str(location), open_slide(slide_files(location), mpp)
    elif isinstance(rgb_or_url, Sequence) or np.ndim(rgb_or_url) == 4:
        name, slide = "the patches", stacked(_patches(rgb_or_url), mpp, settings.seed)
    else:
        name, slide = "the image", ArraySlide(_pixels(rgb_or_url), mpp)
    return _fit(name, slide, settings, prior, accept)


def separate(rgb: ArrayLike, profile: StainProfile) -> NDArray[np.float32]:
    """Unmix an image into its stains, as a run stores them: pinv(M) y.

    Args:
        rgb: (y, x, 3) uint8 pixels of the slide that `profile` describes.
        profile: From `fit`.

    Returns:
        (y, x, n) float32 optical densities, in base 10: haematoxylin, eosin and any residual.

    References:
        Ruifrok and Johnston, Analytical and Quantitative Cytology and Histology 23 (2001) 291.

    Example:
        >>> haematoxylin = stainops.separate(rgb, profile)[..., 0]
    """
    _require_profile(profile)
    return ColourMap(profile, profile).separate(_pixels(rgb))


def normalize(
    rgb: ArrayLike,
    profile: StainProfile,
    reference: StainProfile | None = None,
    *,
    match: Match | None = None,
) -> RGB:
    """Give an image the colours of a reference, as a run does.

    Args:
        rgb: (y, x, 3) uint8 pixels of the slide that `profile` describes.
        profile: From `fit`.
        reference: Another profile. By default, the built-in one of the profile's method.
        match: "structures", "p99" or "reinhard": see docs/methods.md. By default, "structures", unless a
            profile holds only P99.

    Returns:
        (y, x, 3) uint8 pixels, on white glass.

    Example:
        >>> normalized = stainops.normalize(rgb, profile, stainops.fit("reference.png"))
    """
    _require_profile(profile)
    reference = built_in(profile.method) if reference is None else reference
    _require_profile(reference)
    return ColourMap(profile, reference, match).normalize(_pixels(rgb))


def posterior(rgb: ArrayLike, profile: StainProfile, *, p: float = 1) -> NDArray[np.float32]:
    """Denoised concentrations: their posterior mean under SG's prior, given the profile's vectors.

    Args:
        rgb: (y, x, 3) uint8 pixels.
        profile: From `fit`.
        p: The exponent of the penalty, from 0 (log) to 1.

    Returns:
        (y, x, 2) float32 optical densities of haematoxylin and eosin.

    References:
        Pérez-Bueno et al., Computer Methods and Programs in Biomedicine 211 (2021) 106453.

    Example:
        >>> denoised = stainops.posterior(rgb, profile, p=0.5)
    """
    _require_profile(profile)
    if not 0 <= p <= 1:
        raise SetupError(f"p must be from 0 to 1, not {p}")
    return denoise(Sample.whole(_pixels(rgb), profile.white), profile.matrix[:, :2], p)[0]


def single_stains(rgb: ArrayLike, profile: StainProfile) -> tuple[RGB, RGB]:
    """Show a (y, x, 3) uint8 image as haematoxylin alone would colour it, and as eosin alone would.

    Example:
        >>> haematoxylin, eosin = stainops.single_stains(rgb, profile)  # each (y, x, 3) uint8
    """
    amounts = separate(rgb, profile)
    haematoxylin, eosin = (transmitted(amounts[..., i, None] * profile.matrix[:, i]) for i in range(2))
    return haematoxylin, eosin


def load_profile(url: Url, fitting: Fitting | None = None, prior: StainProfile | None = None) -> StainProfile:
    """Read the profile in a .json file, or fit the slide or image at `url` with `fitting` and `prior`.

    Example:
        >>> reference = stainops.load_profile("profile.json")
    """
    location, fitting = Location.parse(url), fitting or Fitting()
    if location.name.lower().endswith(".json"):
        return _read_profile(location)
    return _fit(str(location), open_slide(slide_files(location)), fitting, prior)


def load_prior(fitting: Fitting) -> StainProfile | None:
    """The profile that `fitting.prior` names, if it names a file."""
    if fitting.prior in ("scan", "ruifrok"):
        return None
    location = Location.parse(fitting.prior)
    if not location.name.lower().endswith(".json"):
        raise SetupError(f"the prior must be scan, ruifrok or a profile's .json file, not {fitting.prior!r}")
    return _read_profile(location)


def _fit(
    name: str, slide: Slide, fitting: Fitting, prior: StainProfile | None, accept: bool = False
) -> StainProfile:
    assessment = assess(slide, fitting, prior or load_prior(fitting), accept=accept)
    if assessment.flags:
        log.warning("The profile of %s is flagged: %s", name, ", ".join(assessment.flags))
    return assessment.profile


def _read_profile(location: Location) -> StainProfile:
    if (entry := location.entry()) is None:
        raise SetupError(f"there is no profile at {location}")
    if entry.size > MAX_PROFILE_BYTES:
        raise SetupError(f"{location} is not a stain profile: it has {entry.size:,} bytes")
    return StainProfile.from_json(location.read(), str(location))


def slide_files(location: Location) -> list[Entry]:
    """The one file at `location`, or the instances of the DICOM series in that folder."""
    if entry := location.entry():
        return [entry]
    try:
        entries = list(islice(location.entries(), MAX_SERIES_FILES + 1))
    except MissingError:
        entries = []
    if not entries:
        raise SetupError(f"there is no slide or image at {location}")
    found = location.each(recognise, entries) if len(entries) <= MAX_SERIES_FILES else []
    series = {
        entry: one.series for entry, one in zip(entries, found, strict=False) if one and one.format == DICOM
    }
    if len(set(series.values())) != 1:
        raise SetupError(f"{location} is a folder; name one slide, or a folder that holds one DICOM series")
    return list(series)


def _require_profile(value: object) -> None:
    if not isinstance(value, StainProfile):
        raise SetupError(f"a profile is needed, not a {type(value).__name__}; get one from stainops.fit")


def _patches(images: Any) -> list[RGB]:
    if not len(images):
        raise SetupError("the list of patches is empty")
    return [_pixels(image) for image in images]


def _pixels(image: ArrayLike) -> RGB:
    pixels = np.asarray(image)
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise SetupError(
            f"an image must be uint8 RGB of shape (y, x, 3), not {pixels.dtype} of shape {pixels.shape}"
        )
    return pixels
