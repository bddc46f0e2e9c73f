"""An image as sharded OME-Zarr, without loss. A block's files are its shards, in their final place."""

from collections import deque
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from stainops.errors import DamagedError
from stainops.formats.slide import Box
from stainops.stains.density import Mask
from stainops.storage import Location
from stainops.store.halving import halve_into
from stainops.store.images import StoredImage
from stainops.store.layout import CHUNK, Block
from stainops.store.outputs import zarr_metadata
from stainops.store.outputs.writer import Damage, EncodedLevels, Files, Writer, write_files
from stainops.store.pixels import Planes

_AT_ONCE = 4  # shards in memory


class ZarrWriter(Writer):
    @cached_property
    def image(self) -> StoredImage:
        return StoredImage(self.place.parent, self.record, self.layout, self.pixels)

    @property
    def workspace(self) -> Location:
        return self.place.parent

    def files(self, block: Block) -> list[Location]:
        return [self.image.shard(block, level).file for level in self.layout.levels_of(block)]

    def encode(self, chunk: Planes, box: Box) -> bytes:
        return self.pixels.compress(chunk)

    def pack(self, block: Block, levels: EncodedLevels, coarse: Planes) -> Files:
        shards = {level: self.image.shard(block, level) for level in levels}
        return {shard.file: shard.assemble(levels[level]) for level, shard in shards.items()}

    def coarse_chunk(self, block: Block) -> Planes:
        level = self.layout.levels_of(block)[-1]
        width, height = self.layout.size(level)
        x, y = 2 * CHUNK * block.column, 2 * CHUNK * block.row
        box = Box(x, y, min(2 * CHUNK, width - x), min(2 * CHUNK, height - y))
        coarse = self.pixels.blank()
        halve_into(self.image.read(level, box), box.width, box.height, coarse, 0, 0)
        return coarse

    def finish(self) -> None:
        self.redescribe()

    def redescribe(self) -> None:
        write_files({file: [content] for file, content in self._documents().items()})

    def written_chunks(self) -> dict[int, Mask]:
        present = {entry.location for entry in self.place.entries()}
        whole = replace(self.layout, kept=np.ones_like(self.layout.kept))
        written = {level: np.zeros_like(whole.kept_at(level)) for level in range(whole.levels)}

        def note(block: Block, level: int) -> None:
            if (shard := self.image.shard(block, level)).file in present:
                with suppress(DamagedError):
                    for cell in whole.chunks(block, level):
                        written[level][cell] = shard.holds(cell)

        self.place.each(lambda shard: note(*shard), whole.shards())
        return written

    def find_damage(self, *, quick: bool) -> list[Damage]:
        found = self.place.each(lambda item: _check_document(*item), self._documents().items())
        return [*filter(None, found), *self._damaged_shards(quick=quick)]

    def _damaged_shards(self, *, quick: bool) -> list[Damage]:
        present = {entry.location for entry in self.place.entries()}

        def check_shard(block: Block, level: int) -> Damage | None:
            shard = self.image.shard(block, level)
            if shard.file not in present:
                return Damage(shard.file, "it is missing", [block])
            try:
                if not quick:
                    deque(shard.read_whole(self.layout.chunks(block, level)), maxlen=0)
            except DamagedError as error:
                return Damage(shard.file, str(error), [block])
            return None

        found, shards = [], self.layout.shards()
        for start in range(0, len(shards), _AT_ONCE):
            found += self.place.each(lambda shard: check_shard(*shard), shards[start : start + _AT_ONCE])
        return [damage for damage in found if damage]

    def _documents(self) -> dict[Location, bytes]:
        documents = zarr_metadata.documents(self.record, self.layout, self.pixels)
        return {self.place / key: content for key, content in documents.items()}


def _check_document(file: Location, expected: bytes) -> Damage | None:
    is_intact = zarr_metadata.mean_the_same(file.read_if_present() or b"", expected)
    return None if is_intact else Damage(file, "it is missing or altered")
