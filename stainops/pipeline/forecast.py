"""`--dry-run`: what a run would cost, from really fitting and encoding a sample. Writes nothing."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

from stainops.errors import SetupError, StainopsError, StorageError
from stainops.pipeline.apply import Work, encode_block
from stainops.pipeline.discover import Job, discover
from stainops.pipeline.estimate import first_record
from stainops.pipeline.recipe import preflight, stand_in, with_outputs
from stainops.settings import Settings
from stainops.slides.opening import open_slide
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.planning import plan_slide

SAMPLE = 8
_BLOCKS = 2


@dataclass(frozen=True)
class Forecast:
    listed: int
    slides: int
    """Those that a run would process. The figures below are for them."""
    source_bytes: int
    pixels: float
    written_pixels: float
    output_bytes: float
    cpu_seconds: float
    sampled: int
    notices: list[str]


@dataclass(frozen=True)
class _Cost:
    pixels: float = 0
    written_pixels: float = 0
    output_bytes: float = 0
    apply_seconds: float = 0
    estimate_seconds: float = 0


def forecast(source_url: str, dest_url: str, settings: Settings) -> Forecast:
    source, dest = Location.parse(source_url, "source"), Location.parse(dest_url, "dest")
    try:
        archive, manifest = preflight(source, dest, settings)
        index = Index(Dataset(dest, manifest or stand_in(settings)))
        index.notice_deletions()
        backlog = discover(archive, index, settings)
        dataset = Dataset(dest, with_outputs(index.dataset.manifest, settings))
    except StorageError as error:
        raise SetupError(str(error)) from None

    jobs = sorted(backlog.to_process, key=_bytes)
    notices = [*backlog.notices, *(f"{row.slide_id} would fail: {row.reason}" for row in backlog.refused)]
    # The middle slide of each band of file sizes stands for its band.
    count = min(SAMPLE, len(jobs))
    bands = [jobs[i * len(jobs) // count : (i + 1) * len(jobs) // count] for i in range(count)]
    if bands:
        _band_cost(dataset, bands[0], [])  # loads the compiled code, which a run pays for only once
    costs = [_band_cost(dataset, band, notices) for band in bands]
    return Forecast(
        listed=len(archive.slides),
        slides=len(jobs),
        source_bytes=sum(map(_bytes, jobs)),
        pixels=sum(cost.pixels for cost in costs),
        written_pixels=sum(cost.written_pixels for cost in costs),
        output_bytes=sum(cost.output_bytes for cost in costs),
        cpu_seconds=sum(cost.apply_seconds + cost.estimate_seconds for cost in costs),
        sampled=count,
        notices=notices,
    )


def _band_cost(dataset: Dataset, band: Sequence[Job], notices: list[str]) -> _Cost:
    middle = len(band) // 2
    for job in [*band[middle:], *band[:middle]][:3]:
        try:
            cost = _cost(dataset, job)
        except StainopsError as error:
            notices.append(f"{job.slide.id} would not be written: {error}")
            continue
        scale = sum(map(_bytes, band)) / _bytes(job)
        return _Cost(
            pixels=scale * cost.pixels,
            written_pixels=scale * cost.written_pixels,
            output_bytes=scale * cost.output_bytes,
            apply_seconds=scale * cost.apply_seconds,
            estimate_seconds=len(band) * cost.estimate_seconds,
        )
    return _Cost()


def _cost(dataset: Dataset, job: Job) -> _Cost:
    start = time.process_time()
    slide = open_slide(job.slide.files, job.description.table_mpp)
    plan = plan_slide(slide, first_record(job, job.identity), dataset.manifest, accept=job.accept).plan
    fitted = time.process_time()
    layout = plan.layout()
    if not dataset.manifest.settings.outputs or not layout.kept.any():
        return _Cost(layout.width * layout.height, estimate_seconds=fitted - start)

    areas = {
        block: sum(
            box.width * box.height for box in (layout.box(0, cell) for cell in layout.chunks(block, 0))
        )
        for block in layout.blocks(0)
    }
    blocks = set(random.Random(0).choices(list(areas), list(areas.values()), k=_BLOCKS))
    work, encoding = Work(dataset, job.slide.files, plan), time.process_time()
    encoded = (encode_block(work, work.writers(), block, ())[0] for block in blocks)
    size = sum(len(part) for files in encoded for parts in files.values() for part in parts)
    scale = sum(areas.values()) / sum(areas[block] for block in blocks)
    seconds = scale * (time.process_time() - encoding)
    return _Cost(layout.width * layout.height, sum(areas.values()), scale * size, seconds, fitted - start)


def _bytes(job: Job) -> int:
    return sum(file.size for file in job.slide.files)
