"""Files of each slide format, built from known pixels."""

import numpy as np

from stainops.formats.slide import Box
from stainops.slides.opening import open_slide
from stainops.storage import Location

SECRET = "Doe^Jane"
"""Stands wherever a scanner would write what it knows of the patient."""
LABEL_COLOUR = (0, 255, 0)


def picture(width=600, height=440, seed=0):
    """Smooth enough for JPEG, different everywhere, and different in each channel."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:height, :width].astype(np.float32)
    waves = [
        np.sin(x / rng.uniform(9, 30) + rng.uniform(0, 6)) * np.cos(y / rng.uniform(9, 30) + x * y / 9e4)
        for _ in range(3)
    ]
    return (np.stack(waves, axis=-1) * [45, 70, 45] + [205, 130, 180]).astype(np.uint8)


def label(width=96, height=64):
    return np.full((height, width, 3), LABEL_COLOUR, np.uint8)


def shrink(rgb, factor):
    """Block means, dropping the part-blocks at the edges."""
    height, width = rgb.shape[0] // factor, rgb.shape[1] // factor
    blocks = rgb[: height * factor, : width * factor].reshape(height, factor, width, factor, 3)
    return np.floor(blocks.mean(axis=(1, 3)) + 0.5).astype(np.uint8)


def opened(*paths, mpp=None):
    return open_slide([Location.parse(path).entry() for path in paths], mpp)


def whole(slide, level=0):
    return slide.read(level, Box(0, 0, slide.levels[level].width, slide.levels[level].height))


def difference(one, other):
    assert one.shape == other.shape
    return np.abs(one.astype(int) - other).max()


def openslide_pixels(path, level=0, box=None):
    """What OpenSlide reads, laid on white."""
    import openslide

    with openslide.OpenSlide(path) as slide:
        x, y, *size = box or (0, 0, *slide.level_dimensions[level])
        rgba = np.array(slide.read_region((x, y), level, tuple(size)))
    return np.where(rgba[..., 3:] == 0, 255, rgba[..., :3]).astype(np.uint8)


def openslide_origin(path):
    import openslide

    with openslide.OpenSlide(path) as slide:
        return tuple(int(slide.properties.get(f"openslide.bounds-{axis}", 0)) for axis in "xy")
