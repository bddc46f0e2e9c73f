"""Forecast the time and storage that a run needs, by fitting and encoding a sample. Nothing is written.

`forecast` serves `--dry-run`. `require_room` is called at the start of a real run, to log how much it will
write and to refuse if a local disk cannot hold that.
"""

import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil
from dask.system import CPU_COUNT
from rich.filesize import decimal

from stainops.engine.workload import PROCESS_BYTES
from stainops.errors import SetupError, StainopsError, StorageError
from stainops.formats.slide import MosaicSlide
from stainops.notices import collect_notices, notify
from stainops.pipeline.apply import SlideWork, encode_block
from stainops.pipeline.backlog import Job
from stainops.pipeline.discover.sorting import discover
from stainops.pipeline.estimate import initial_record
from stainops.pipeline.recipe import options_in_force, preflight, provisional_manifest, with_run_options
from stainops.settings import Output, Settings
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.images.outputs import OUTPUTS
from stainops.store.index import Index
from stainops.store.planning import plan_slide

log = logging.getLogger(__name__)

_SAMPLED_SLIDES = 8
_SAMPLED_BLOCKS = 2
_TRIES_PER_BAND = 3
_MAX_EXCESS = 4  # The outputs of a heavily compressed source can be this many times their usual size.
_RAY_START_SECONDS = 10
_JPEG_BYTES_PER_PIXEL = 0.28  # of tissue, in the scans that the outputs' size ratios refer to
_LOSSLESS_SUFFIXES = (".png", ".bmp")
_FORECAST_MARGIN = 0.8  # A run is taken to need at least this fraction of the forecast.


class _Cost(NamedTuple):
    """The pixels, bytes and CPU seconds that it takes to process some slides."""

    pixels: float = 0
    written_pixels: float = 0
    output_bytes: float = 0
    apply_seconds: float = 0
    estimate_seconds: float = 0


@dataclass(frozen=True)
class Forecast:
    """The expected cost of a run, as `--dry-run` shows it."""

    listed: int
    slides: int
    """The number of slides that a run would process. The fields below are totals over them."""
    source_bytes: int
    pixels: float
    written_pixels: float
    output_bytes: float
    cpu_seconds: float
    cpus: int
    """The number of CPUs that the run would use."""
    clock_seconds: float
    """The time from start to end with those CPUs, if storage keeps up with them."""
    sampled: int
    """The number of slides that the forecast is extrapolated from."""
    notices: list[str]
    options: str
    """The options that would be in force."""


def forecast(source_url: str, dest_url: str, settings: Settings) -> Forecast:
    """Return the expected cost of a run with these arguments. Raises `SetupError` if it could not start."""
    source, dest = Location.parse(source_url, "source"), Location.parse(dest_url, "dest")
    with collect_notices() as notices:
        try:
            settings, archive, manifest, _ = preflight(source, dest, settings)
            index = Index(Dataset(dest, manifest or provisional_manifest(settings)))
            index.drop_deleted()
            backlog = discover(archive, index, settings)
            dataset = Dataset(dest, with_run_options(index.dataset.manifest, settings))
        except StorageError as error:
            raise SetupError(str(error)) from None
        for row in backlog.refused:
            notify(f"{row.slide_id} would fail: {row.reason}")
        jobs = backlog.to_process
        with collect_notices():  # The first call loads the compiled code, which a run pays for only once.
            _sampled_cost(dataset, sorted(jobs, key=_source_bytes)[:1])
        cost = _sampled_cost(dataset, jobs)
    cpus = _cpus_at_hand(settings, is_remote=not (source.is_local and dest.is_local))
    # A slide is fitted on one CPU, and then its blocks are shared among all.
    clock_seconds = cost.estimate_seconds / min(cpus, len(jobs) or 1) + cost.apply_seconds / cpus
    return Forecast(
        listed=len(archive.slides),
        slides=len(jobs),
        source_bytes=sum(map(_source_bytes, jobs)),
        pixels=cost.pixels,
        written_pixels=cost.written_pixels,
        output_bytes=cost.output_bytes,
        cpu_seconds=cost.apply_seconds + cost.estimate_seconds,
        cpus=cpus,
        clock_seconds=clock_seconds + (_RAY_START_SECONDS if jobs and settings.engine == "ray" else 0),
        sampled=min(_SAMPLED_SLIDES, len(jobs)),
        notices=[*backlog.understood, *notices],
        options=options_in_force(dataset.manifest, backlog),
    )


