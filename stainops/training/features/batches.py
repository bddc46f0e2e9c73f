"""Batches of tiles, as small tasks that any worker can read."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from stainops.store.dataset import Dataset
from stainops.store.records import Record
from stainops.training.features.options import EncoderInput
from stainops.training.reading import SlidePixels
from stainops.training.slide_tiles import Positions, SlideTiles
from stainops.training.stamps import outdated


@dataclass(frozen=True)
class Visit:
    """One pass over a slide. A worker opens the slide once for it, however many of its batches it reads."""

    dataset: Dataset = field(compare=False)
    slide_id: str
    key: str
    token: uuid.UUID = field(default_factory=uuid.uuid4)

    def record(self) -> Record:
        """Raises if the slide is no longer the one that was indexed."""
        record = self.dataset.record(self.slide_id)
        if not record or record.key != self.key:
            raise outdated(self.slide_id, "has been replaced or removed")
        return record

    def batches(self, positions: Positions, pixels: EncoderInput, length: int) -> Iterator["Batch"]:
        for start in range(0, len(positions.xy), length):
            yield Batch(self, replace(positions, xy=positions.xy[start : start + length]), pixels)


@dataclass(frozen=True)
class Batch:
    visit: Visit
    positions: Positions
    pixels: EncoderInput


def read_batch(batch: Batch) -> NDArray[np.uint8]:
    """(n, 3, y, x) tiles."""
    tiles = SlideTiles(_opened(batch.visit), batch.positions, batch.pixels)
    return np.stack(tiles.images(range(len(tiles))), dtype=np.uint8)


@lru_cache(2)
def _opened(visit: Visit) -> SlidePixels:
    return SlidePixels(visit.dataset, visit.slide_id, visit.key)
