"""The Python functions that fit, separate and normalise single images, with the same arithmetic as a run.

They take every kind of image that `stainops.images` converts, and give their results in the same kind.
"""

import logging
import os
from itertools import islice
from typing import Any

import numpy as np

from stainops.errors import MissingError, SetupError
from stainops.formats.recognition import DICOM
from stainops.formats.slide import ArraySlide, Slide
from stainops.images import AnyImages, Images
from stainops.settings import BUILT_IN, Fitting, Match
from stainops.slides.fitting import assess
from stainops.slides.opening import open_slide, recognise
from stainops.slides.sampling import join_patches
from stainops.slides.single_image import normalize_alone
from stainops.stains.colour_map import ColourMap
from stainops.stains.density import Sample, transmitted_rgb
from stainops.stains.methods.sg import denoise
from stainops.stains.profile import StainProfile, built_in_reference
from stainops.storage import Entry, Location

log = logging.getLogger(__name__)

Url = str | os.PathLike[str]

MAX_PROFILE_BYTES = 1 << 20
MAX_SERIES_FILES = 100


def fit(
    rgb_or_url: AnyImages | Url,
    method: str = "sg-l1",
    *,
    mpp: float | None = None,
    accept: bool = False,
    **fitting: Any,
) -> StainProfile:
    """Estimate the stain profile of one slide. Any flags that a run would give it are logged as a warning.

    Args:
        rgb_or_url: An image of any kind that `normalize` takes; a list or batch of patches of one slide,
            which are fitted jointly; or the path or URL of a slide or image.
        method: The method that estimates the stain vectors: see docs/methods.md.
        mpp: The resolution in µm per pixel, for an array or for a file that does not record it.
        accept: Whether to fit an image that would be rejected as blank or not H&E.
        **fitting: `region`, `prior` (which may be a profile), `p`, `residual` and `seed`, as in a run.

    Returns:
        The profile. Its float64 `matrix` is (3, 2), or (3, 3) with `residual=True`.

    Raises:
        RejectedError: The image is blank, or is not H&E.
        UnreadableError: The file is damaged, or its format is not supported.
        SetupError: An argument is invalid, or there is no slide at the path.
        StorageError: The storage refused a request.

    References:
        Pérez-Bueno et al., Computer Methods and Programs in Biomedicine 211 (2021) 106453.
        Salvi, Michielli and Molinari, the same journal, 193 (2020) 105506.

    Example:
        >>> profile = stainops.fit("demo/demo-archive/centre-a/slide-a01.tiff")
        >>> profile.method, profile.matrix.shape
        ('sg-l1', (3, 2))
    """
    settings, prior = checked_fitting(method, mpp, fitting)
    return fit_source(rgb_or_url, settings, prior, mpp, accept)


def separate(rgb: AnyImages, profile: StainProfile) -> Any:
    """Unmix an image into stain concentrations, pinv(M) y, for stain matrix M and optical density y.

    Args:
        rgb: An image of the slide that `profile` describes, or several, of any kind that `normalize` takes.
        profile: The slide's profile, from `fit`.

    Returns:
        (y, x, n) float32 concentrations in base-10 optical density: haematoxylin, eosin and any residual.
        Their axes are in the order of the image's, and a tensor gives a tensor on its device.

    Raises:
        SetupError: `rgb` is not a colour image, or `profile` is not a `StainProfile`.

    References:
        Ruifrok and Johnston, Analytical and Quantitative Cytology and Histology 23 (2001) 291.

    Example:
        >>> profile = stainops.fit("demo/demo-archive/centre-a/slide-a01.tiff")
        >>> rgb = np.full((64, 64, 3), (120, 70, 150), np.uint8)  # the purple of a nucleus
        >>> concentrations = stainops.separate(rgb, profile)
        >>> concentrations.shape, concentrations.dtype
        ((64, 64, 2), dtype('float32'))
        >>> haematoxylin, eosin = concentrations[0, 0]
        >>> bool(haematoxylin > eosin)
        True
    """
    _require_profile(profile)
    return Images.of(rgb).map(ColourMap(profile, profile).separate)


