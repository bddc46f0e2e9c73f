"""What every output can do, and the one pass in which a block is encoded for several."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from stainops.formats.slide import Box
from stainops.stains.density import Mask
from stainops.storage import Location
from stainops.store.images.halving import BlockPyramid
from stainops.store.images.reading import Chunks
from stainops.store.images.shards import Checksummed, with_checksum
from stainops.store.layout import Block, Cell, Layout, Pixels, Planes
from stainops.store.records import Record

Files = dict[Location, list[bytes]]  # each in parts, to be written end to end
EncodedLevels = dict[int, dict[Cell, Checksummed]]


@dataclass(frozen=True)
class Damage:
    file: Location
    cause: str
    blocks: Sequence[Block] = ()
    """Those that must be encoded again to mend it."""

    def __str__(self) -> str:
        return f"{self.file}: {self.cause}"


@dataclass(frozen=True, eq=False)
class Writer(ABC):
    """One output of one slide. Each block writes files of its own, and `finish` makes them a whole."""

    record: Record
    layout: Layout
    pixels: Pixels
    place: Location
    """The file or folder that is to hold the output."""
    scratch: Location
    """A folder that is deleted once the slide is complete."""

    def owns(self, file: Location) -> bool:
        return file == self.place or file.key_under(self.place) is not None

    @property
    @abstractmethod
    def workspace(self) -> Location:
        """A folder, of this slide alone, under which the blocks write."""

    @abstractmethod
    def files(self, block: Block) -> list[Location]:
        """What a block writes."""

    @abstractmethod
    def encode(self, chunk: Planes, box: Box) -> bytes:
        """Compress a chunk, of which `box` lies inside the image."""

    @abstractmethod
    def pack(self, block: Block, levels: EncodedLevels, coarse: Planes) -> Files:
        """The content of a block's `files`."""

    @abstractmethod
    def coarse_chunk(self, block: Block) -> Planes:
        """The very chunk that was given to `pack`, from the block's files. Raises `DamagedError`."""

    @abstractmethod
    def finish(self) -> None:
        """Once every block is written, make the output readable."""

    @abstractmethod
    def redescribe(self) -> None:
        """Make the finished output say what the record now says, such as a corrected scale."""

    @abstractmethod
    def written_chunks(self) -> dict[int, Mask]:
        """By level, the chunks that the finished output still shows to be written, whatever `layout` says."""

    @abstractmethod
    def find_damage(self, *, quick: bool) -> list[Damage]:
        """Read every byte of the finished output; if `quick`, only see that all of it exists."""


def encode_chunks(
    writers: Sequence[Writer], block: Block, chunks: Iterable[tuple[Cell, Chunks]]
) -> tuple[Files, Chunks]:
    """A block's files and its coarse chunks, from the chunks of its first level in reading order."""
    layout = writers[0].layout
    encoded: dict[Writer, EncodedLevels] = {
        writer: {level: {} for level in layout.levels_of(block)} for writer in writers
    }

    def emit(pixels: Pixels, level: int, cell: Cell, chunk: Planes) -> None:
        for writer, levels in encoded.items():
            if writer.pixels == pixels:
                levels[level][cell] = with_checksum(writer.encode(chunk, layout.box(level, cell)))

    pyramids = {
        writer.pixels.name: BlockPyramid(layout, block, writer.pixels, partial(emit, writer.pixels))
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
