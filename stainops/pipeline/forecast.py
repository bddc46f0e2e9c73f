"""`--dry-run`: what a run would cost, from really fitting and encoding a sample. Writes nothing."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stainops.errors import SetupError, StainopsError, StorageError
from stainops.pipeline.apply import Work, encode_block
from stainops.pipeline.backlog import Job
from stainops.pipeline.discover import discover
from stainops.pipeline.estimate import first_record
from stainops.pipeline.recipe import preflight, stand_in, with_outputs
from stainops.settings import Settings
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from stainops.store.planning import plan_slide

SAMPLE = 8
_BLOCKS = 2
_TRIES = 3


class Cost(NamedTuple):
    pixels: float = 0
    written_pixels: float = 0
    output_bytes: float = 0
    apply_seconds: float = 0
    estimate_seconds: float = 0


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

    jobs = backlog.to_process
    notices = [*backlog.notices, *(f"{row.slide_id} would fail: {row.reason}" for row in backlog.refused)]
    # The first call loads the compiled code, which a run pays for only once.
    sampled_cost(dataset, sorted(jobs, key=_bytes)[:1], [])
    cost = sampled_cost(dataset, jobs, notices)
    return Forecast(
        listed=len(archive.slides),
        slides=len(jobs),
        source_bytes=sum(map(_bytes, jobs)),
        pixels=cost.pixels,
        written_pixels=cost.written_pixels,
        output_bytes=cost.output_bytes,
        cpu_seconds=cost.apply_seconds + cost.estimate_seconds,
        sampled=min(SAMPLE, len(jobs)),
        notices=notices,
    )


def sampled_cost(dataset: Dataset, jobs: Sequence[Job], notices: list[str]) -> Cost:
    """The cost of all these jobs. The middle slide of each band of file sizes stands for its band."""
    jobs, count = sorted(jobs, key=_bytes), min(SAMPLE, len(jobs))
    bands = (jobs[i * len(jobs) // count : (i + 1) * len(jobs) // count] for i in range(count))
    return Cost(*map(sum, zip(*(_band_cost(dataset, band, notices) for band in bands), strict=True)))


def _band_cost(dataset: Dataset, band: Sequence[Job], notices: list[str]) -> Cost:
    middle = len(band) // 2
    tried = 0  # bytes: a slide that is not written stands for others that will not be
    for job in [*band[middle:], *band[:middle]][:_TRIES]:
        tried += _bytes(job)
        try:
            *in_proportion, estimate_seconds = _cost(dataset, job)
        except StainopsError as error:
            notices.append(f"{job.slide.id} would not be written: {error}")
            continue
        scale = sum(map(_bytes, band)) / tried
        return Cost._make([*(scale * figure for figure in in_proportion), len(band) * estimate_seconds])
    return Cost()


def _cost(dataset: Dataset, job: Job) -> Cost:
    start = time.process_time()
    slide = job.slide.open(job.description.table_mpp)
    plan = plan_slide(slide, first_record(job, job.identity), dataset.manifest, accept=job.accept).plan
    fitting = 0 if job.identity.key else time.process_time() - start  # a run keeps a finished slide's fit
    work = Work(dataset, job.slide.files, plan.replace(present=job.present), job.slide.patches)
    layout = plan.layout()
    if not work.plan.missing or not layout.kept.any():
        return Cost(layout.width * layout.height, estimate_seconds=fitting)

    areas = {
        block: sum(
            box.width * box.height for box in (layout.box(0, cell) for cell in layout.chunks(block, 0))
        )
        for block in layout.blocks(0)
    }
    blocks = set(random.Random(0).choices(list(areas), list(areas.values()), k=_BLOCKS))
    start = time.process_time()
    encoded = (encode_block(work, work.writers(), block, ())[0] for block in blocks)
    size = sum(len(part) for files in encoded for parts in files.values() for part in parts)
    scale = sum(areas.values()) / sum(areas[block] for block in blocks)
    seconds = scale * (time.process_time() - start)
    return Cost(layout.width * layout.height, sum(areas.values()), scale * size, seconds, fitting)


def _bytes(job: Job) -> int:
    return job.slide.size