def normalize(
    rgb: AnyImages,
    profile: StainProfile | None = None,
    reference: StainProfile | str | None = None,
    *,
    match: Match | None = None,
) -> Any:
    """Give an image the colours of a reference, as a run does.

    Args:
        rgb: A PIL image, a NumPy array or a torch tensor: RGB or RGBA, with its channels first or last, and
            uint8 or floats from 0 to 1 or to 255. It may also be a batch or a list of images, or an
            (image, label) pair. Transparent pixels count as glass.
        profile: The profile of the image's slide, from `fit`. Without it, each image is fitted by itself.
            One without clear nuclei, such as a tile of glass, ink, fat or stroma, then keeps its stains, and
            only has its glass made white.
        reference: The profile to normalise to, or the name of a built-in one: "classic", which is the
            default and is also called "built-in", "deep" or "pale".
        match: "tones", "structures", "p99" or "reinhard": see docs/methods.md. The default is the first of
            these that both profiles have the fields for.

    Returns:
        The same kind of image, with the same shape, dtype, range and device. Its glass is white.

    Raises:
        SetupError: An argument is invalid, a profile lacks the statistics that `match` needs, or the
            reference is built in and has no profile of this profile's method.

    Example:
        >>> tile = stainops.TileDataset("demo", output="raw")[0][0]
        >>> stainops.normalize(tile).shape
        (3, 224, 224)
        >>> profile = stainops.fit("demo/demo-archive/centre-a/slide-a01.tiff")
        >>> glass = np.full((64, 64, 3), np.ceil(profile.white), np.uint8)
        >>> stainops.normalize(glass, profile)[0, 0].tolist()
        [255, 255, 255]
    """
    return normalize_images(Images.of(rgb), profile, reference, match, Fitting())


def posterior(rgb: AnyImages, profile: StainProfile, *, p: float = 1) -> Any:
    """Return denoised concentrations: their posterior mean under the edge-preserving SG prior.

    Args:
        rgb: An image of the slide that `profile` describes, or several, of any kind that `normalize` takes.
        profile: The slide's profile, from `fit`.
        p: The exponent of the penalty on differences between neighbouring pixels, from 0 (log) to 1.

    Returns:
        (y, x, 2) float32 concentrations of haematoxylin and eosin, in base-10 optical density,
        in the form that `separate` gives.

    Raises:
        SetupError: `rgb` is not a colour image, `profile` is not a `StainProfile`, or `p` is out of range.

    References:
        Pérez-Bueno et al., Computer Methods and Programs in Biomedicine 211 (2021) 106453.

    Example:
        >>> profile = stainops.fit("demo/demo-archive/centre-a/slide-a01.tiff")
        >>> noisy = np.random.default_rng(0).normal((120, 70, 150), 5, (64, 64, 3)).astype(np.uint8)
        >>> denoised, plain = stainops.posterior(noisy, profile), stainops.separate(noisy, profile)
        >>> bool(denoised[..., 0].std() < plain[..., 0].std())
        True
    """
    _require_profile(profile)
    if not 0 <= p <= 1:
        raise SetupError(f"p must be from 0 to 1, not {p}")
    stains = profile.matrix[:, :2]
    return Images.of(rgb).map(lambda pixels: denoise(Sample.whole(pixels, profile.white), stains, p)[0])


def single_stains(rgb: AnyImages, profile: StainProfile) -> tuple[Any, Any]:
    """Return an image as it would look with only its haematoxylin, and with only its eosin.

    Args:
        rgb: An image of the slide that `profile` describes, or several, of any kind that `normalize` takes.
        profile: The slide's profile, from `fit`.

    Returns:
        The haematoxylin image and the eosin image, each on white glass and of the same kind as `rgb`.

    Raises:
        SetupError: `rgb` is not a colour image, or `profile` is not a `StainProfile`.

    Example:
        >>> profile = stainops.fit("demo/demo-archive/centre-a/slide-a01.tiff")
        >>> rgb = np.full((64, 64, 3), (120, 70, 150), np.uint8)  # the purple of a nucleus
        >>> haematoxylin, eosin = stainops.single_stains(rgb, profile)
        >>> haematoxylin.shape, bool(haematoxylin.mean() < eosin.mean())
        ((64, 64, 3), True)
    """
    images = Images.of(rgb)
    amounts = separate(images.pixels, profile)
    haematoxylin, eosin = (
        images.like([transmitted_rgb(each[..., stain, None] * profile.matrix[:, stain]) for each in amounts])
        for stain in range(2)
    )
    return haematoxylin, eosin


