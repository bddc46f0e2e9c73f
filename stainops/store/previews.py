"""The small pictures of a slide that are stored in the ledger, and that the report shows from there."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageColor

from stainops.errors import RejectedError
from stainops.formats.slide import encode_image
from stainops.slides.fitting import Assessment
from stainops.slides.masks.morphology import erode
from stainops.slides.survey import Survey
from stainops.slides.verdict import RejectedWithSurveyError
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
_THUMBNAIL_SIDE = 640
_EXAMPLE_SIDE = 224
_GAP = 4  # pixels between the example crops
_HATCH = 8  # pixels from one line of hatching to the next


def pictures(assessment: Assessment, width: int, normalize: Callable[[RGB], RGB]) -> dict[str, bytes]:
    """Return the masks and pictures of a fitted slide by file name. `width` is that of its stored image."""
    thumbnail = _thumbnail(assessment.survey.overview)
    crops = _example_crops(assessment.crops.native)
    example = np.hstack([_two_column_grid(crops), _two_column_grid([normalize(crop) for crop in crops])])
    return {
        MASKS: encode_masks(assessment.survey, width),
        **_thumbnail_files(assessment.survey, thumbnail),
        NORMALIZED: _jpeg(normalize(thumbnail)),
        EXAMPLE: _jpeg(example),
    }


def rejected_pictures(rejection: RejectedError) -> dict[str, bytes]:
    """Return a rejected slide's thumbnail and overlay by file name, or nothing if it may show no tissue."""
    if not isinstance(rejection, RejectedWithSurveyError):
        return {}
    if not shows_tissue(str(rejection), has_scale=bool(rejection.survey.mpp)):
        return {}
    return _thumbnail_files(rejection.survey, _thumbnail(rejection.survey.overview))


def shows_tissue(reason: str, *, has_scale: bool) -> bool:
    """Return whether an image that was rejected for this reason is a scan of tissue.

    Any other image may be a photograph of a label, with a patient's name on it. Such a photograph states no
    scale, and does not look like immunohistochemistry.
    """
    return not reason.startswith("blank") and (has_scale or "immunohistochemistry" in reason)


def typical_crop(ledger: Location) -> tuple[Image.Image, Image.Image]:
    """Return the first example crop in a slide's ledger folder, as scanned and as normalised."""
    pair = Image.open(io.BytesIO((ledger / EXAMPLE).read()))
    half = pair.width // 2
    width, height = min(half, _EXAMPLE_SIDE), min(pair.height, _EXAMPLE_SIDE)
    return pair.crop((0, 0, width, height)), pair.crop((half, 0, half + width, height))


def _thumbnail_files(survey: Survey, thumbnail: RGB) -> dict[str, bytes]:
    masks = _overlay(survey, (thumbnail.shape[1], thumbnail.shape[0]))
    return {THUMBNAIL: _jpeg(thumbnail), OVERLAY: encode_image(masks, "PNG")}


def _overlay(survey: Survey, size: tuple[int, int]) -> Image.Image:
    """Draw the masks at `size` (width, height) on a transparent background.

    The section is outlined and the other masks are hatched, because a filled area would look like pen.
    """
    width, height = size
    hatching = np.add.outer(np.arange(height), np.arange(width)) % _HATCH == 0
    layer = np.zeros((height, width), np.uint8)
    for number, name in enumerate(MASK_COLOURS, 1):
        area = _resize_mask(getattr(survey, name), size)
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


def _thumbnail(overview: RGB) -> RGB:
    image = Image.fromarray(overview)
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX, None)
    return np.array(image)


def _resize_mask(mask: Mask, size: tuple[int, int]) -> Mask:
    fractions = Image.fromarray(mask.view(np.uint8) * np.uint8(255)).resize(size, Image.Resampling.BOX)
    return np.asarray(fractions) > 127


def _example_crops(sample: Sample) -> list[RGB]:
    """Return up to four of the crops that have the most tissue.

    The first is of median darkness, and the others run from dark to pale.
    """
    corner = np.s_[:, :_EXAMPLE_SIDE, :_EXAMPLE_SIDE]
    fractions = sample.tissue[corner][:, ::4, ::4].mean(axis=(1, 2))
    full = np.flatnonzero(fractions >= np.median(fractions))
    ranked = full[sample.rgb[corner][full, ::8, ::8].mean(axis=(1, 2, 3)).argsort()]
    chosen = dict.fromkeys(ranked[int(rank * len(ranked))] for rank in (0.5, 0.05, 0.3, 0.9))
    return [np.ascontiguousarray(sample.rgb[corner][index]) for index in chosen]


def _two_column_grid(crops: list[RGB]) -> RGB:
    """Return the crops as one image, two to a row, with white gaps between them."""
    height, width, _ = crops[0].shape
    rows, columns = (len(crops) + 1) // 2, min(len(crops), 2)
    grid = np.full((rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, 3), 255, np.uint8)
    for number, crop in enumerate(crops):
        top, left = number // 2 * (height + _GAP), number % 2 * (width + _GAP)
        grid[top : top + height, left : left + width] = crop
    return grid


def _jpeg(rgb: RGB) -> bytes:
    return encode_image(Image.fromarray(rgb), "JPEG", quality=80)
