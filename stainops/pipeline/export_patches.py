"""A slide's normalised patches as files, under the paths that they have in SOURCE."""

import itertools
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from stainops.archive.patch_list import PatchList
from stainops.errors import SetupError
from stainops.formats.memory import image_file
from stainops.storage import Location, concurrently
from stainops.store.pixels import Planes
from stainops.training.reading import SlidePixels


def export_patches(slide: SlidePixels, patches: PatchList, folder: Location, quality: int) -> None:
    """A file that is already just what would be written counts as done. No other is replaced."""

    def write(path: str, planes: Planes) -> None:
        if not (file := folder / path).create(_encoded(planes, PurePosixPath(path).suffix.lower(), quality)):
            raise SetupError(f"{file} exists, and an export replaces nothing; give another folder")

    paths = iter(patches.table()["patch"].to_pylist())
    for band in slide.bands_of_patches("normalized"):
        concurrently(lambda pair: write(*pair), zip(itertools.islice(paths, len(band)), band, strict=True))


def _encoded(planes: Planes, suffix: str, quality: int) -> bytes:
    image = Image.fromarray(np.moveaxis(planes, 0, -1))
    if suffix in (".jpg", ".jpeg"):
        return image_file(image, "JPEG", quality=quality, subsampling=0)
    if suffix in (".tif", ".tiff"):
        return image_file(image, "TIFF", compression="tiff_adobe_deflate")
    return image_file(image, "PNG", compress_level=1)
