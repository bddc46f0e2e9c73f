"""At the start of a run: say what it will write, and refuse if a local disk cannot hold that."""

import logging
from collections.abc import Sequence

from rich.filesize import decimal

from stainops.errors import SetupError
from stainops.pipeline.backlog import Job
from stainops.pipeline.forecast import sampled_cost
from stainops.settings import Output
from stainops.store.dataset import Dataset
from stainops.store.outputs import OUTPUTS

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
    needed = sampled_cost(dataset, jobs, []).output_bytes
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
    places.append(dataset.attempt(slide_id))
    return sum(file.size for place in places for file in (place.entry(), *place.entries()) if file)


def _size(size: float) -> str:
    return decimal(round(size))
