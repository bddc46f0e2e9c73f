"""What every piece of work on the cluster relies on."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from stainops.engine.watchdog import allow
from stainops.errors import StorageError
from stainops.formats.slide import Slide
from stainops.slides.opening import open_slide
from stainops.storage import Entry
from stainops.store.dataset import Dataset


@contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    allow(seconds)
    yield


@lru_cache(maxsize=1)
def opened(files: tuple[Entry, ...]) -> Slide:
    """Blocks come slide by slide, so a worker reads each header once."""
    return open_slide(files)


def require_shared(dataset: Dataset) -> None:
    """On a node that has no such folder, a write would succeed and be lost."""
    if dataset.root.is_local and not (dataset.root / "dataset.json").entry():
        raise StorageError(
            f"a node of the cluster cannot see {dataset.root}; use object storage or a shared mount"
        )
