"""Stage 3, in Dask tasks: write a slide's outputs block by block, and then mark the slide complete.

A task is given only URLs and numbers, and is safe to run twice. The only pixels that pass between tasks are a
block's coarse chunks: the block at 1/16 of its width, which is one chunk of a coarser block.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from stainops.archive.sources import SlideSource
from stainops.errors import DamagedError
from stainops.formats.slide import Slide
from stainops.storage import Location, is_partial
from stainops.store.dataset import Dataset
from stainops.store.images.moves import commit, finish_commit
from stainops.store.images.outputs import writers_of
from stainops.store.images.reading import Chunks, transformed_chunks
from stainops.store.images.writer import Files, Writer, encode_chunks, write_files
from stainops.store.layout import Block
from stainops.store.records import Plan


@dataclass(frozen=True)
class SlideWork:
    """The inputs that all tasks of one slide share."""

    dataset: Dataset
    source: SlideSource
    plan: Plan

    def writers(self) -> list[Writer]:
        """Return a writer for each output that the slide still lacks."""
        return writers_of(self.dataset, self.plan, self.plan.missing)

    def receipt(self, block: Block) -> Location:
        """Return the file that names the outputs that a block has written.

        Glass is not written, so the outputs' own files cannot show whether a block is finished.
        """
        return self.dataset.ledger.receipts(self.plan.record.slide_id) / block.name

    def require_unchanged_source(self) -> None:
        self.plan.record.unchanged_source([file.location for file in self.source.files])


def apply_block(work: SlideWork, block: Block, children: Iterable[Chunks] = ()) -> Chunks:
    """Write a block other than the top one, unless an earlier try did, and return its coarse chunks.

    `children` are the coarse chunks of the blocks that it merges. Iterating over them may be what writes
    those blocks, so it is done even if this one needs no work.
    """
    writers, names = work.writers(), ",".join(work.plan.missing).encode()
    coarse = None
    if work.receipt(block).read_if_present() == names:
        with suppress(DamagedError):
            coarse = read_coarse_chunks(writers, block)
    if coarse is not None:
        deque(children, maxlen=0)
        return coarse
    files, coarse = encode_block(work, writers, block, children)
    work.dataset.require_lease()
    write_files(files)
    work.receipt(block).write(names)
    return coarse


def finish_slide(work: SlideWork, children: Iterable[Chunks] = ()) -> None:
    """Write the top block, which for a small slide is the only one, and mark the slide complete.

    `children` are as for `apply_block`, but are left alone if an earlier try has completed the slide.
    """
    layout, record = work.plan.layout(), work.plan.record
    writers, top = work.writers(), layout.top
    if work.plan.replaces:
        work.dataset.require_lease()
        if finish_commit(work.dataset, record):
            return
    # A slide that is redone may have this very record already, so only the end of its attempt shows a commit.
    is_under_way = work.plan.replaces and work.dataset.ledger.plan_under_way(record.slide_id).entry()
    if (
        (top.tier or (writers and layout.children(top)))
        and not is_under_way
        and work.dataset.in_place().record(record.slide_id) == record
    ):
        work.dataset.require_lease()  # An earlier try wrote the record, and died before it cleaned up.
        work.dataset.ledger.attempt(record.slide_id).delete_tree()
        return
    if not top.tier:  # The top block of a slide of patches merges nothing, but is still written last.
        deque(children, maxlen=0)
    files = encode_block(work, writers, top, children)[0] if writers else {}
    if top.tier or not writers:  # `encode_block` has not read the source, so it has not checked it.
        work.require_unchanged_source()
    work.dataset.require_lease()
    write_files(files)
    _require_all_blocks(work, writers)
    for writer in writers:
        writer.finish()
    work.dataset.require_lease()
    commit(work.dataset, work.plan)


def encode_block(
    work: SlideWork, writers: Sequence[Writer], block: Block, children: Iterable[Chunks]
) -> tuple[Files, Chunks]:
    """Return a block's files and coarse chunks, without writing anything.

    A block's coarse chunks are the block at 1/16 of its width. A block at full resolution is computed from
    the source, and any other from the coarse chunks of the finer blocks under it, its `children`.
    """
    layout = writers[0].layout
    cells = layout.chunks(block, layout.levels_of(block).start)
    if block.tier:
        return encode_chunks(writers, block, zip(cells, children, strict=True))
    colour_map = work.dataset.manifest.colour_map(work.plan.profile)
    images = {writer.pixels for writer in writers}
    slide = _open_cached(work.source)
    chunks = transformed_chunks(slide, work.plan.record, colour_map, layout, cells, images)
    try:
        encoded = encode_chunks(writers, block, chunks)
        # This comes after the read, so that the pixels of a replaced file can never be written.
        work.require_unchanged_source()
    except BaseException:
        _open_cached.cache_clear()  # The open slide may have kept tiles of the file that took its place.
        raise
    return encoded


def read_coarse_chunks(writers: Sequence[Writer], block: Block) -> Chunks:
    """Read back the coarse chunks of a block that is already written, by image."""
    return {writer.pixels.name: writer.coarse_chunk(block) for writer in writers}


@lru_cache(maxsize=1)
def _open_cached(source: SlideSource) -> Slide:
    """Open a source, keeping the last one. Blocks come slide by slide, so a worker reads a header once."""
    return source.open()


def _require_all_blocks(work: SlideWork, writers: Sequence[Writer]) -> None:
    """Raise `DamagedError` if any block's files have been deleted since they were written.

    The receipts of those blocks are deleted, so that a retry writes them again.
    """
    workspaces = {writer.workspace for writer in writers}
    present = {entry.location for workspace in workspaces for entry in workspace.entries()}
    for file in present:
        if is_partial(file.name):  # A killed task left this temporary file.
            file.delete()
    lost = {
        block
        for writer in writers
        for block in writer.layout.all_blocks()
        if not present.issuperset(writer.files(block))
    }
    if lost:
        work.dataset.root.each(lambda block: work.receipt(block).delete(), lost)
        raise DamagedError("some of its files were deleted while it was being written; run again")
