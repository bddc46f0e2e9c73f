"""`stainops embed`: bring a feature set up to date with its tile index.

Only the slides whose bags are missing or out of date are encoded.
"""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stainops.engine import Failure
from stainops.errors import SetupError, StorageError, UnreadableError, quote_first
from stainops.features.bags import BagProvenance, Coordinates, FeatureSet, feature_set_name, write_bag
from stainops.features.batches import Batch, EncoderPool, SlidePass, start_encoders
from stainops.features.encoders.finding import require_extra
from stainops.features.options import EmbedOptions
from stainops.notices import Counting
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.lease import Lease
from stainops.tiles.index import CurrentSlides
from stainops.training.slide_tiles import TilePositions, indexed_slides

log = logging.getLogger(__name__)


@dataclass
class EmbedResult:
    """The folder of a feature set, and what `embed` did to its bags."""

    folder: Location
    written: int = 0
    """The number of bags that this call made."""
    kept: int = 0
    """The number of bags that were up to date, or needed only their slide's new name."""
    removed: int = 0
    """The number of bags that were deleted because their slides are no longer indexed and usable."""
    failures: dict[str, str] = field(default_factory=dict)
    """The reason for each slide that could not be embedded, by slide ID."""

    @property
    def headline(self) -> str:
        """The counts and the folder in one line, as the command prints them."""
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
) -> EmbedResult:
    """Write an encoder's features of every indexed tile to DEST/features, as `stainops embed` does.

    Each slide gets one h5 file, a bag, which holds (tiles, d) float32 features in the order of the index, and
    the tiles' (tiles, 2) coordinates. Bags that are up to date are kept. See docs/features.md.

    Args:
        dest: The path or URL of a dataset that has a tile index.
        encoder: A Hugging Face or timm name, a local folder, or "module:function".
        progress: A function that is called with the number of tiles encoded so far, and their total.
        **values: The command's options: `name`, `index`, `pixels`, `layout`, `batch_size`,
            `trust_remote_code`, `engine`, `address`, `workers` and `task_timeout`.

    Returns:
        The `folder` of the bags, and how many were `written`, `kept` and `removed`. A slide that cannot be
        embedded raises no error: `failures` gives the reason for each, by slide ID.

    Raises:
        SetupError: An option is invalid, the extra `embed` or the index is missing, the encoder does not
            work, or the folder holds other features or is being written by another process.

    Example:
        >>> _ = stainops.write_tiles("demo", size=56, stride=512)  # A few small tiles keep this quick.
        >>> result = stainops.embed("demo", "facebook/dinov2-small", engine="inline")
        >>> result.folder.name, result.written, result.failures
        ('dinov2-small', 12, {})
    """
    options, dataset = EmbedOptions.checked(encoder=encoder, **values), Dataset.open(dest)
    require_extra("torch", "h5py")
    name = feature_set_name(options)
    with Lease(dataset.ledger.features(name)) as lease:
        update = _Update(dataset, FeatureSet.open(dataset.root, name, options), lease)
        if not update.pending:
            update.remove_stale()
            return update.result
        with start_encoders(dataset, update.features.encoder, update.size, options) as encoders:
            # Stale bags are deleted only once the encoder has proved to work.
            update.remove_stale()
            update.make_bags(encoders, options.tiles_per_batch(update.size), progress or (lambda *_: None))
    return update.result


