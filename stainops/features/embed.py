"""`stainops embed`: bring a feature set up to date with its tile index.

Only the slides that have no bag that is up to date are encoded. No bag is overwritten, and none is deleted
unless the user asks for that.
"""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.linalg import norm
from numpy.typing import NDArray

from stainops.engine import Failure
from stainops.errors import SetupError, StainopsError, StorageError, UnreadableError, counted
from stainops.features.batches import Batch, EncoderPool, SlidePass, start_encoders
from stainops.features.encoders.finding import require_extra
from stainops.features.feature_set import FeatureSet, feature_set_name
from stainops.features.options import EmbedOptions
from stainops.notices import Counting
from stainops.report.refresh import refresh_report
from stainops.storage import Location, is_partial
from stainops.store.dataset import Dataset
from stainops.store.lease import Lease
from stainops.store.tables import SlideRow
from stainops.tiles.bags.encoder_record import EncoderRecord
from stainops.tiles.bags.files import BagProvenance, Coordinates, write_bag
from stainops.tiles.bags.folders import Survey, Surveyor, bags_lease, delete_bags, set_aside
from stainops.tiles.bags.states import IndexedSlide, bag_path
from stainops.tiles.grid import TilePositions
from stainops.tiles.index import CurrentSlides
from stainops.tiles.indexer import is_too_coarse

log = logging.getLogger(__name__)

_MAX_DISAGREEMENT = 0.06  # Another precision moves features by up to this share of their length.
_TILES_PER_ACTOR = 5000  # Fewer tiles do not repay starting a node and loading the encoder.


@dataclass
class EmbedResult:
    """The folder of a feature set, and what `embed` did to its bags."""

    folder: Location
    options: str
    """The options in force, as they would be typed."""
    encoder: EncoderRecord | None
    """How the encoder was run: its weights, input size, mean and SD, pooling and precision."""
    written: int = 0
    """The number of bags that this call made."""
    kept: int = 0
    """The number of bags that were up to date, or needed only their slide's new name."""
    removed: int = 0
    """The number of bags that `prune` deleted."""
    out_of_date: int = 0
    """The number of bags that stay in the folder, and are not served."""
    failures: dict[str, str] = field(default_factory=dict)
    """The reason for each slide that could not be embedded, by slide ID."""

    @property
    def headline(self) -> str:
        """The counts and the folder in one line, as the command prints them."""
        return (
            f"{self.written} embedded, {len(self.failures)} failed, {self.kept} already finished, "
            f"{self.removed} removed, {self.out_of_date} out of date: {self.folder}"
        )


def embed(
    dest: str | os.PathLike[str],
    encoder: str | os.PathLike[str] | None = None,
    *,
    progress: Counting | None = None,
    **values: Any,
) -> EmbedResult:
    """Write an encoder's features of every indexed tile to DEST/features, as `stainops embed` does.

    Each slide gets one h5 file, a bag, which holds (tiles, d) float32 features in the order of the index, and
    the tiles' (tiles, 2) coordinates. Earlier bags are kept, and a folder remembers its options. See
    docs/features.md.

    Args:
        dest: The path or URL of a dataset that has a tile index.
        encoder: A preset, a Hugging Face or timm name, a local folder, or "module:function". It may be left
            out if `name` is that of an existing folder.
        progress: A function that is called with the number of tiles encoded so far, and their total.
        **values: The command's options: `name`, `index`, `pixels`, `layout`, `prune`, `weights`,
            `precision`, `any_tiles`, `batch_size`, `trust_remote_code`, `engine`, `address`, `workers` and
            `task_timeout`.

    Returns:
        The `folder` of the bags, the `options` in force, the record of the `encoder`, and how many bags were
        `written`, `kept` and `removed`, and are `out_of_date`. A slide that cannot be embedded raises no
        error: `failures` gives the reason for each, by slide ID.

    Raises:
        SetupError: An option is invalid, the extra `embed` or the index is missing, the encoder does not
            work, or the folder holds other features or is being written by another process.
        StorageError: A bag cannot be written, as on a full disk. The finished ones stay.

    Example:
        >>> _ = stainops.write_tiles("demo", size=56, stride=512)  # A few small tiles keep this quick.
        >>> result = stainops.embed("demo", "facebook/dinov2-small", engine="inline")
        >>> result.folder.name, result.written, result.failures
        ('dinov2-small', 12, {})
    """
    given = EmbedOptions.checked(**values | ({"encoder": encoder} if encoder else {}))
    dataset = Dataset.open(dest)
    require_extra("torch", "h5py")
    name = feature_set_name(given)
    with Lease(dataset.ledger.features(name)) as lease:
        surveyor = Surveyor(dataset)
        features = FeatureSet.open(dataset.root, name, given, surveyor)
        update, options = _Update(dataset, features, surveyor, lease), features.options
        try:
            if update.pending:
                size = next(iter(update.pending.values())).cells["size"]
                if options.precision == "auto" and features.recipe.used:  # A folder has one precision.
                    options = options.model_copy(update={"precision": features.recipe.used.precision})
                # Nothing is changed until the encoder has proved to work.
                with start_encoders(dataset, features.encoder, size, options) as encoders:
                    update.adopt(encoders)
                    update.arrange()
                    update.make_bags(encoders, options.tiles_per_batch(size), progress or (lambda *_: None))
            else:
                update.arrange()
        except BaseException:
            with suppress(StainopsError):  # On a full disk this fails too, and the first error says it all.
                update.finish()
            raise
        update.finish()
    refresh_report(dataset)
    return update.result


