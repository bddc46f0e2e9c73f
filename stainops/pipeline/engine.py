"""What a run asks of whatever does its estimates and blocks, and the one engine that it ships with."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

from stainops.pipeline.cluster import cluster
from stainops.pipeline.discover import Job
from stainops.pipeline.progress import Progress
from stainops.settings import Settings
from stainops.store.dataset import Dataset
from stainops.store.records import Record


@dataclass(frozen=True)
class Failure:
    reason: str


Outcome = tuple[Job, Record | Failure]
Steps = Generator[list[Outcome]]
Engine = Callable[[Dataset, Sequence[Job], Settings, Progress], Steps]


def on_ray(dataset: Dataset, jobs: Sequence[Job], settings: Settings, progress: Progress) -> Steps:
    """Yield the slides that have just ended, at least once a second."""
    with cluster(settings.address, settings.workers):
        from stainops.pipeline.scheduler import Scheduler  # which imports Ray

        yield from Scheduler(dataset, jobs, settings, progress).steps()
