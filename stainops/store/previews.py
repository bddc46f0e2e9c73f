"""The pictures in a slide's ledger, which the report shows straight from there."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageColor

from stainops.errors import RejectedError
from stainops.formats.slide import image_file
from stainops.slides.fitting import Assessment
from stainops.slides.masks.morphology import erode
from stainops.slides.survey import Survey
from stainops.slides.verdict import SurveyedError
from stainops.stains.density import RGB, Mask, Sample
from stainops.storage import Location
from stainops.store.ledger import EXAMPLE, MASKS, NORMALIZED, OVERLAY, THUMBNAIL
from stainops.store.masks import encode_masks

MASK_COLOURS = {
    "section": "#00875a",
    "fat": "#c9a400",
    "artefacts": "#ff7a00",
    "folds": "#e0002a",
    "ink": "#00b4ff",
    "excluded": "#404040",
}
WHOLE_SIDE = 640
TILE_SIDE = 224
_GAP = 4  # between tiles
_HATCH = 8  # pixels from one line to the next


def pictures(assessment: Assessment, width: int, normalize: Callable[[RGB], RGB]) -> dict[str, bytes]:
    """The files for the ledger of a slide whose stored image is `width` wide."""
    whole = _shrunk(assessment.survey.overview)
    tiles = _examples(assessment.crops.native)
    return {
        MASKS: encode_masks(assessment.survey, width),
        **_as_surveyed(assessment.survey, whole),
        NORMALIZED: _jpeg(normalize(whole)),
        EXAMPLE: _jpeg(
            np.hstack([_in_two_columns(tiles), _in_two_columns([normalize(tile) for tile in tiles])])
        ),
    }


def rejected_pictures(rejection: RejectedError) -> dict[str, bytes]:
    """A thumbnail and its overlay, unless the slide was rejected before any pixel was read."""
    if not isinstance(rejection, SurveyedError):
        return {}
    return _as_surveyed(rejection.survey, _shrunk(rejection.survey.overview))


def typical_tile(ledger: Location) -> tuple[Image.Image, Image.Image]:
    """The first of the example's tiles, as scanned and normalised."""
    pair = Image.open(io.BytesIO((ledger / EXAMPLE).read()))
    half = pair.width // 2
    width, height = min(half, TILE_SIDE), min(pair.height, TILE_SIDE)
    return pair.crop((0, 0, width, height)), pair.crop((half, 0, half + width, height))


def overlay(survey: Survey, size: tuple[int, int]) -> Image.Image:
    """The section outlined and the rest hatched: a wash of colour would pass for pen."""
    width, height = size
    hatching = np.add.outer(np.arange(height), np.arange(width)) % _HATCH == 0
    layer = np.zeros((height, width), np.uint8)
    for number, name in enumerate(MASK_COLOURS, 1):
        area = _resized(getattr(survey, name), size)
        if name == "section":
            layer[area & ~erode(area, 1)] = number
        else:
            layer[area & (hatching | ~erode(area, 1))] = number
    image = Image.fromarray(layer)
    image.putpalette(
        [level for colour in ("white", *MASK_COLOURS.values()) for level in ImageColor.getrgb(colour)]
    )
    image.info["transparency"] = 0
    return image


def _as_surveyed(survey: Survey, whole: RGB) -> dict[str, bytes]:
    masks = overlay(survey, (whole.shape[1], whole.shape[0]))
    return {THUMBNAIL: _jpeg(whole), OVERLAY: image_file(masks, "PNG")}


def _shrunk(overview: RGB) -> RGB:
    image = Image.fromarray(overview)
    image.thumbnail((WHOLE_SIDE, WHOLE_SIDE), Image.Resampling.BOX, None)
    return np.array(image)


def _resized(mask: Mask, size: tuple[int, int]) -> Mask:
    shares = Image.fromarray(mask.view(np.uint8) * np.uint8(255)).resize(size, Image.Resampling.BOX)
    return np.asarray(shares) > 127


def _examples(sample: Sample) -> list[RGB]:
    """Of the fuller half of the patches: one of middling darkness first, and then others, dark to pale."""
    corner = np.s_[:, :TILE_SIDE, :TILE_SIDE]
    shares = sample.tissue[corner][:, ::4, ::4].mean(axis=(1, 2))
    full = np.flatnonzero(shares >= np.median(shares))
    ranked = full[sample.rgb[corner][full, ::8, ::8].mean(axis=(1, 2, 3)).argsort()]
    chosen = dict.fromkeys(ranked[int(rank * len(ranked))] for rank in (0.5, 0.05, 0.3, 0.9))
    return [np.ascontiguousarray(sample.rgb[corner][index]) for index in chosen]


def _in_two_columns(tiles: list[RGB]) -> RGB:
    """Two to a row."""
    height, width, _ = tiles[0].shape
    rows, columns = (len(tiles) + 1) // 2, min(len(tiles), 2)
    mosaic = np.full((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, 3), 255, np.uint8)
    for number, tile in enumerate(tiles):
        top, left = number // 2 * (height + _GAP), number % 2 * (width + _GAP)
        mosaic[top : top + height, left : left + width] = tile
    return mosaic


def _jpeg(rgb: RGB) -> bytes:
    return image_file(Image.fromarray(rgb), "JPEG", quality=80)
