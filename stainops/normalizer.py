"""`Normalizer`: the functions of `stainops.api` as one object, which serves as a torchvision transform."""

import os
from typing import Any, Self

from stainops.api import Url, checked_fitting, checked_reference, fit_source, load_profile, normalize_images
from stainops.images import AnyImages, Images
from stainops.settings import BUILT_IN, Match
from stainops.stains.profile import StainProfile


class Normalizer:
    """A stain normaliser for images in memory, with the `fit` and `transform` that other libraries have.

    It normalises to a built-in reference until `fit` gives it a target. It can be called and pickled, so it
    serves as a torchvision transform in the workers of a DataLoader. No tile's content makes it raise.

    Args:
        method: The method that estimates the stain vectors, as in `stainops.fit`.
        reference: A profile to normalise to, or the name of a built-in one: "classic", "deep" or "pale".
        match: "tones", "structures", "p99" or "reinhard", as in `stainops.normalize`.
        mpp: The images' resolution in µm per pixel. Give it if they are not at 20x or 40x.
        **fitting: `region`, `prior`, `p`, `residual` and `seed`, as in `stainops.fit`.

    Raises:
        SetupError: An option is invalid.

    Example:
        >>> normalizer = stainops.Normalizer().fit("demo/demo-archive/centre-a/slide-a01.tiff")
        >>> tiles = stainops.TileDataset("demo", output="raw")
        >>> batch = np.stack([tiles[0][0], tiles[1][0]])
        >>> normalizer.transform(batch).shape
        (2, 3, 224, 224)
    """

    def __init__(
        self,
        method: str = "sg-l1",
        *,
        reference: StainProfile | str = BUILT_IN,
        match: Match | None = None,
        mpp: float | None = None,
        **fitting: Any,
    ) -> None:
        self._fitting, self._prior = checked_fitting(method, mpp, fitting)
        self._reference, self._match, self._mpp = reference, match, mpp
        checked_reference(reference, method, match)

    @property
    def reference(self) -> StainProfile:
        """The profile that images are normalised to."""
        return checked_reference(self._reference, self._fitting.method, self._match)

    def fit(self, target: AnyImages | Url | StainProfile, *, accept: bool = False) -> Self:
        """Take the colours of a target as the reference.

        Args:
            target: An image, patches of one slide, a profile, or the path or URL of a slide, an image or a
                profile's .json file.
            accept: Whether to take a target that would be rejected as blank or not H&E.

        Returns:
            This normaliser.

        Raises:
            RejectedError: The target is blank, or is not H&E.
            UnreadableError: The file is damaged, or its format is not supported.
            SetupError: The target is not a colour image, or there is nothing at its path.
        """
        if isinstance(target, str | os.PathLike) and os.fspath(target).lower().endswith(".json"):
            target = load_profile(target)
        elif not isinstance(target, StainProfile):
            mpp = None if isinstance(target, str | os.PathLike) else self._mpp  # A file states its own.
            target = fit_source(target, self._fitting, self._prior, mpp, accept)
        self._reference = checked_reference(target, self._fitting.method, self._match)
        return self

    def transform(self, images: AnyImages, profile: StainProfile | None = None) -> Any:
        """Give images the colours of the reference. Calling the normaliser does the same.

        Args:
            images: An image or several, of any kind that `stainops.normalize` takes.
            profile: The profile of the images' slide, from `stainops.fit`. Without it, each image is fitted
                by itself. One without clear nuclei, such as a tile of glass, ink, fat or stroma, then keeps
                its stains, and only has its glass made white.

        Returns:
            The same kind of image, with the same shape, dtype, range and device.

        Raises:
            SetupError: `images` are not colour images, or `profile` lacks what the match needs.
        """
        return normalize_images(
            Images.of(images), profile, self._reference, self._match, self._fitting, self._prior, self._mpp
        )

    __call__ = transform

    def __repr__(self) -> str:
        options = {"method": self._fitting.method, **self._fitting.model_dump(exclude_defaults=True)}
        options |= {"match": self._match, "mpp": self._mpp}
        given = "".join(f"{name}={value!r}, " for name, value in options.items() if value is not None)
        reference = repr(self._reference) if isinstance(self._reference, str) else "<a profile>"
        return f"Normalizer({given}reference={reference})"
