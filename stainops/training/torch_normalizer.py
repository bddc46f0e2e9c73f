"""Normalise and augment batches on the device where the model runs. Importing this module imports torch."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from stainops.errors import SetupError
from stainops.settings import Match
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import StainProfile
from stainops.training.augmentation import StainJitter, as_jitter, fresh_generator


class TorchNormalizer(torch.nn.Module):
    """A torch module without parameters that normalises and augments images. `Preprocessor.module` makes it.

    In training mode, `augment` jitters each image's stains, with draws that follow `torch.manual_seed`.
    """

    def __init__(
        self, reference: StainProfile, match: Match | None = None, augment: bool | StainJitter = False
    ) -> None:
        super().__init__()
        self.reference, self.match, self.jitter = reference, match, as_jitter(augment)

    def forward(
        self, images: torch.Tensor, profiles: StainProfile | Sequence[StainProfile] | None = None
    ) -> torch.Tensor:
        """Return (n, 3, y, x) uint8 RGB `images` normalised and jittered, with the same shape and device.

        `profiles` is the profile of the images' slide, or one profile for each image. Without it, the images
        are taken to be normalised already, and are only jittered.
        """
        if images.dtype != torch.uint8 or images.ndim != 4 or images.shape[1] != 3:
            raise SetupError(
                f"images must be uint8 of (n, 3, y, x), not {images.dtype} of {tuple(images.shape)}"
            )
        if profiles is None and self.jitter is None:
            raise SetupError("give the profile of the images' slide, such as tiles.record.profile")
        if profiles is not None:
            per_image = [profiles] * len(images) if isinstance(profiles, StainProfile) else profiles
            images = self._normalize(images, per_image)
        if self.jitter and self.training and len(images):
            rng = fresh_generator()
            draws = np.array([self.jitter.matrix(rng) for _ in range(len(images))])
            images = ColourMap(self.reference, self.reference, self.match).jitter_normalized(images, draws)
        return images

    def _normalize(self, raw: torch.Tensor, profiles: Sequence[StainProfile]) -> torch.Tensor:
        """Normalise each image by its own profile. Images that share a profile are processed together."""
        if len(profiles) != len(raw):
            raise SetupError(f"{len(raw)} images need one profile or as many, not {len(profiles)}")
        by_slide = defaultdict(list)
        for number, profile in enumerate(profiles):
            by_slide[id(profile)].append(number)
        normalized = torch.empty_like(raw)
        for numbers in by_slide.values():
            colour_map = ColourMap(profiles[numbers[0]], self.reference, self.match)
            normalized[numbers] = colour_map.normalize_planes(raw[numbers])
        return normalized
