"""Fit a slide and make the plan for writing it. Nothing is stored here, so inference can use it too."""

from stainops.errors import UnreadableError
from stainops.formats.resampling import scaled_size, snap_to_level, source_level
from stainops.formats.slide import Slide
from stainops.slides.annotations import Outlines
from stainops.slides.fingerprint import fingerprint
from stainops.slides.fitting import Assessment, assess, before_and_after
from stainops.slides.scale import nucleus_width
from stainops.slides.survey import Survey
from stainops.stains.density import Mask
from stainops.store.dataset import Manifest
from stainops.store.layout import CHUNK, chunks_touching
from stainops.store.records import Plan, Record

_MAX_UPSCALE = 8


def plan_slide(
    slide: Slide,
    record: Record,
    manifest: Manifest,
    *,
    accept: bool = False,
    known_he: bool = False,
    outlines: Outlines | None = None,
) -> tuple[Plan, Assessment]:
    """Fit a slide, and return its plan and the assessment behind it. Raises `RejectedError` if unsuitable.

    The plan holds `record`, completed with the results of the fit, and the chunks to write.
    """
    recipe = manifest.settings
    source = slide.with_half_levels if manifest.half_levels and recipe.mpp else slide
    downsample = _downsample(source, recipe.mpp)
    width, height = scaled_size(slide, downsample)
    assessment = assess(slide, recipe, manifest.prior, accept=accept, known_he=known_he, outlines=outlines)
    colour_map, survey = manifest.colour_map(assessment.profile), assessment.survey
    before, after = before_and_after(assessment.crops.native, colour_map)
    nucleus = nucleus_width(assessment.crops.native, slide.mpp)
    record = record.replace(
        status="done",
        flags=[*assessment.flags, *colour_map.flags],
        amounts=assessment.amounts,
        stain_evidence=assessment.stain_evidence,
        nucleus_width=nucleus and nucleus / downsample,
        glass=None if slide.patch_size else fingerprint(survey),  # Patches have no overview to match.
        outputs=recipe.outputs,
        format=slide.format,
        patch_count=slide.patch_count,
        patch_size=slide.patch_size,
        patch_sizes=slide.patch_sizes,
        icc=slide.icc,
        width=width,
        height=height,
        mpp=slide.mpp and slide.mpp * downsample,
        downsample=downsample,
        from_half_level=source.levels[source_level(source, downsample)] not in slide.levels,
        origin=slide.origin,
        profile=assessment.profile,
        before=before,
        after=after,
    )
    return Plan.of(record, chunks_to_write(record, survey)), assessment


def chunks_to_write(record: Record, survey: Survey) -> Mask:
    """Return a (rows, columns) mask of the level-0 chunks that may hold anything but glass.

    Patches are written whole, glass included, because their slide's survey saw only a sample of them.
    """
    if record.mosaic:
        return record.mosaic.stored_chunks(CHUNK)
    return chunks_touching(survey.content, survey.downsample / record.downsample, record.width, record.height)


def _downsample(slide: Slide, mpp: float | None) -> float:
    """Return the width of a stored pixel in source pixels, for a dataset at `mpp` µm per pixel."""
    if mpp is None:
        return 1.0
    if slide.mpp is None:
        raise UnreadableError(
            "its resolution is unknown, so --mpp cannot resample it; give its mpp in --table"
        )
    if slide.mpp > _MAX_UPSCALE * mpp:
        raise UnreadableError(
            f"its resolution of {slide.mpp:.3g} µm is over {_MAX_UPSCALE} times coarser than --mpp {mpp:g}"
        )
    return snap_to_level(slide, mpp / slide.mpp)