def require_room(dataset: Dataset, jobs: Sequence[Job]) -> None:
    """Log how much the jobs will write, and raise `SetupError` if a local disk cannot hold it.

    The manifest of `dataset` must list the outputs to write. No slide is fitted if there is clearly room.
    """
    to_write = [(job, name) for job in jobs for name in _missing_outputs(dataset, job)]
    if not to_write:
        log.info("Writing a profile and masks for each slide, and no pixels")
        return
    names = " and ".join(sorted({name for _, name in to_write}))
    images = [job for job in jobs if _is_measured_in_pixels(job)]
    scale = _size_as_jpeg(images) / (sum(map(_source_bytes, images)) or 1)
    usual = sum(
        job.slide.size * OUTPUTS[name].size_ratio * (scale if _is_measured_in_pixels(job) else 1)
        for job, name in to_write
    )
    free = dataset.root.free_bytes()
    if free is None or free > _MAX_EXCESS * usual:
        basis = "their pixels" if len(images) == len(jobs) else "JPEG scans"
        log.info("Writing %s: about %s, going by %s at their own scale", names, _in_units(usual), basis)
        return

    log.info("Encoding a sample, to see whether %s has room", dataset.root)
    with collect_notices():  # The run itself will report the slides that fail.
        needed = _sampled_cost(dataset, jobs).output_bytes
    room = free + sum(_reusable_bytes(dataset, job) for job in jobs)
    if _FORECAST_MARGIN * needed > room:
        raise SetupError(
            f"{names} would take about {_in_units(needed)}, but the disk of {dataset.root} has "
            f"{_in_units(free)} free; make room, or write less with --outputs tiff, --outputs none "
            "or a larger --mpp"
        )
    level = logging.WARNING if needed > _FORECAST_MARGIN * room else logging.INFO
    log.log(level, "Writing %s: about %s, of the %s that are free", names, _in_units(needed), _in_units(free))


