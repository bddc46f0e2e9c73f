"""Batches of tiles, as small tasks that any worker can read.

An encoder on the engine: CPU tasks read and normalise tiles, and actors that hold it make the features.
"""

import logging
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from stainops.engine import Engine, Failure, open_engine
from stainops.errors import outdated_index
from stainops.features.encoders import Encoded, Encoder
from stainops.features.options import AuditOptions, EmbedOptions, EncoderInput
from stainops.notices import notify
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels
from stainops.store.records import Record
from stainops.training.slide_tiles import Positions, SlideTiles


@dataclass(frozen=True)
class SlidePass:
    """One pass over a slide. A worker opens the slide once for it, however many of its batches it reads."""

    dataset: Dataset = field(compare=False)
    slide_id: str
    key: str
    token: uuid.UUID = field(default_factory=uuid.uuid4)

    def record(self) -> Record:
        """Raises if the slide is no longer the one that was indexed."""
        record = self.dataset.record(self.slide_id)
        if not record or record.key != self.key:
            raise outdated_index(self.slide_id, "has been replaced or removed")
        return record

    def batches(self, positions: Positions, pixels: EncoderInput, length: int) -> Iterator["Batch"]:
        for start in range(0, len(positions.xy), length):
            yield Batch(self, replace(positions, xy=positions.xy[start : start + length]), pixels)


@dataclass(frozen=True)
class Batch:
    visit: SlidePass
    positions: Positions
    pixels: EncoderInput


def read_batch(batch: Batch) -> NDArray[np.uint8]:
    """(n, 3, y, x) tiles."""
    tiles = SlideTiles(_opened(batch.visit), batch.positions, batch.pixels)
    return np.stack(tiles.images(range(len(tiles))), dtype=np.uint8)


@lru_cache(2)
def _opened(visit: SlidePass) -> SlidePixels:
    return SlidePixels(visit.dataset, visit.slide_id, visit.key)


log = logging.getLogger(__name__)


class Encode:
    """An actor. Only here is torch imported, which takes seconds that the driver can save."""

    def __init__(self, encoder: Encoder, trust_remote_code: bool) -> None:
        from stainops.features.networks import Network

        self._network = Network(encoder, trust_remote_code)

    def __call__(self, tiles: NDArray[np.uint8]) -> Encoded:
        return self._network(tiles)


@dataclass(frozen=True)
class Encoders:
    """The actors of one encoder, which is known to work."""

    engine: Engine
    call: Callable[[NDArray[np.uint8]], Encoded]
    side: int
    """Of the tiles, as the encoder sees them."""
    width: int
    """Of the features."""

    def encode(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, NDArray[np.float32] | Failure]]:
        """In order, and with a bounded number of batches under way."""
        for batch, result in self.engine.feed(self.call, read_batch, batches):
            yield batch, result if isinstance(result, Failure) else result.features


@contextmanager
def start_encoders(
    dataset: Dataset, encoder: Encoder, size: int, options: EmbedOptions | AuditOptions
) -> Iterator[Encoders]:
    """A tile of noise goes first, so that a fault of the encoder is told once, and not for every slide."""
    with open_engine(options, remote=not dataset.root.is_local, gpus=True) as engine:
        call = engine.actors(Encode, encoder, options.trust_remote_code)
        trial = call(np.random.default_rng(0).integers(256, size=(1, 3, size, size), dtype=np.uint8))
        if trial.notice:
            notify(trial.notice)
        if trial.side != size:
            log.warning("%s takes only %d px, so tiles of %d px are resized", encoder.name, trial.side, size)
        yield Encoders(engine, call, trial.side, trial.features.shape[1])