class _Update:
    """One update of a feature set. Creating it finds the pending slides, and writes nothing."""

    def __init__(self, dataset: Dataset, features: FeatureSet, surveyor: Surveyor, lease: Lease) -> None:
        self.result = EmbedResult(features.folder, features.options_in_force, features.recipe.used)
        self._dataset, self._features, self._surveyor, self._lease = dataset, features, surveyor, lease
        self._has_begun = False
        survey = self._survey()
        if survey.problem:
            raise SetupError(f"{survey.problem}. For features of the new tiles, give another --name")
        own = [row for row in survey.rows if row.bag.layout == features.recipe.layout]
        if features.is_new and len(own) < len(survey.files):
            raise SetupError(f"{features.folder} holds h5 files of another kind; give another --name")

        self.result.kept = len(survey.served)
        self.result.failures = {s.cells["slide_id"]: s.fault for s in survey.bagless if s.fault}
        self.pending = {s.row.slide_id: s for s in survey.bagless if s.row and not s.fault}
        """The slides that need a new bag, by their current IDs."""
        indexed = {slide.row.slide_id for slide in survey.indexed if slide.row}
        if not features.frozen_index and (names := sorted(surveyor.current.usable_ids() - indexed)):
            self._explain_unindexed(names)

    def _explain_unindexed(self, names: list[str]) -> None:
        """Warn of the usable slides that have no tile in the index, and so get no bag, and say why."""
        dataset = self._dataset
        provenance = self._surveyor.index(dataset.root / self._features.recipe.index).provenance
        if provenance:
            options, records = provenance.options, dataset.root.each(dataset.record, names)
            if coarse := [record.slide_id for record in records if record and is_too_coarse(record, options)]:
                log.warning(
                    "%s no tile in the index, being too coarse for its %.3g µm a pixel; "
                    "run `stainops tiles` with a coarser --mpp, or a higher --max-enlargement",
                    counted(coarse, "usable slides", "[has|have]"),
                    options.mpp,
                )
            names = sorted(set(names).difference(coarse))
        if names:
            log.warning(
                "%s no tile in the index: `stainops tiles` adds any that are new, and it "
                "said why it left out the others",
                counted(names, "usable slides", "[has|have]"),
            )

    def adopt(self, encoders: EncoderPool) -> None:
        """Record how the encoder runs, or raise if the folder's bags hold other features."""
        if not self._features.recipe.used:
            self._compare_one_tile(encoders)
        self._features, self.result.encoder = self._features.with_record(encoders.record), encoders.record

    def _compare_one_tile(self, encoders: EncoderPool) -> None:
        """Raise if a tile's stored features differ from the encoder's, in a folder that has no record."""
        survey = self._survey()
        served = {s.row.slide_id: s for s in survey.indexed if s.row and s.row.key in survey.served}
        for row, _, positions in self._with_positions(served):
            first = next(self._pass(row).batches(positions, self._features.options.pixels, 1))
            [(_, features)] = encoders.encode([first])
            if isinstance(features, Failure):
                continue
            now, stored = features[0], next(survey.served[row.key].bag.parts())[0]
            if now.shape != stored.shape or norm(now - stored) > _MAX_DISAGREEMENT * norm(stored):
                raise SetupError(
                    f"{self._features.folder} holds other features than this encoder now gives, since an "
                    "earlier release ran it otherwise; give another --name"
                )
            return

    def arrange(self) -> None:
        """Save the recipe, prune if asked, free the names that are needed, and follow renamed slides."""
        folder, recipe = self._features.folder, self._features.recipe
        self._lease.check()
        with bags_lease(self._dataset):
            self._has_begun = True
            recipe.write(folder)
            folder.each(
                Location.delete, [e.location for e in folder.entries() if is_partial(e.location.name)]
            )
            survey = self._survey()
            pruned = [row.file for row in survey.out_of_date] if self._features.options.prune else []
            delete_bags(folder, pruned)
            self.result.removed = len(pruned)
            needed = set(map(bag_path, [*self.pending, *self._misnamed(survey)]))
            in_the_way = (needed & survey.files.keys()).difference(pruned)
            folder.each(lambda file: set_aside(folder, file, survey.files[file]), in_the_way)
            if pruned or in_the_way:
                # The table is written before any name is used again, so not even a kill makes it name the
                # wrong slide for a file.
                Surveyor(self._dataset).survey(folder).write_table()
                survey = self._survey()

        served, misnamed = survey.served, self._misnamed(survey)
        for row, _, positions in self._with_positions(misnamed):
            # The bag is copied, not moved, because it holds its slide's name.
            old = served[row.key]
            provenance = recipe.provenance(old.bag.digest, old.bag.input_size)
            if self._write(self._pass(row), positions, provenance, old.bag.width, old.bag.parts()):
                delete_bags(folder, [old.file])
            else:
                self.result.kept -= 1

    def make_bags(self, encoders: EncoderPool, batch_size: int, progress: Counting) -> None:
        """Encode the pending slides and write their bags. A slide that fails does not stop the others."""
        recipe, failures = self._features.recipe, self.result.failures
        in_flight: dict[SlidePass, tuple[TilePositions, BagProvenance]] = {}
        done, total = 0, sum(slide.tiles for slide in self.pending.values())
        encoders.engine.expect(total // _TILES_PER_ACTOR)

        def batches() -> Iterator[Batch]:
            for row, slide, positions in self._with_positions(self.pending):
                provenance = recipe.provenance(recipe.digest(row, slide.positions), encoders.record.side)
                in_flight[slide_pass := self._pass(row)] = positions, provenance
                for batch in slide_pass.batches(positions, self._features.options.pixels, batch_size):
                    if row.slide_id not in failures:
                        yield batch

        def rows(results: Iterable[tuple[Batch, Any]], count: int) -> Iterator[NDArray[np.float32]]:
            for _, features in results:
                if isinstance(features, Failure):
                    raise UnreadableError(features.reason)
                progress(count := count + len(features), total)
                encoders.engine.expect((total - count) // _TILES_PER_ACTOR)
                yield features

        by_slide = itertools.groupby(encoders.encode(batches()), lambda result: result[0].slide_pass)
        for slide_pass, results in by_slide:
            tiles = self.pending[slide_pass.slide_id].tiles
            if self._write(slide_pass, *in_flight.pop(slide_pass), encoders.width, rows(results, done)):
                self.result.written += 1
                log.info("%s embedded: %s", slide_pass.slide_id, counted(tiles, "tiles"))
            done += tiles

    def finish(self) -> None:
        """Write the folder's table, from the slides and the index as they are by now."""
        if self._has_begun:
            with bags_lease(self._dataset):
                survey = Surveyor(self._dataset).survey(self._features.folder)
                survey.write_table()
            self.result.out_of_date = len(survey.out_of_date)

    def _survey(self) -> Survey:
        """Judge the bags that are there now, against the slides and the index as they were at the start."""
        return self._surveyor.survey(self._features.folder, self._features.recipe)

    def _pass(self, row: SlideRow) -> SlidePass:
        return SlidePass(self._dataset, row.slide_id, row.key)

    @staticmethod
    def _misnamed(survey: Survey) -> dict[str, IndexedSlide]:
        """Return the slides whose bags are up to date but lie under other names, by their current IDs."""
        files = {key: row.file for key, row in survey.served.items()}
        return {
            row.slide_id: slide
            for slide in survey.indexed
            if (row := slide.row)
            and not slide.fault
            and files.get(row.key) not in (None, bag_path(row.slide_id))
        }

    def _with_positions(
        self, slides: dict[str, IndexedSlide]
    ) -> Iterator[tuple[SlideRow, IndexedSlide, TilePositions]]:
        """Yield these slides with their tiles, so that the positions of all are never in memory at once."""
        by_indexed_id = {slide.cells["slide_id"]: slide for slide in slides.values()}
        for slide_id, positions in self._features.index.positions() if slides else ():
            if (slide := by_indexed_id.get(slide_id)) and slide.row:
                yield slide.row, slide, positions

    def _write(
        self,
        slide_pass: SlidePass,
        positions: TilePositions,
        provenance: BagProvenance,
        width: int,
        rows: Iterable[NDArray[np.float32]],
    ) -> bool:
        """Write a slide's bag, and return whether that worked.

        A `StorageError` ends the command, because the next slides would be encoded in vain.
        """
        self._lease.check()
        recipe, folder, file = self._features.recipe, self._features.folder, bag_path(slide_pass.slide_id)
        try:
            record = slide_pass.record()
            coordinates = Coordinates(record, positions, recipe.overlap)
            try:
                write_bag(folder / file, recipe.layout, provenance, coordinates, width, rows)
            except StorageError:
                slide_pass.record()  # If `forget` has removed the unfinished file, only this slide fails.
                raise
            try:
                slide_pass.record()
            except SetupError:
                # `forget` does not wait for this command. A slide that was only renamed keeps its bag.
                if not CurrentSlides(self._dataset).with_source(record.source_key):
                    delete_bags(folder, [file])
                raise
        except (SetupError, UnreadableError) as error:
            self.result.failures[slide_pass.slide_id] = str(error)
            log.error("%s failed: %s", slide_pass.slide_id, error)
            return False
        return True