def _cpus_at_hand(settings: Settings, *, is_remote: bool) -> int:
    """Return the number of CPUs that a run would use. A cluster counts as this machine, unless limited."""
    if settings.engine == "inline":
        return 1
    if settings.workers:
        return settings.workers if settings.address else min(settings.workers, CPU_COUNT)
    processes_per_cpu = 3 if is_remote else 2
    return max(min(CPU_COUNT, psutil.virtual_memory().available // (processes_per_cpu * PROCESS_BYTES)), 1)


def _is_measured_in_pixels(job: Job) -> bool:
    """Return whether a slide is patches or a lossless image, whose bytes say little about its outputs."""
    return bool(job.slide.file_list) or job.slide.id.lower().endswith(_LOSSLESS_SUFFIXES)


def _size_as_jpeg(jobs: Sequence[Job]) -> float:
    """Return the bytes that these slides would have as JPEG scans, going by the headers of a few."""
    pixels = sampled_bytes = 0
    for band in _bands(jobs):
        job = band[len(band) // 2]
        with suppress(StainopsError), collect_notices():  # The run itself will report a slide that fails.
            slide = job.slide.open(job.table_mpp)
            if isinstance(slide, MosaicSlide):
                boxes = map(slide.mosaic.box, range(slide.mosaic.count))
                pixels += len(band) * sum(box.width * box.height for box in boxes)
            else:
                pixels += len(band) * slide.width * slide.height
            sampled_bytes += len(band) * job.slide.size
    return _JPEG_BYTES_PER_PIXEL * pixels * sum(map(_source_bytes, jobs)) / (sampled_bytes or 1)


def _bands(jobs: Sequence[Job]) -> list[Sequence[Job]]:
    """Return the jobs in bands of equal length, from the smallest files to the largest."""
    jobs, count = sorted(jobs, key=_source_bytes), min(_SAMPLED_SLIDES, len(jobs))
    return [jobs[i * len(jobs) // count : (i + 1) * len(jobs) // count] for i in range(count)]


def _sampled_cost(dataset: Dataset, jobs: Sequence[Job]) -> _Cost:
    """Return the cost of all these jobs, extrapolated from one slide in each band of file sizes."""
    return _Cost(*map(sum, zip(*(_band_cost(dataset, band) for band in _bands(jobs)), strict=True)))


def _band_cost(dataset: Dataset, band: Sequence[Job]) -> _Cost:
    """Return the cost of a band of jobs, scaled from its middle slide, or from the next if that fails."""
    middle = len(band) // 2
    # The bytes of a slide that fails are counted too, because a like share of the band will fail.
    tried = 0
    for job in [*band[middle:], *band[:middle]][:_TRIES_PER_BAND]:
        tried += _source_bytes(job)
        try:
            *proportional, estimate_seconds = _slide_cost(dataset, job)
        except StainopsError as error:
            notify(f"{job.slide.id} would not be written: {error}")
            continue
        scale = sum(map(_source_bytes, band)) / tried
        return _Cost._make([*(scale * figure for figure in proportional), len(band) * estimate_seconds])
    return _Cost()


def _slide_cost(dataset: Dataset, job: Job) -> _Cost:
    """Return the cost of one job, from fitting the slide and encoding a few of its blocks."""
    start = time.process_time()
    slide = job.slide.open(job.table_mpp)
    plan, _ = plan_slide(
        slide, initial_record(job), dataset.manifest, accept=job.accept, known_he=job.known_he
    )
    # A run does not fit a finished slide again.
    fitting = 0 if job.identity.key else time.process_time() - start
    work = SlideWork(dataset, job.slide, plan.replace(present=job.present))
    layout = plan.layout()
    if not work.plan.missing or not layout.kept.any():
        return _Cost(layout.width * layout.height, estimate_seconds=fitting)

    areas = {}
    for block in layout.blocks(0):
        boxes = (layout.box(0, cell) for cell in layout.chunks(block, 0))
        areas[block] = sum(box.width * box.height for box in boxes)
    blocks = set(random.Random(0).choices(list(areas), list(areas.values()), k=_SAMPLED_BLOCKS))
    start = time.process_time()
    encoded = (encode_block(work, work.writers(), block, ())[0] for block in blocks)
    size = sum(len(part) for files in encoded for parts in files.values() for part in parts)
    scale = sum(areas.values()) / sum(areas[block] for block in blocks)
    seconds = scale * (time.process_time() - start)
    return _Cost(layout.width * layout.height, sum(areas.values()), scale * size, seconds, fitting)


def _source_bytes(job: Job) -> int:
    return job.slide.size


def _missing_outputs(dataset: Dataset, job: Job) -> list[Output]:
    return [name for name in dataset.manifest.settings.outputs if name not in job.present]


def _reusable_bytes(dataset: Dataset, job: Job) -> int:
    """Return the bytes on disk of the outputs that a job will resume or replace."""
    slide_id = job.slide.id
    places = [OUTPUTS[name].place(dataset, slide_id) for name in _missing_outputs(dataset, job)]
    places.append(dataset.ledger.attempt(slide_id))
    return sum(file.size for place in places for file in (place.entry(), *place.entries()) if file)


def _in_units(size: float) -> str:
    return decimal(round(size))