def load_profile(url: Url, fitting: Fitting | None = None, prior: StainProfile | None = None) -> StainProfile:
    """Read a profile from a .json file, or fit the profile of a slide or image.

    Args:
        url: The path or URL of a profile's .json file, a slide or an image.
        fitting: The settings with which to fit a slide or image. The defaults are those of `fit`.
        prior: The Bayesian methods' prior, to use instead of the one that `fitting` names.

    Returns:
        The profile. Its float64 `matrix` is (3, 2), or (3, 3) with a residual.

    Raises:
        SetupError: There is nothing at `url`, or the .json file is not a valid profile.
        RejectedError: The image is blank, or is not H&E.
        UnreadableError: The slide is damaged, or its format is not supported.
        StorageError: The storage refused a request.

    Example:
        >>> from pathlib import Path
        >>> profile = stainops.fit("demo/demo-archive/centre-a/slide-a01.tiff")
        >>> _ = Path("profile.json").write_text(profile.model_dump_json())
        >>> stainops.load_profile("profile.json") == profile
        True
    """
    location, fitting = Location.parse(url), fitting or Fitting()
    if location.name.lower().endswith(".json"):
        return _read_profile(location)
    return _fit(str(location), open_slide(slide_files(location)), fitting, prior)


def checked_fitting(
    method: str, mpp: float | None, options: dict[str, Any]
) -> tuple[Fitting, StainProfile | None]:
    """Check a user's options for a fit, and return them as settings, with the prior's profile if any."""
    options = dict(options)
    prior = options.pop("prior") if isinstance(options.get("prior"), StainProfile) else None
    if isinstance(options.get("prior"), os.PathLike):
        options["prior"] = os.fspath(options["prior"])
    fitting = Fitting.checked(method=method, **options)
    if mpp is not None and not 0 < mpp < np.inf:
        raise SetupError(f"mpp must be a positive number of µm per pixel, not {mpp}")
    return fitting, prior or load_prior(fitting)


def fit_source(
    source: AnyImages | Url, fitting: Fitting, prior: StainProfile | None, mpp: float | None, accept: bool
) -> StainProfile:
    """Return the profile of whatever `fit` takes, with settings that are already checked."""
    if isinstance(source, str | os.PathLike):
        location = Location.parse(source)
        return _fit(str(location), open_slide(slide_files(location), mpp), fitting, prior, accept)
    images = Images.of(source)
    if images.is_single:
        return _fit("the image", ArraySlide(images.pixels[0], mpp), fitting, prior, accept)
    if not images.pixels:
        raise SetupError("the list of patches is empty")
    return _fit("the patches", join_patches(images.pixels, mpp, fitting.seed), fitting, prior, accept)


def normalize_images(
    images: Images,
    profile: StainProfile | None,
    reference: StainProfile | str | None,
    match: Match | None,
    fitting: Fitting,
    prior: StainProfile | None = None,
    mpp: float | None = None,
) -> Any:
    """Normalise images by their slide's profile or, if that is None, each by a fit with these settings."""
    if profile is not None:
        _require_profile(profile)
    target = checked_reference(reference, profile.method if profile else fitting.method, match)
    if profile is not None:
        return images.map(ColourMap(profile, target, match).normalize)
    return images.map(lambda rgb: normalize_alone(ArraySlide(rgb, mpp), target, match, fitting, prior))


def checked_reference(reference: StainProfile | str | None, method: str, match: Match | None) -> StainProfile:
    """Return the profile that `reference` means for a method, or raise if `match` cannot use it."""
    if reference is None or isinstance(reference, str):
        reference = built_in_reference(method, BUILT_IN if reference is None else reference)
    _require_profile(reference)
    if match is not None and match not in reference.matches:
        ColourMap(reference, reference, match)  # This raises, and says which matches there are.
    return reference


def load_prior(fitting: Fitting) -> StainProfile | None:
    """Read the profile file that `fitting.prior` names. Return None if the prior is "scan" or "ruifrok"."""
    if fitting.prior in ("scan", "ruifrok"):
        return None
    location = Location.parse(fitting.prior)
    if not location.name.lower().endswith(".json"):
        raise SetupError(f"the prior must be scan, ruifrok or a profile's .json file, not {fitting.prior!r}")
    return _read_profile(location)


def slide_files(location: Location) -> list[Entry]:
    """Return the files of one slide: the file at `location`, or the DICOM series in that folder."""
    if entry := location.entry():
        return [entry]
    try:
        entries = list(islice(location.entries(), MAX_SERIES_FILES + 1))
    except MissingError:
        entries = []
    if not entries:
        raise SetupError(f"there is no slide or image at {location}")
    kinds = location.each(recognise, entries) if len(entries) <= MAX_SERIES_FILES else []
    recognised = zip(entries, kinds, strict=False)
    series = {entry: kind.series for entry, kind in recognised if kind and kind.format == DICOM}
    if len(set(series.values())) != 1:
        raise SetupError(f"{location} is a folder; name one slide, or a folder that holds one DICOM series")
    return list(series)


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


def _require_profile(value: object) -> None:
    if not isinstance(value, StainProfile):
        raise SetupError(f"a profile is needed, not a {type(value).__name__}; get one from stainops.fit")
