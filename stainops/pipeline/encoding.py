"""An encoder on the engine: CPU tasks read and normalise tiles, and actors that hold it make the features."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stainops.engine import Engine, Failure
from stainops.pipeline.processing import engine_for
from stainops.store.dataset import Dataset
from stainops.training.features.batches import Batch, read_batch
from stainops.training.features.encoders import Encoded, Encoder
from stainops.training.features.options import AuditOptions, EmbedOptions

log = logging.getLogger(__name__)


class Encode:
    """An actor. Only here is torch imported, which takes seconds that the driver can save."""

    def __init__(self, encoder: Encoder, trust_remote_code: bool) -> None:
        from stainops.training.features.networks import Network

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
def started(
    dataset: Dataset, encoder: Encoder, size: int, options: EmbedOptions | AuditOptions
) -> Iterator[Encoders]:
    """A tile of noise goes first, so that a fault of the encoder is told once, and not for every slide."""
    with engine_for(options, remote=not dataset.root.is_local, gpus=True) as engine:
        call = engine.actors(Encode, encoder, options.trust_remote_code)
        trial = call(np.random.default_rng(0).integers(256, size=(1, 3, size, size), dtype=np.uint8))
        if trial.notice:
            log.warning("%s", trial.notice)
        if trial.side != size:
            log.warning("%s takes only %d px, so tiles of %d px are resized", encoder.name, trial.side, size)
        yield Encoders(engine, call, trial.side, trial.features.shape[1])
