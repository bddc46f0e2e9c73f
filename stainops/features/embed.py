"""`stainops embed`: bring a set of features up to date with its index."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.engine import Failure
from stainops.errors import SetupError, StorageError, UnreadableError, some
from stainops.features.bags import BagFacts, Coordinates, FeatureSet, name_of_set, write_bag
from stainops.features.batches import Batch, Encoders, SlidePass, start_encoders
from stainops.features.encoders import find_encoder, require_extra
from stainops.features.options import EmbedOptions
from stainops.notices import Counting
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.lease import Lease
from stainops.tiles.index import CurrentSlides
from stainops.training.slide_tiles import Positions, indexed_slides

log = logging.getLogger(__name__)


@dataclass
class Embedded:
    """What became of a set of features."""

    folder: Location
    written: int = 0
    """Bags that were made now."""
    kept: int = 0
    """Bags that were up to date, or needed only their slide's new name."""
    removed: int = 0
    """Bags whose slides are no longer among the index's usable ones."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why each slide that has no bag has none."""

    @property
    def headline(self) -> str:
        return (
            f"{self.written} embedded, {len(self.failures)} failed, {self.kept} already finished, "
            f"{self.removed} removed: {self.folder}"
        )


def embed(
    dest: str | os.PathLike[str],
    encoder: str | os.PathLike[str],
    *,
    progress: Counting | None = None,
    **values: Any,
) -> Embedded:
    """Write an encoder's features of every indexed tile to DEST/features, as `stainops embed` does.

    `dest` is the dataset's path or URL. `encoder` is a Hugging Face or timm name, a folder, or
    "module:function". The keywords are that command's options. `progress` is called with the tiles done and
    their total. The result has the `folder` of h5 files, each with (tiles, d) features, and the `failures`.

        stainops.embed("demo", "facebook/dinov2-small", layout="stamp")
    """
    options, dataset = EmbedOptions.checked(encoder=encoder, **values), Dataset.open(dest)
    require_extra("torch", "h5py")
    name = name_of_set(options)
    with Lease(dataset.ledger.features(name)) as lease:
        update = _Update(dataset, FeatureSet.open(dataset.root, name, options), lease)
        if not update.due:
            update.clear_away()
            return update.result
        with start_encoders(dataset, update.features.encoder, update.size, options) as encoders:
            update.clear_away()  # only now, so that an encoder that cannot work costs no bag
            update.make_bags(encoders, options.batch(update.size), progress or (lambda *_: None))
    return update.result


class _Update:
    """The index is read twice, to see what is due and then to make it, so that no slide's tiles are kept."""

    def __init__(self, dataset: Dataset, features: FeatureSet, lease: Lease) -> None:
        self.features, self.result = features, Embedded(features.folder)
        self._dataset, self._lease, self._present = dataset, lease, CurrentSlides(dataset)
        self.due: dict[str, int] = {}
        """The slides that need a bag, and how many tiles each has."""
        self.size = 0

        self._stale = features.bags()
        by_digest = {bag.facts.tiles: bag for bag in self._stale.values()}
        unindexed = self._present.usable_ids()
        for row, positions in indexed_slides(self._present, features.index, self.result.failures):
            unindexed.discard(row.slide_id)
            file, bag = features.file(row.slide_id), by_digest.get(features.origin.digest(row, positions))
            if not (bag and bag.file in self._stale):
                self.due[row.slide_id], self.size = len(positions.xy), positions.size
                continue
            if bag.file != file:  # written anew, as a bag holds its slide's name
                self._write(
                    SlidePass(dataset, row.slide_id, row.key), positions, bag.facts, bag.width, bag.rows()
                )
                bag.file.delete()
            for settled in (file, bag.file):
                self._stale.pop(settled, None)
            self.result.kept += 1
        if not features.is_frozen and (names := sorted(unindexed - self.result.failures.keys())):
            log.warning(
                "%d usable slides (%s) have no tile in the index; if they are new, run `stainops tiles`",
                len(names),
                some(names),
            )

    def clear_away(self) -> None:
        self._lease.check()
        self.features.folder.each(Location.delete, [*self._stale, *self.features.partials()])
        self.result.removed = len(self._stale.keys() - map(self.features.file, self.due))
        self.features.save()

    def make_bags(self, encoders: Encoders, batch_size: int, progress: Counting) -> None:
        origin, failures = self.features.origin, self.result.failures
        under_way: dict[SlidePass, tuple[Positions, BagFacts]] = {}
        done, total = 0, sum(self.due.values())

        def batches() -> Iterator[Batch]:
            for row, positions in indexed_slides(self._present, self.features.index, failures):
                if row.slide_id in self.due:
                    visit = SlidePass(self._dataset, row.slide_id, row.key)
                    under_way[visit] = positions, origin.facts(row, positions, encoders.side)
                    for batch in visit.batches(positions, origin.pixels, batch_size):
                        if row.slide_id not in failures:
                            yield batch

        def rows(results: Iterable[tuple[Batch, Any]], count: int) -> Iterator[NDArray[np.float32]]:
            for _, features in results:
                if isinstance(features, Failure):
                    raise UnreadableError(features.reason)
                progress(count := count + len(features), total)
                yield features

        for visit, results in itertools.groupby(encoders.encode(batches()), lambda result: result[0].visit):
            try:
                self._write(visit, *under_way.pop(visit), encoders.width, rows(results, done))
            except (SetupError, StorageError, UnreadableError) as error:
                failures[visit.slide_id] = str(error)
                log.error("%s failed: %s", visit.slide_id, error)
            else:
                self.result.written += 1
                log.info("%s embedded: %d tiles", visit.slide_id, self.due[visit.slide_id])
            done += self.due[visit.slide_id]

    def _write(
        self,
        visit: SlidePass,
        positions: Positions,
        facts: BagFacts,
        width: int,
        rows: Iterable[NDArray[np.float32]],
    ) -> None:
        self._lease.check()
        origin, file = self.features.origin, self.features.file(visit.slide_id)
        write_bag(
            file, origin.layout, facts, Coordinates(visit.record(), positions, origin.overlap), width, rows
        )
        try:
            visit.record()
        except SetupError:  # forgotten or replaced meanwhile: neither waits for our lease
            file.delete()
            raise


def load_encoder(
    encoder: str | os.PathLike[str], *, trust_remote_code: bool = False
) -> Callable[[NDArray[np.uint8]], NDArray[np.float32]]:
    """The function that `embed` applies: from (n, 3, y, x) uint8 tiles to (n, d) float32 features.

    `encoder` is named as for `embed`. To get the very weights of a set of features from Hugging Face, add
    "@" and the revision in its features.json.

        encode = stainops.load_encoder("facebook/dinov2-small")
        features = [encode(images) for images in preprocessor.tiles("new.svs").batches(32)]
    """
    pinned = find_encoder(os.fspath(encoder)).pinned(None)
    from stainops.features.networks import Network  # only now is torch known to be there

    network = Network(pinned, trust_remote_code)
    return lambda tiles: network(tiles).features