class _Update:
    """One update of a feature set. Creating it finds the pending slides, and moves renamed slides' bags.

    The index is read twice, to find the pending slides and then to encode them, so that the positions of all
    tiles are never in memory at once.
    """

    def __init__(self, dataset: Dataset, features: FeatureSet, lease: Lease) -> None:
        self.features, self.result = features, EmbedResult(features.folder)
        self._dataset, self._lease, self._current = dataset, lease, CurrentSlides(dataset)
        self.pending: dict[str, int] = {}
        """The number of tiles of each slide that needs a new bag, by slide ID."""
        self.size = 0
        """The side of the pending tiles, in pixels."""

        # Every bag counts as stale until a slide of the index turns out to need it.
        self._stale = features.bags()
        by_digest = {bag.provenance.tiles: bag for bag in self._stale.values()}
        unindexed = self._current.usable_ids()
        for row, positions in indexed_slides(self._current, features.index, self.result.failures):
            unindexed.discard(row.slide_id)
            file, bag = features.file(row.slide_id), by_digest.get(features.recipe.digest(row, positions))
            if not (bag and bag.file in self._stale):
                self.pending[row.slide_id], self.size = len(positions.xy), positions.size
                continue
            if bag.file != file:
                # The slide was renamed. Its bag is copied, not moved, because it holds the slide's name.
                slide_pass = SlidePass(dataset, row.slide_id, row.key)
                self._write(slide_pass, positions, bag.provenance, bag.width, bag.rows())
                bag.file.delete()
            for kept in (file, bag.file):
                self._stale.pop(kept, None)
            self.result.kept += 1
        if not features.has_frozen_index and (names := sorted(unindexed - self.result.failures.keys())):
            log.warning(
                "%d usable slides (%s) have no tile in the index; if they are new, run `stainops tiles`",
                len(names),
                quote_first(names),
            )

    def remove_stale(self) -> None:
        """Delete outdated bags and leftover temporary files, and save the recipe."""
        self._lease.check()
        self.features.folder.each(Location.delete, [*self._stale, *self.features.partial_files()])
        self.result.removed = len(self._stale.keys() - map(self.features.file, self.pending))
        self.features.save_recipe()

    def make_bags(self, encoders: EncoderPool, batch_size: int, progress: Counting) -> None:
        """Encode the pending slides and write their bags. A slide that fails does not stop the others."""
        recipe, failures = self.features.recipe, self.result.failures
        in_flight: dict[SlidePass, tuple[TilePositions, BagProvenance]] = {}
        done, total = 0, sum(self.pending.values())

        def batches() -> Iterator[Batch]:
            for row, positions in indexed_slides(self._current, self.features.index, failures):
                if row.slide_id in self.pending:
                    slide_pass = SlidePass(self._dataset, row.slide_id, row.key)
                    in_flight[slide_pass] = positions, recipe.provenance(row, positions, encoders.record.side)
                    for batch in slide_pass.batches(positions, recipe.pixels, batch_size):
                        if row.slide_id not in failures:
                            yield batch

        def rows(results: Iterable[tuple[Batch, Any]], count: int) -> Iterator[NDArray[np.float32]]:
            for _, features in results:
                if isinstance(features, Failure):
                    raise UnreadableError(features.reason)
                progress(count := count + len(features), total)
                yield features

        by_slide = itertools.groupby(encoders.encode(batches()), lambda result: result[0].slide_pass)
        for slide_pass, results in by_slide:
            try:
                self._write(slide_pass, *in_flight.pop(slide_pass), encoders.width, rows(results, done))
            except (SetupError, StorageError, UnreadableError) as error:
                failures[slide_pass.slide_id] = str(error)
                log.error("%s failed: %s", slide_pass.slide_id, error)
            else:
                self.result.written += 1
                log.info("%s embedded: %d tiles", slide_pass.slide_id, self.pending[slide_pass.slide_id])
            done += self.pending[slide_pass.slide_id]

    def _write(
        self,
        slide_pass: SlidePass,
        positions: TilePositions,
        provenance: BagProvenance,
        width: int,
        rows: Iterable[NDArray[np.float32]],
    ) -> None:
        self._lease.check()
        recipe, file = self.features.recipe, self.features.file(slide_pass.slide_id)
        coordinates = Coordinates(slide_pass.record(), positions, recipe.overlap)
        write_bag(file, recipe.layout, provenance, coordinates, width, rows)
        # The slide may have been forgotten or replaced meanwhile, as neither waits for this set's lease.
        try:
            slide_pass.record()
        except SetupError:
            file.delete()
            raise
