"""`--dry-run`: what a run would cost, from really fitting and encoding a sample. Writes nothing.

At the start of a run: say what it will write, and refuse if a local disk cannot hold that.
"""

import logging
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.filesize import decimal

from stainops.errors import SetupError, StainopsError, StorageError
from stainops.notices import collect_notices, notify
from stainops.pipeline.apply import Work, encode_block
from stainops.pipeline.backlog import Job
from stainops.pipeline.discover import discover
from stainops.pipeline.estimate import first_record
from stainops.pipeline.recipe import preflight, stand_in, with_outputs
from stainops.settings import Output, Settings
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.images.outputs import OUTPUTS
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
    with collect_notices() as notices:
        try:
            archive, manifest = preflight(source, dest, settings)
            index = Index(Dataset(dest, manifest or stand_in(settings)))
            index.notice_deletions()
            backlog = discover(archive, index, settings)
            dataset = Dataset(dest, with_outputs(index.dataset.manifest, settings))
        except StorageError as error:
            raise SetupError(str(error)) from None
        for row in backlog.refused:
            notify(f"{row.slide_id} would fail: {row.reason}")
        jobs = backlog.to_process
        with collect_notices():  # The first call loads the compiled code, which a run pays for only once.
            sampled_cost(dataset, sorted(jobs, key=_bytes)[:1])
        cost = sampled_cost(dataset, jobs)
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


def sampled_cost(dataset: Dataset, jobs: Sequence[Job]) -> Cost:
    """The cost of all these jobs. The middle slide of each band of file sizes stands for its band."""
    jobs, count = sorted(jobs, key=_bytes), min(SAMPLE, len(jobs))
    bands = (jobs[i * len(jobs) // count : (i + 1) * len(jobs) // count] for i in range(count))
    return Cost(*map(sum, zip(*(_band_cost(dataset, band) for band in bands), strict=True)))


def _band_cost(dataset: Dataset, band: Sequence[Job]) -> Cost:
    middle = len(band) // 2
    tried = 0  # bytes: a slide that is not written stands for others that will not be
    for job in [*band[middle:], *band[:middle]][:_TRIES]:
        tried += _bytes(job)
        try:
            *in_proportion, estimate_seconds = _cost(dataset, job)
        except StainopsError as error:
            notify(f"{job.slide.id} would not be written: {error}")
            continue
        scale = sum(map(_bytes, band)) / tried
        return Cost._make([*(scale * figure for figure in in_proportion), len(band) * estimate_seconds])
    return Cost()


def _cost(dataset: Dataset, job: Job) -> Cost:
    start = time.process_time()
    slide = job.slide.open(job.description.table_mpp)
    plan = plan_slide(slide, first_record(job, job.identity), dataset.manifest, accept=job.accept).plan
    fitting = 0 if job.identity.key else time.process_time() - start  # a run keeps a finished slide's fit
    work = Work(dataset, job.slide, plan.replace(present=job.present))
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


log = logging.getLogger(__name__)

_DOUBT = 4  # times the usual size, which a source that is compressed very hard can reach
_SURE_SHARE = 0.8  # of a forecast from a sample


def require_room(dataset: Dataset, jobs: Sequence[Job]) -> None:
    """`dataset` has the outputs that the run is to write. No slide is read while there is clearly room."""
    to_write = [(job, name) for job in jobs for name in _missing(dataset, job)]
    if not to_write:
        log.info("Writing a profile and masks for each slide, and no pixels")
        return
    names = " and ".join(sorted({name for _, name in to_write}))
    usual = sum(job.slide.size * OUTPUTS[name].times_source for job, name in to_write)
    free = dataset.root.free_bytes()
    if free is None or free > _DOUBT * usual:
        log.info("Writing %s: about %s, going by JPEG scans at their own scale", names, _size(usual))
        return

    log.info("Encoding a sample, to see whether %s has room", dataset.root)
    with collect_notices():  # The run itself will report the slides that fail.
        needed = sampled_cost(dataset, jobs).output_bytes
    room = free + sum(_bytes_held(dataset, job) for job in jobs)
    if _SURE_SHARE * needed > room:
        raise SetupError(
            f"{names} would take about {_size(needed)}, but the disk of {dataset.root} has {_size(free)} "
            "free; make room, or write less with --outputs tiff, --outputs none or a larger --mpp"
        )
    level = logging.WARNING if needed > _SURE_SHARE * room else logging.INFO
    log.log(level, "Writing %s: about %s, of the %s that are free", names, _size(needed), _size(free))


def _missing(dataset: Dataset, job: Job) -> list[Output]:
    return [name for name in dataset.manifest.settings.outputs if name not in job.present]


def _bytes_held(dataset: Dataset, job: Job) -> int:
    """By the outputs that a job resumes or replaces."""
    slide_id = job.slide.id
    places = [OUTPUTS[name].place(dataset, slide_id) for name in _missing(dataset, job)]
    places.append(dataset.ledger.attempt(slide_id))
    return sum(file.size for place in places for file in (place.entry(), *place.entries()) if file)


def _size(size: float) -> str:
    return decimal(round(size))
