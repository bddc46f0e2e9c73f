"""Running an encoder over batches of tiles on the engine.

A `Batch` names some tiles of one slide, and is small enough to send to any worker. CPU tasks read and
normalise its pixels, and actors that hold the encoder turn them into features. `start_encoders` sets this up.
"""

import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from stainops.engine import Actors, Engine, Failure, open_engine
from stainops.errors import outdated_index_error
from stainops.features.encoders.finding import Encoder, EncoderOutput
from stainops.features.encoders.options import PrecisionChoice
from stainops.features.options import AuditOptions, EmbedOptions, EncoderInput
from stainops.notices import notify
from stainops.settings import Match
from stainops.stains.colour_map import ColourMap
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels
from stainops.store.records import Record
from stainops.tiles.bags.encoder_record import EncoderRecord
from stainops.tiles.grid import TilePositions
from stainops.training.slide_tiles import SlideTiles


@dataclass(frozen=True)
class SlidePass:
    """One pass over a slide. A worker opens the slide once for it, however many of its batches it reads."""

    dataset: Dataset = field(compare=False)
    slide_id: str
    key: str
    token: uuid.UUID = field(default_factory=uuid.uuid4)
    """A unique value, which keeps a worker from reusing the slide that it opened for an earlier pass."""

    def record(self) -> Record:
        """Return the slide's current record, or raise if it is no longer the slide that was indexed."""
        record = self.dataset.record(self.slide_id)
        if not record or record.key != self.key:
            raise outdated_index_error(self.slide_id, "has been replaced or removed")
        return record

    def batches(
        self, positions: TilePositions, pixels: EncoderInput, length: int, matches: tuple[Match, ...] = ()
    ) -> Iterator["Batch"]:
        """Yield batches of about `length` images, of which each tile gives one and another for each match."""
        length = max(length // (1 + len(matches)), 1)
        for start in range(0, len(positions.xy), length):
            yield Batch(self, replace(positions, xy=positions.xy[start : start + length]), pixels, matches)


@dataclass(frozen=True)
class Batch:
    """Some tiles of one slide that are encoded together. It holds their positions, not their pixels."""

    slide_pass: SlidePass
    positions: TilePositions
    pixels: EncoderInput
    matches: tuple[Match, ...] = ()
    """Raw tiles are followed by a copy of them all in each of these matches, so that they are read once."""


@dataclass(frozen=True)
class EncoderPool:
    """The running actors of one encoder, which has passed a trial."""

    engine: Engine
    call: Actors[NDArray[np.uint8], EncoderOutput]
    record: EncoderRecord
    """Which encoder this is, and how the trial ran it."""
    width: int
    """The length of each tile's feature vector."""

    def encode(self, batches: Iterable[Batch]) -> Iterator[tuple[Batch, NDArray[np.float32] | Failure]]:
        """Yield each batch in order, with its (n, d) features or its failure. Only a few are in flight."""
        for batch, result in self.engine.feed(self.call, _read_batch, batches):
            yield batch, result if isinstance(result, Failure) else result.features


@contextmanager
def start_encoders(
    dataset: Dataset, encoder: Encoder, size: int, options: EmbedOptions | AuditOptions
) -> Iterator[EncoderPool]:
    """Start the engine and the encoder's actors, for tiles of `size` pixels square.

    A trial comes first, so that a broken encoder is reported once, and not for every slide.
    """
    with open_engine(options, remote=not dataset.root.is_local, gpus=True) as engine:
        call = engine.actors(_EncoderActor, encoder, options.precision, options.trust_remote_code)
        # An empty batch runs only the trial, which the network does on tiles of its own.
        trial = call(np.empty((0, 3, size, size), np.uint8))
        # Actors that start later may get other hardware, on which `auto` would choose differently.
        call.arguments = encoder, trial.usage.precision, options.trust_remote_code
        for notice in trial.notices:
            notify(notice)
        yield EncoderPool(engine, call, encoder.record(trial.usage), trial.features.shape[1])


class _EncoderActor:
    """An actor that holds the encoder. Importing torch here, and not in the driver, saves seconds."""

    def __init__(self, encoder: Encoder, precision: PrecisionChoice, trust_remote_code: bool) -> None:
        from stainops.features.encoders.networks import Network

        self._network = Network(encoder, precision, trust_remote_code)

    def __call__(self, tiles: NDArray[np.uint8]) -> EncoderOutput:
        return self._network(tiles)


def _read_batch(batch: Batch) -> NDArray[np.uint8]:
    """Return the pixels of a batch as an (n, 3, y, x) array."""
    slide, reference = _open_slide(batch.slide_pass), batch.slide_pass.dataset.manifest.reference
    tiles = SlideTiles(slide, batch.positions, batch.pixels).images(range(len(batch.positions.xy)))
    images = list(tiles)
    for match in batch.matches:
        assert slide.record.profile
        colours = ColourMap(slide.record.profile, reference, match)
        images += [colours.normalize(np.dstack(list(tile))).transpose(2, 0, 1) for tile in tiles]
    return np.stack(images, dtype=np.uint8)


@lru_cache(2)
def _open_slide(slide_pass: SlidePass) -> SlidePixels:
    return SlidePixels(slide_pass.dataset, slide_pass.slide_id, slide_pass.key)
