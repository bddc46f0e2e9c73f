"""The interface of an output's writer, and the single pass that encodes a block for several writers.

A slide is written block by block, in parallel. `encode_chunks` gives each `Writer` the chunks of a block, and
returns the files to store. An output that is one file derives from `PartsWriter`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from stainops.errors import DamagedError, MissingError
from stainops.formats.slide import Box
from stainops.stains.density import Mask
from stainops.storage import Location
from stainops.store.images.halving import BlockPyramid
from stainops.store.images.reading import Chunks
from stainops.store.images.shards import Checksummed, Shard, seal_of, with_checksum
from stainops.store.layout import Block, Cell, ImageName, Layout, PixelFormat, Planes
from stainops.store.records import Record

Files = dict[Location, list[bytes]]  # Each file's content is a list of pieces to concatenate.
EncodedLevels = dict[int, dict[Cell, Checksummed]]  # compressed chunks, by level and cell


@dataclass(frozen=True)
class Damage:
    """A stored file that is missing or damaged, and what is wrong with it."""

    file: Location
    cause: str
    blocks: Sequence[Block] = ()
    """The blocks that must be encoded again to repair the file."""

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


@dataclass(frozen=True, eq=False)
class Writer(ABC):
    """The writer of one output of one slide. Each block writes its own files, and `finish` completes them."""

    record: Record
    layout: Layout
    pixels: PixelFormat
    place: Location
    """The file or folder that is to hold the output."""
    scratch: Location
    """A temporary folder, which is deleted once the slide is complete."""

    def owns(self, file: Location) -> bool:
        """Return whether a file is, or belongs to, this output."""
        return file == self.place or file.path_under(self.place) is not None

    @property
    @abstractmethod
    def workspace(self) -> Location:
        """The folder under which the blocks write their files. No other slide uses it."""

    @abstractmethod
    def files(self, block: Block) -> list[Location]:
        """Return the files that a block writes."""

    @abstractmethod
    def encode(self, chunk: Planes, box: Box) -> bytes:
        """Compress a (c, y, x) chunk. `box` is the part of the chunk that lies inside the image."""

    @abstractmethod
    def pack(self, block: Block, levels: EncodedLevels, coarse: Planes) -> Files:
        """Return the content of a block's `files`, from its compressed chunks and its coarse chunk."""

    @abstractmethod
    def coarse_chunk(self, block: Block) -> Planes:
        """Read back exactly the coarse chunk that `pack` got for a block. Raises `DamagedError`."""

    @abstractmethod
    def finish(self) -> None:
        """Make the output readable. Call this once every block is written."""

    @abstractmethod
    def update_metadata(self) -> None:
        """Rewrite the finished output's metadata to match the record, such as after a corrected scale."""

    @abstractmethod
    def written_chunks(self) -> dict[int, Mask]:
        """Return, by level, a mask of the chunks that the stored output holds, whatever `layout` says."""

    @abstractmethod
    def find_damage(self, *, quick: bool) -> list[Damage]:
        """Check every byte of the finished output or, if `quick`, only that all its files exist."""


class PartsWriter(Writer):
    """The writer of an output that is a single file.

    Tasks cannot write one file together. So each block stores its compressed chunks in a temporary shard,
    its *part*, and `finish` joins the parts by copying their bytes.
    """

    @property
    @abstractmethod
    def _name(self) -> str:
        """The name of the output, which is also that of the folder for its parts."""

    @abstractmethod
    def _part_format(self, block: Block) -> tuple[str, tuple[int, int]]:
        """Return the label that goes into the seal of a block's part, and its (rows, columns) of chunks."""

    @property
    def workspace(self) -> Location:
        return self.scratch / self._name

    def files(self, block: Block) -> list[Location]:
        return [self.workspace / block.name]

    def _part(self, block: Block) -> Shard:
        label, shape = self._part_format(block)
        return Shard(self.workspace / block.name, shape, seal_of(self.record.key, label))

    @contextmanager
    def _open_part(self, block: Block) -> Iterator[Shard]:
        """Yield a block's part for reading. If it proves damaged, delete it so that a retry rewrites it."""
        part = self._part(block)
        try:
            yield part
        except (DamagedError, MissingError):
            part.file.delete()
            raise DamagedError(
                f"a part of its {self._name} output was damaged while it was being written; run again"
            ) from None


def encode_chunks(
    writers: Sequence[Writer], block: Block, chunks: Iterable[tuple[Cell, Chunks]]
) -> tuple[Files, Chunks]:
    """Encode a block for every writer, and return its files and the coarse chunk of each image.

    `chunks` are those of the block's first level, in row-major order. The other levels are computed from
    them.
    """
    layout = writers[0].layout
    encoded: dict[Writer, EncodedLevels] = {
        writer: {level: {} for level in layout.levels_of(block)} for writer in writers
    }

    def emit(image: ImageName, level: int, cell: Cell, chunk: Planes, box: Box) -> None:
        for writer, levels in encoded.items():
            if writer.pixels.name == image:
                levels[level][cell] = with_checksum(writer.encode(chunk, box))

    pyramids = {
        writer.pixels.name: BlockPyramid(layout, block, writer.pixels, partial(emit, writer.pixels.name))
        for writer in writers
    }
    for cell, chunk in chunks:
        for name, pyramid in pyramids.items():
            pyramid.add(cell, chunk[name])
    coarse = {name: pyramid.finish() for name, pyramid in pyramids.items()}
    files: Files = {}
    for writer, levels in encoded.items():
        files |= writer.pack(block, levels, coarse[writer.pixels.name])
    return files, coarse


def write_files(files: Files) -> None:
    if files:
        next(iter(files)).each(lambda file: file.write(*files[file]), files)
