"""Stage 3, in Dask tasks: write a slide's shards, block by block, and then publish it.

A task is given URLs and numbers, and can be run twice. The only pixels that travel between tasks are
a block's *piece*: the block at 1/16 of its size, which is one chunk of the next tier.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from stainops.errors import DamagedError
from stainops.formats.slide import Box
from stainops.pipeline.worker import opened, require_shared, watchdog
from stainops.settings import Output
from stainops.storage import Entry, Location
from stainops.storage.local import PARTIAL_SUFFIX
from stainops.store.dataset import Dataset
from stainops.store.halving import Planes, halve_into
from stainops.store.images import StoredImage, transformed_chunks
from stainops.store.layout import CHUNK, Block, Cell
from stainops.store.pyramid import BlockPyramid
from stainops.store.records import Plan

Piece = dict[Output, Planes]
Shards = dict[str, list[bytes]]  # the parts of each, by key under the slide


@dataclass(frozen=True)
class Work:
    """What every task of one slide needs."""

    dataset: Dataset
    files: tuple[Entry, ...]
    plan: Plan

    @property
    def folder(self) -> Location:
        return self.dataset.folder(self.plan.record.slide_id)

    @property
    def receipts(self) -> Location:
        return self.dataset.receipts(self.plan.record.slide_id)

    def require_unchanged_source(self) -> None:
        self.plan.record.unchanged_source([file.location for file in self.files])


def apply_block(work: Work, block: Block, timeout: float, *pieces: Piece) -> Piece:
    """Write a block below the top one, unless an earlier try did, and return its piece."""
    with watchdog(timeout):
        require_shared(work.dataset)
        receipt = work.receipts / block.name
        if receipt.read_if_present() is not None:
            with suppress(DamagedError):
                return stored_piece(work, block)
        shards, piece = encode_block(work, block, pieces)
        write_shards(work, shards)
        receipt.write(b"")
        return piece


def finish_slide(work: Work, timeout: float, *pieces: Piece) -> None:
    """Write the top block, which for a small slide is the only one, and mark the slide complete."""
    with watchdog(timeout):
        require_shared(work.dataset)
        layout = work.plan.layout()
        if work.dataset.manifest.settings.outputs:
            write_shards(work, encode_block(work, layout.top, pieces)[0])
        if layout.top.tier or not work.dataset.manifest.settings.outputs:  # no source was read just now
            work.require_unchanged_source()
        _check_folder(work)
        work.dataset.publish(work.plan)
        if layout.top.tier:
            work.receipts.delete_tree()


def encode_block(work: Work, block: Block, pieces: Sequence[Piece]) -> tuple[Shards, Piece]:
    """A block's shards and its piece: from the source in the first tier, else from its children's pieces."""
    layout, record = work.plan.layout(), work.plan.record
    images = work.dataset.images(work.plan.profile)
    cells = layout.chunks(block, layout.levels_of(block).start)
    chunks: Iterable[tuple[Cell, Piece]]
    if block.tier:
        chunks = zip(cells, pieces, strict=True)
    else:
        colour_map = work.dataset.colour_map(work.plan.profile)
        chunks = transformed_chunks(opened(work.files), record.downsample, colour_map, layout, cells, images)

    pyramids = {pixels.name: BlockPyramid(layout, block, pixels) for pixels in images}
    for cell, chunk in chunks:
        for name, pyramid in pyramids.items():
            pyramid.add(cell, chunk[name])
    if not block.tier:  # after reading, so that no pixel of another file can be written
        work.require_unchanged_source()

    shards: Shards = {}
    piece: Piece = {}
    for name, pyramid in pyramids.items():
        assembled, coarse = pyramid.finish()
        shards |= assembled
        if coarse is not None:
            piece[name] = coarse
    return shards, piece


def write_shards(work: Work, shards: Shards) -> None:
    work.folder.each(lambda key: (work.folder / key).write(*shards[key]), shards)


def stored_piece(work: Work, block: Block) -> Piece:
    """The piece of a block that is already written: its coarsest shard, halved."""
    layout = work.plan.layout()
    level = layout.levels_of(block)[-1]
    width, height = layout.size(level)
    x, y = 2 * CHUNK * block.column, 2 * CHUNK * block.row
    box = Box(x, y, min(2 * CHUNK, width - x), min(2 * CHUNK, height - y))
    piece = {}
    for pixels in work.dataset.images(work.plan.profile):
        piece[pixels.name] = pixels.blank()
        planes = StoredImage(work.folder, layout, pixels).read(level, box)
        halve_into(planes, box.width, box.height, piece[pixels.name], 0, 0)
    return piece


def _check_folder(work: Work) -> None:
    """A receipt says that a block was written, not that nobody has deleted it since."""
    present = set()
    for entry in work.folder.entries():
        present.add(entry.location.key_under(work.folder))
        if entry.location.name.endswith(PARTIAL_SUFFIX):  # left by a writer that was killed
            entry.location.delete()
    lost = {
        block
        for block, level in work.plan.layout().shards()
        for output in work.dataset.manifest.settings.outputs
        if f"{output}/{block.shard_key(level)}" not in present
    }
    if lost:
        work.folder.each(lambda block: (work.receipts / block.name).delete(), lost)
        raise DamagedError("some of its shards were deleted while it was being written; run again")
